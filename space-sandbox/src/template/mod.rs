//! Templates: their handles, and how they are built and kept.

mod booted;
mod build;
mod builder;
mod context;
pub(crate) mod dockerfile;
mod record;
mod steps;
mod words;

pub(crate) use booted::Booted;
pub use builder::BuildTemplate;
pub(crate) use record::{KIND, Library, Record, volume};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{Digest, Resources, Result};

use crate::{
    Runtime,
    api::{
        op,
        requests::{Nothing, OnTemplate},
    },
};

/// An image with its build steps done, booted and saved, so that sandboxes start from it at once.
///
/// As a [`Source`](crate::Source) it stands for its name, and so for the latest build.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Template {
    name: String,
    image: Digest,
    resources: Resources,
    /// Why the build that returned this may have used an image that is out of date.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    notice: Option<String>,
}

impl Template {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Identifies the content of its image.
    pub fn image(&self) -> Digest {
        self.image
    }

    /// The size that its sandboxes have by default.
    pub fn resources(&self) -> Resources {
        self.resources
    }

    /// Why its image may be out of date, if this is from a build that could not ask the registry.
    pub fn notice(&self) -> Option<&str> {
        self.notice.as_deref()
    }
}

/// The templates of a namespace.
#[derive(Clone, Debug)]
pub struct Templates(pub(crate) Runtime);

impl Templates {
    /// Builds the template `name`, in place of any that has that name.
    ///
    /// A name has 1 to 63 letters, digits, `-`, `_` and `.`.
    pub fn build(&self, name: impl Into<String>) -> BuildTemplate {
        BuildTemplate::new(self.0.clone(), name.into())
    }

    /// The template with this name.
    pub async fn get(&self, name: &str) -> Result<Template> {
        self.0.call::<op::GetTemplate>(OnTemplate { name: name.parse()? }).await
    }

    /// Every template, in order of name.
    pub async fn list(&self) -> Result<Vec<Template>> {
        self.0.call::<op::ListTemplates>(Nothing {}).await
    }

    /// Removes a template and its pools. Its sandboxes and their checkpoints are not affected, and
    /// what it was made of stays in the cache.
    pub async fn remove(&self, name: &str) -> Result<()> {
        self.0.call::<op::RemoveTemplate>(OnTemplate { name: name.parse()? }).await
    }

    /// Empties the home's cache of all that no template, checkpoint or sandbox needs, and returns how
    /// many entries went. It waits for builds and creations that are under way.
    pub async fn prune(&self) -> Result<usize> {
        self.0.call::<op::PruneCache>(Nothing {}).await
    }
}
