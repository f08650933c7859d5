//! Sets of rules that have a name.

use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Rule;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", try_from = "String")]
#[schemars(!try_from)]
pub(super) enum Preset {
    ReadOnly,
    PackageManagers,
}

/// They are opened, so that nothing can be published to them or to a neighbour on their CDN.
const DOWNLOADS: &str = "deb.debian.org security.debian.org archive.ubuntu.com \
    *.archive.ubuntu.com security.ubuntu.com dl-cdn.alpinelinux.org pypi.org \
    files.pythonhosted.org conda.anaconda.org repo.anaconda.com registry.npmjs.org \
    registry.yarnpkg.com repo.yarnpkg.com crates.io index.crates.io static.crates.io \
    static.rust-lang.org proxy.golang.org sum.golang.org rubygems.org index.rubygems.org";
/// These pass unopened, as Java has a trust store of its own.
const JAVA: &str = "repo.maven.apache.org repo1.maven.org plugins.gradle.org \
    plugins-artifacts.gradle.org";

impl Preset {
    pub(super) fn rules(self) -> &'static [Rule] {
        static READ_ONLY: LazyLock<[Rule; 1]> =
            LazyLock::new(|| [Rule::host("*").read_only().name("read-only")]);
        static PACKAGES: LazyLock<Vec<Rule>> = LazyLock::new(|| {
            let audit =
                Rule::host("registry.npmjs.org").methods(["POST"]).paths(["/-/npm/v1/security/**"]);
            let downloads = DOWNLOADS.split(' ').map(|host| Rule::host(host).read_only());
            let rules = downloads.chain(JAVA.split(' ').map(Rule::host)).chain([audit]);
            rules.map(|rule| rule.name("package-managers")).collect()
        });
        match self {
            Self::ReadOnly => &*READ_ONLY,
            Self::PackageManagers => &PACKAGES,
        }
    }
}

impl TryFrom<String> for Preset {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match &*text.trim().to_ascii_lowercase().replace('_', "-") {
            "read-only" => Ok(Self::ReadOnly),
            "package-managers" => Ok(Self::PackageManagers),
            _ => Err(format!("{text:?} is not a preset: there are read-only and package-managers")),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_rule_is_sound() {
        for preset in [super::Preset::ReadOnly, super::Preset::PackageManagers] {
            assert!(!preset.rules().is_empty());
            preset.rules().iter().for_each(|rule| rule.check(false).unwrap());
        }
    }
}
