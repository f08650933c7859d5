//! Templates and their warm pools.

use std::{collections::BTreeMap, time::SystemTime};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{Digest, Error, Resources, schema::Time};

reply! {
    /// An image with its build steps done, booted and saved, so that sandboxes start from it at once.
    ///
    /// As a `Source` it stands for its name, and so for the latest build.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
    pub struct Template, built from TemplateFields {
        name: String,
        image: Digest,
        resources: Resources,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        labels: BTreeMap<String, String>,
        /// When it was built. The first release did not record that.
        #[serde(default, with = "humantime_serde", skip_serializing_if = "Option::is_none")]
        #[schemars(with = "Option<Time>")]
        built: Option<SystemTime>,
        /// Why the build that returned this may have used an image that is out of date.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        notice: Option<String>,
    }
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

    /// The labels that its build was given.
    pub fn labels(&self) -> &BTreeMap<String, String> {
        &self.labels
    }

    /// When it was built. The first release did not record that.
    pub fn built(&self) -> Option<SystemTime> {
        self.built
    }

    /// Why its image may be out of date, if this is from a build that could not ask the registry.
    pub fn notice(&self) -> Option<&str> {
        self.notice.as_deref()
    }
}

reply! {
    /// A pool at one instant.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[non_exhaustive]
    pub struct PoolInfo, built from PoolInfoFields {
        /// The name of its template.
        pub template: String,
        /// The size of each member.
        pub resources: Resources,
        /// The fewest members that it keeps, if the budgets allow.
        pub size: u32,
        /// The most that it grows to.
        pub max: u32,
        /// The shell line that warms each member.
        pub warm: Option<String>,
        /// How many it is being filled to now.
        pub target: u32,
        /// How many can be claimed now.
        pub ready: u32,
        /// How many creations got a member, since this runtime opened.
        pub hits: u64,
        /// How many found none.
        pub misses: u64,
        /// Why its last member could not be made. It tries again every ten seconds.
        pub failure: Option<Error>,
    }
}
