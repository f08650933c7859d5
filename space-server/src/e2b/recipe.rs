//! The steps of an E2B template, as those of a build.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Map, Value};
use space_core::{Name, random};
use space_sandbox::{BuildTemplate, Digest, Result, serve::Served};

use super::{network, refuse_rest, unsupported};
use crate::{
    call::invalid,
    shell::{in_bash, quote},
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Recipe {
    from_image: Option<String>,
    pub(super) from_template: Option<String>,
    force: bool,
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Step {
    r#type: String,
    args: Vec<String>,
    files_hash: String,
    force: bool,
}

impl Recipe {
    /// `archive` gives the place of the files that were uploaded with a hash.
    pub(super) fn plan(
        self,
        served: &Served,
        name: &str,
        archive: impl Fn(&str) -> Result<PathBuf>,
    ) -> Result<BuildTemplate> {
        refuse_rest(&self.rest)?;
        let source = match (self.from_template, self.from_image) {
            (Some(template), _) => template.parse::<Name>()?.to_string(),
            (None, Some(image)) if image.contains([':', '/']) => image,
            (None, Some(image)) => format!("docker://{image}"),
            (None, None) => return Err(invalid("a build needs an image or a template")),
        };
        // A no-op step with a random argument invalidates the cache for all later steps.
        let bust_cache = |it: BuildTemplate, force| match force {
            true => it.run(format!(": {}", Digest::from_bytes(random()).hex())),
            false => it,
        };
        let template = served.build(name, &source)?.policy(network::open()).expand_variables();
        let mut template = bust_cache(template, self.force);
        for step in &self.steps {
            template = step.add_to(bust_cache(template, step.force && !self.force), &archive)?;
        }
        let template = self.start_cmd.iter().fold(template, |it, line| it.start(in_bash(line)));
        Ok(self.ready_cmd.iter().fold(template, |it, line| it.ready(in_bash(line))))
    }
}

impl Step {
    fn add_to(
        &self,
        template: BuildTemplate,
        archive: impl Fn(&str) -> Result<PathBuf>,
    ) -> Result<BuildTemplate> {
        let arguments = Vec::from_iter(self.args.iter().map(String::as_str));
        Ok(match (&*self.r#type, &arguments[..]) {
            ("RUN", [line] | [line, ""]) => template.run(in_bash(line)),
            ("RUN", [line, user]) => template.run_as(as_id(user), in_bash(line)),
            ("WORKDIR", [directory]) => template.workdir(*directory),
            ("USER", ["root", ..]) => template.user("0"),
            ("USER", [user, ..]) => {
                let line = format!("set -- {}\n{}", quote(user), include_str!("user.sh"));
                template.run_as("0", line).user(*user)
            }
            ("ENV", pairs) if pairs.len() % 2 == 0 => {
                pairs.chunks(2).fold(template, |it, pair| it.env(pair[0], pair[1]))
            }
            ("COPY", [from, to, rest @ ..]) => {
                let archive = Some(archive(&self.files_hash)?).filter(|path| path.exists());
                let archive = archive.ok_or_else(|| invalid(format!("{from} was not uploaded")))?;
                let words = [quote(from), with_variables(to)]
                    .into_iter()
                    .chain(rest.iter().map(|it| quote(it)));
                let line = format!(
                    "set -- {}\n{}",
                    Vec::from_iter(words).join(" "),
                    include_str!("copy.sh")
                );
                template.copy(archive, "/.space-copy.tar").run_as("0", line)
            }
            (other, _) => {
                return Err(unsupported(format_args!("the step {other} with these arguments")));
            }
        })
    }
}

/// An image need not have a name for root.
fn as_id(user: &str) -> &str {
    if user == "root" { "0" } else { user }
}

/// One word, in which the shell replaces `$NAME` and `${NAME}`, and does nothing else.
fn with_variables(text: &str) -> String {
    // No path has a NUL.
    let marked = shellexpand::env_with_context_no_errors(text, |name| {
        let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        is_name.then(|| format!("\0{name}\0"))
    });
    let part = |(n, part)| {
        if n % 2 == 0 || text.contains('\0') { quote(part) } else { format!("\"${{{part}}}\"") }
    };
    marked.split('\0').enumerate().map(part).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_destination_stays_text_but_for_its_variables() {
        let word = super::with_variables("$A/${A}x/it's `id` $(id) \"; *");
        let mut sh = std::process::Command::new("sh");
        let output =
            sh.args(["-c", &format!("printf %s {word}")]).env("A", "a  b").output().unwrap();
        assert_eq!(output.stdout, b"a  b/a  bx/it's `id` $(id) \"; *");
    }
}
