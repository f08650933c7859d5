//! What is stored of a template.

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize};
use space_api::{
    settings::{Settings, Sizes},
    types::{Template, TemplateFields},
};
use space_core::{Digest, IsolationInfo, Name, Resources, Result, Volume};
use space_net::Rights;
use space_store::{Config, Image, Images};

use crate::{record::Spec, stored, volumes::template_volume};

/// A template, or an image that stands in for one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TemplateRecord {
    pub(crate) name: String,
    /// The VM that its sandboxes have by default.
    pub spec: Spec,
    /// The key of the disk that its last step left.
    pub(super) disk: Option<Digest>,
    /// The format of that disk, unless it is the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) disk_format: Option<String>,
    /// What its build may reach, and in which namespace. One that starts a process always has this,
    /// because that process may have read a certificate authority that no other tenant is to trust.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) reach: Option<(Name, Rights)>,
    /// The key of the VM that its build booted.
    pub booted: Option<Digest>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) labels: BTreeMap<String, String>,
    #[serde(default, with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    pub(super) built: Option<SystemTime>,
    /// What to tell the caller about the image that was just looked up.
    #[serde(skip)]
    pub(crate) notice: Option<String>,
}

fn settings_of(config: Config) -> Result<Settings> {
    let given = |text: Option<String>| text.filter(|text| !text.is_empty());
    let variables = config.env.iter().flatten().filter_map(|variable| variable.split_once('='));
    let mut settings = Settings::default();
    settings.apply(Settings {
        env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
        user: given(config.user),
        workdir: given(config.working_dir),
        shell: config.shell.filter(|shell| !shell.is_empty()),
        entrypoint: config.entrypoint,
    })?;
    Ok(settings)
}

impl TemplateRecord {
    pub(super) fn of_image(source: &str, image: Image) -> Result<Self> {
        let spec = Spec {
            image: image.digest,
            resources: Resources::default(),
            settings: settings_of(image.config)?,
            startup: Default::default(),
            authority: None,
            lineage: None,
            last_crash: None,
        };
        let name = source.to_owned();
        Ok(Self {
            name,
            spec,
            disk: None,
            disk_format: None,
            reach: None,
            booted: None,
            labels: BTreeMap::new(),
            built: None,
            notice: image.notice,
        })
    }

    /// The namespace and secret names for cache keys, so that tenants share no downloads. Rules are
    /// left out, so that allowing one more host does not start a build again.
    pub(super) fn scope(&self) -> Option<(&Name, Vec<&str>)> {
        self.reach
            .as_ref()
            .map(|(namespace, rights)| (namespace, rights.policy.secrets().collect()))
    }

    /// The size of a sandbox that asks for `sizes`.
    pub fn resources(&self, sizes: Sizes) -> Result<Resources> {
        sizes.over(self.spec.resources)
    }

    /// Its spec at this size, and the key of its saved VM for that size and backend.
    pub(crate) fn at(&self, backend: &IsolationInfo, sizes: Sizes) -> Result<(Spec, Digest)> {
        let spec = Spec { resources: self.resources(sizes)?, ..self.spec.clone() };
        let key = stored::digest(&(&spec, self.disk, self.scope(), backend))?;
        Ok((spec, key))
    }

    /// The volumes that must stay in the cache while the template exists.
    pub(crate) fn volumes(&self, backend: &IsolationInfo) -> Result<Vec<Volume>> {
        let (_, booted) = self.at(backend, Sizes::default())?;
        let keys = self.disk.into_iter().chain([booted]);
        keys.map(template_volume).chain([Images::volume(self.spec.image)]).collect()
    }

    pub(crate) fn describe(self) -> Template {
        let Self { name, spec, labels, built, notice, .. } = self;
        TemplateFields { name, image: spec.image, resources: spec.resources, labels, built, notice }
            .build()
    }
}
