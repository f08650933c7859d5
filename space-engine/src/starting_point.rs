//! The saved state that a sandbox is created, forked or rewound from.

use std::sync::Arc;

use space_api::{settings::Sizes, types::Ancestor};
use space_core::{Error, ErrorKind, Result};
use space_net::Authority;

use crate::{
    checkpoints::{Checkpoints, Manifest, Pin},
    record::{Head, Options, Saved, Spec},
    templates::{Booted, Job, TemplateRecord, Templates},
    vm::Origin,
    volumes::template_volume,
};

#[derive(Clone, Debug)]
pub(crate) struct StartingPoint {
    pub(crate) spec: Spec,
    pub(crate) origin: Origin,
    /// What the sandbox returns to if its VM dies before its first checkpoint.
    pub(crate) head: Option<Head>,
    pub(crate) ancestor: Option<Ancestor>,
    /// The options that the sandbox inherits.
    pub(crate) options: Options,
    /// Set if its origin is a template's memory.
    pub(crate) booted: Option<Arc<Booted>>,
    /// Set if its origin is a checkpoint.
    pub(crate) pin: Option<Pin>,
}

impl StartingPoint {
    /// Boots the template first if need be. Without `memory`, only its disk is used.
    pub(crate) async fn of_template(
        templates: &Templates,
        job: &Job,
        template: &TemplateRecord,
        sizes: Sizes,
        memory: bool,
    ) -> Result<Self> {
        let prepared =
            templates.tasks.while_open(templates.prepare(job, template, None, sizes)).await?;
        let key = prepared.key;
        let manifest = prepared.manifest;
        let directory = templates.vms.volumes.path(&template_volume(key)?);
        let origin = templates.checkpoints.origin(&manifest, directory, memory)?;
        let authority =
            manifest.authority_for(&job.namespace).map_or_else(Authority::generate, Ok)?;
        let spec = Spec { authority: Some(authority), ..prepared.spec };
        let booted = origin.has_memory().then(|| {
            let id = manifest.checkpoint.id();
            Arc::new(Booted { template: template.clone(), spec: spec.clone(), key, id })
        });
        let head = Some(Head { saved: Saved::Template(key), memory: origin.has_memory() });
        Ok(Self {
            spec,
            origin,
            head,
            ancestor: None,
            options: Options::default(),
            booted,
            pin: None,
        })
    }

    /// Checks the checkpoint's files. Without `memory`, only its disk is used.
    pub(crate) async fn of_checkpoint(
        checkpoints: &Checkpoints,
        pin: Pin,
        sizes: Sizes,
        memory: bool,
    ) -> Result<Self> {
        let directory = checkpoints.files_of(&pin).await?;
        let manifest = Manifest::read(&directory).await.map_err(|error| error.during(pin.id))?;
        let memory = memory && pin.memory;
        let resources = sizes.over(manifest.spec.resources)?;
        if memory && resources != manifest.spec.resources {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "cannot change CPUs, memory or disk size when restoring a checkpoint",
            )
            .with_remedy("with `cold_boot` it can have other CPUs and memory, and a larger disk"));
        }
        manifest.verify(&directory, memory).await?;
        let lineage = Some(manifest.spec.lineage_of(pin.sandbox));
        Ok(Self {
            origin: checkpoints.origin(&manifest, directory, memory)?,
            spec: Spec { resources, lineage, ..manifest.spec },
            head: Some(Head { saved: Saved::Checkpoint(pin.id), memory }),
            ancestor: Some(pin.ancestor()),
            options: Options::default(),
            booted: None,
            pin: Some(pin),
        })
    }
}
