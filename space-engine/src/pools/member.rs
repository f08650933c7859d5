//! A VM that waits in a pool, and how it is made.

use std::time::Duration;

use space_api::{Caller, guest::Target, settings::Sizes};
use space_core::{Digest, Error, ErrorKind, Progress, Resources, Result, SandboxId, random};
use space_net::Subject;
use tokio::time::Instant;

use super::PoolConfig;
use crate::{
    record::command_failed,
    starting_point::StartingPoint,
    stored,
    templates::{TemplateRecord, Templates},
    vm::Instance,
};

/// The inputs that a pool member is built from. A member whose recipe differs is stale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Recipe {
    pub(super) resources: Resources,
    /// That of the booted template.
    pub(super) key: Digest,
    /// The operator's certificate authorities, which a guest is given as it starts.
    roots: Digest,
}

impl Recipe {
    pub(super) fn of(
        templates: &Templates,
        template: &TemplateRecord,
        sizes: Sizes,
    ) -> Result<Self> {
        let (spec, key) = template.at(templates.backend(), sizes)?;
        let roots = stored::digest(&templates.vms.gateway.extra_roots())?;
        Ok(Self { resources: spec.resources, key, roots })
    }
}

/// It already has the identity that its sandbox will have. Its gate allows nothing.
#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) instance: Instance,
    pub(crate) start: StartingPoint,
    pub(super) recipe: Recipe,
    warm: Option<String>,
    /// How long it took to make, not counting the boot of its template.
    pub(super) took: Duration,
}

impl Member {
    pub(super) async fn make(
        templates: &Templates,
        config: &PoolConfig,
        progress: Progress,
    ) -> Result<Self> {
        let PoolConfig { namespace, sizes, .. } = config.clone();
        let job =
            &templates.job(&Caller { namespace: namespace.clone(), progress, ..Caller::admin() });
        let template = templates.library.get(&namespace, &config.template)?;
        let recipe = Recipe::of(templates, &template, sizes)?;
        let start = StartingPoint::of_template(templates, job, &template, sizes, true).await?;

        let began = Instant::now();
        let sandbox = SandboxId::from_bytes(random());
        let subject = Subject { namespace, sandbox, log: sandbox.to_string() };
        let gate = templates.gates.create(subject, &Default::default())?;
        let instance = match &start.booted {
            Some(booted) => templates.restore(job, booted, &gate, &start.origin).await?,
            None => templates.vms.start(&gate, &start.spec, start.origin.clone(), false).await?,
        };
        let warm_and_pause = async {
            let guest = instance.target(&start.spec.settings);
            let warm = warm(&instance, &guest, config.warm.as_deref(), templates.vms.guest_timeout);
            templates.tasks.while_open(warm).await?;
            instance.set_paused(true).await
        };
        if let Err(error) = warm_and_pause.await {
            instance.stop(error.clone()).await;
            return Err(error);
        }
        Ok(Self { instance, start, recipe, warm: config.warm.clone(), took: began.elapsed() })
    }

    pub(super) fn fits(&self, recipe: Recipe, config: &PoolConfig) -> bool {
        self.recipe == recipe && self.warm == config.warm && self.instance.end_reason().is_none()
    }

    pub(super) async fn stop_all(members: Vec<Self>) {
        let reason = || Error::new(ErrorKind::Interrupted, "its pool no longer needs it");
        futures::future::join_all(members.iter().map(|it| it.instance.stop(reason()))).await;
    }
}

/// Runs the warm-up command, then a resume and trivial commands as a claim would. That faults their
/// pages in and, under emulation, translates their code.
async fn warm(
    instance: &Instance,
    guest: &Target,
    line: Option<&str>,
    limit: Duration,
) -> Result<()> {
    if let Some(line) = line {
        let output = guest.shell(line).timeout(limit).output().await?;
        if !output.status.success() {
            let printed = [output.stdout, output.stderr].concat();
            return Err(command_failed("the command that warms a member", output.status, &printed));
        }
    }
    instance.set_paused(true).await?;
    instance.set_paused(false).await?;
    // An image may have neither a shell nor `true`.
    for mut command in [guest.shell("echo"), guest.command("true")] {
        let _ = tokio::time::timeout(limit, command.output()).await;
    }
    Ok(())
}
