//! What is stored of a template.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use serde::{Deserialize, Serialize};
use space_core::{
    Digest, Document, Error, ErrorKind, Name, PullPolicy, Resources, Result, SandboxId, Shelf,
    Size, Volume, lock, random,
};
use space_net::{Gate, Rights, Subject};
use space_store::Images;

use super::Template;
use crate::{
    api::requests::{Access, Nothing, OnTemplate},
    engine::{
        Caller, Engine, cache,
        instance::{Instance, Origin, Spec},
        rights::{Endowment, template_log},
    },
    settings::{Settings, Sizes},
    stored,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(super) name: String,
    pub(super) spec: Spec,
    /// The key of the disk that its last step left.
    pub(super) disk: Option<Digest>,
    /// What its build may reach, and in which namespace. One that starts a process has this in any
    /// case, because that process may have read an authority that no other tenant is to trust.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) reach: Option<(Name, Rights)>,
    /// The key of the VM that its build booted, by which a cluster knows to keep that.
    pub(super) booted: Option<Digest>,
    /// What to tell the caller about the image that was just looked up.
    #[serde(skip)]
    pub(crate) notice: Option<String>,
}

pub(crate) const KIND: &str = "template";

/// The document of each template, by namespace and name. One that is damaged spoils no other.
pub(crate) type Library = Mutex<BTreeMap<(Name, Name), Document>>;

fn decode(document: &Document) -> Result<Record> {
    stored::decode(document.body.as_bytes(), format_args!("the template {}", document.id))
}

pub(crate) fn volume(key: Digest) -> Result<Volume> {
    Volume::new(Shelf::Templates, key.hex())
}

impl Record {
    /// The template of that name, or else one that is only an image and has no name of its own.
    pub(crate) async fn find(
        caller: &Caller,
        source: &str,
        pull: Option<PullPolicy>,
    ) -> Result<Self> {
        if let Some(name) = source.parse().ok().filter(|_| source != "scratch") {
            // It may be removed or built again meanwhile.
            let record = caller.template_record(&name)?;
            for volume in record.volumes(caller)? {
                caller.use_cached(&volume).await;
            }
            return Ok(record);
        }
        let mut registries = caller.registries().await;
        registries.pull = pull.unwrap_or(registries.pull);
        let image = caller.leased_images().import_with(source, &registries).await?;
        let (settings, resources) = (Settings::of_image(image.config)?, Resources::default());
        let spec = Spec {
            image: image.digest,
            resources,
            settings,
            service: Default::default(),
            authority: None,
            lineage: None,
        };
        let (name, notice) = (source.to_owned(), image.notice);
        Ok(Self { name, spec, disk: None, reach: None, booted: None, notice })
    }

    /// The templates of every namespace.
    pub(crate) fn all(engine: &Engine) -> Result<Vec<Self>> {
        lock(&engine.templates).values().map(decode).collect()
    }

    /// The gate of the VMs that build and boot it. `access` has the values of secrets.
    pub(crate) fn gate(&self, caller: &Caller, access: &Access) -> Result<Arc<Gate>> {
        let (namespace, log) =
            (caller.namespace.clone(), template_log(&self.name.parse().unwrap_or_default()));
        let mut endowment = Endowment::default();
        endowment.rights = self.reach.clone().unwrap_or_default().1;
        caller.gate(
            Subject { namespace, sandbox: SandboxId::from_bytes(random()), log },
            &endowment.with(access),
        )
    }

    /// A part of each cache key, as what one tenant has fetched is not for another. The rules are
    /// left out, so that allowing one more host does not begin a build again.
    pub(super) fn scope(&self) -> Option<(&Name, Vec<&str>)> {
        self.reach
            .as_ref()
            .map(|(namespace, rights)| (namespace, rights.policy.secrets().collect()))
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Its image, and the key of the VM that its build booted.
    #[cfg(feature = "cluster")]
    pub(crate) fn starts_from(&self) -> (Digest, Option<Digest>) {
        (self.spec.image, self.booted)
    }

    pub(crate) fn resources(&self, sizes: Sizes) -> Result<Resources> {
        sizes.over(self.spec.resources)
    }

    /// What it is at this size, and the key of its saved VM for that and this backend.
    pub(crate) fn at(&self, engine: &Engine, sizes: Sizes) -> Result<(Spec, Digest)> {
        let spec = Spec { resources: self.resources(sizes)?, ..self.spec.clone() };
        let key = stored::digest(&(&spec, self.disk, self.scope(), engine.isolation.info()))?;
        Ok((spec, key))
    }

    /// Boots its disk.
    pub(super) async fn start(
        &self,
        engine: &Engine,
        gate: &Arc<Gate>,
        spec: &Spec,
    ) -> Result<Instance> {
        let disk = self.disk.map(volume).transpose()?;
        if let Some(disk) = &disk {
            engine.fetch(&gate.subject().namespace, disk).await?;
        }
        let origin = disk.map_or(Origin::Blank, |disk| Origin::Disk(engine.storage.path(&disk)));
        Instance::start(&engine.backends, gate, spec, origin, false).await
    }

    /// What must not be evicted while it has its name.
    pub(crate) fn volumes(&self, engine: &Engine) -> Result<Vec<Volume>> {
        let keys = self.disk.into_iter().chain([self.at(engine, Sizes::default())?.1]);
        keys.map(volume).chain([Images::volume(self.spec.image)]).collect()
    }

    pub(super) fn describe(self) -> Template {
        let Self { name, spec, notice, .. } = self;
        Template { name, image: spec.image, resources: spec.resources, notice }
    }
}

impl Engine {
    pub(crate) fn absorb_template(&self, document: &Document) -> Result<()> {
        let key = stored::names(document)?;
        match document.body.is_empty() {
            true => lock(&self.templates).remove(&key),
            false => lock(&self.templates).insert(key.clone(), document.clone()),
        };
        self.renew_pools(&key.0, key.1.as_str());
        Ok(())
    }
}

impl Caller {
    fn template_document(&self, name: &Name) -> Result<Document> {
        let document = lock(&self.templates).get(&(self.namespace.clone(), name.clone())).cloned();
        document.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("there is no template \"{name}\""))
                .with_remedy(format!("for an image, write {name}:latest, or tar:FILE"))
        })
    }

    pub(crate) fn has_template(&self, name: &Name) -> bool {
        self.template_document(name).is_ok()
    }

    pub(crate) fn template_record(&self, name: &Name) -> Result<Record> {
        decode(&self.template_document(name)?)
    }

    /// Stores a template in place of any other of its name, or with no `record` removes that.
    pub(super) async fn store_template(&self, name: &Name, record: Option<&Record>) -> Result<()> {
        let (caller, id) = (self.clone(), format!("{}/{name}", self.namespace));
        let (name, body) = (name.clone(), record.map(stored::encode).transpose()?);
        let store = async move {
            let _turn = caller.turn_to_make(stored::digest(&(KIND, &id))?).await;
            caller.refresh().await?;
            let last = caller.template_document(&name).map(|document| document.generation);
            let generation = if body.is_some() { last.unwrap_or(0) + 1 } else { last? };
            caller.store(Document::new(KIND, id, generation, body.unwrap_or_default())).await
        };
        self.finish(store).await
    }

    pub(crate) async fn template(self, request: OnTemplate) -> Result<Template> {
        Ok(self.template_record(&request.name)?.describe())
    }

    pub(crate) async fn templates(self, _: Nothing) -> Result<Vec<Template>> {
        let all = lock(&self.engine.templates);
        let own = all.iter().filter(|((namespace, _), _)| *namespace == self.namespace);
        own.map(|(_, document)| Ok(decode(document)?.describe())).collect()
    }

    pub(crate) async fn delete_template(self, request: OnTemplate) -> Result<()> {
        self.remove_pools_and(&request.name, self.store_template(&request.name, None)).await
    }

    pub(crate) async fn prune(self, _: Nothing) -> Result<usize> {
        cache::trim(&self, Size::bytes(0)).await
    }
}
