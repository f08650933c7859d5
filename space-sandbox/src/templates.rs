//! The templates of a namespace.

use space_api::{
    op,
    requests::{Nothing, OnTemplate},
};
use space_core::Result;

use crate::{BuildTemplate, Runtime, Template};

/// The templates of a namespace.
#[derive(Clone, Debug)]
pub struct Templates(pub(crate) Runtime);

impl Runtime {
    /// The templates of the namespace.
    pub fn templates(&self) -> Templates {
        Templates(self.clone())
    }
}

impl Templates {
    /// Builds the template `name`, in place of any that has that name.
    ///
    /// A name has 1 to 63 letters, digits, `-`, `_` and `.`.
    ///
    /// ```no_run
    /// # async fn example(runtime: space_sandbox::Runtime) -> space_sandbox::Result<()> {
    /// use space_sandbox::Policy;
    ///
    /// let build = runtime.templates().build("pandas").image("python:3.12-slim");
    /// let pandas = build.policy(Policy::package_managers()).run("pip install pandas").await?;
    /// let sandbox = runtime.sandboxes().create(&pandas).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `CommandFailed` if a step fails, with the end of its output, and `TimedOut` if the template does
    /// not become ready. `NotFound`, `PermissionDenied` or `Unavailable` if the registry does not give
    /// the image. An earlier template of that name stays.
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
