//! The tool that searches files. Its doc comments are what a model reads.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path, time::Duration};

use globset::GlobBuilder;
use rmcp::{handler::server::wrapper::Parameters, tool, tool_router};
use schemars::JsonSchema;
use serde::Deserialize;
use space_sandbox::{Output, Sandbox};

use super::{
    Tools, arguments,
    excerpt::Excerpt,
    failure::{Failure, Text},
};

const TIMEOUT: Duration = Duration::from_secs(120);
const PASSED_OVER: [&str; 2] = [".git", "node_modules"];
/// Of the paths of all files that are searched.
const MAX_PATHS: usize = 32 << 20;
const MAX_MATCHES: usize = 1 << 20;

arguments! {
    struct Search {
        /// The name of the sandbox.
        sandbox: String,
        /// A POSIX extended regular expression, as for `grep -E`.
        pattern: String,
        /// The directory or the file to search. By default the working directory.
        path: Option<String>,
        /// Searches only the files whose paths end like this, such as `*.py` or `src/**/*.{js,ts}`.
        glob: Option<String>,
    }
}

/// Fails if it was cut short, or has only errors to show.
fn checked(output: Output) -> Result<Output, Failure> {
    if output.status.timed_out() || output.truncated {
        Err(Failure::new("the search finds too much, or takes too long", "narrow it"))
    } else if output.stdout.is_empty() && !output.stderr.is_empty() {
        let errors = String::from_utf8_lossy(&output.stderr);
        Err(Failure::new(errors.trim_end(), "check the pattern and the path"))
    } else {
        Ok(output)
    }
}

/// The paths of the files that match `glob`, each with a NUL after it.
async fn files_below(sandbox: &Sandbox, root: &Path, glob: &str) -> Result<Vec<u8>, Failure> {
    let anywhere = if glob.starts_with('/') { "" } else { "**/" };
    let glob = format!("{anywhere}{}", glob.trim_start_matches("./"));
    let glob = GlobBuilder::new(&glob).literal_separator(true).build();
    let glob = glob.map_err(|error| Failure::new(error.to_string(), "correct `glob`"))?;
    let glob = glob.compile_matcher();

    let mut find = sandbox.command("find");
    find.arg("-H").arg(root).arg("-xdev");
    for name in PASSED_OVER.into_iter().filter(|name| !root.ends_with(name)) {
        find.args(["-name", name, "-prune", "-o"]);
    }
    find.args(["-type", "f", "-print0"]).timeout(TIMEOUT).max_output(MAX_PATHS);
    let found = checked(find.output().await?)?.stdout;
    let paths = found.split_inclusive(|byte| *byte == 0);
    let wanted = paths.filter(|path| glob.is_match(OsStr::from_bytes(&path[..path.len() - 1])));
    Ok(wanted.flatten().copied().collect())
}

#[tool_router(router = search_tools, vis = "pub(super)")]
impl Tools {
    /// Finds lines in text files, as PATH:LINE:TEXT. It passes over .git and node_modules.
    #[tool(annotations(read_only_hint = true))]
    async fn search_files(&self, Parameters(search): Parameters<Search>) -> Text {
        if search.pattern.split(r"\\").any(|part| part.contains(r"\d") || part.contains(r"\D")) {
            return Err(Failure::new(r"`grep -E` has no \d", "write [0-9]"));
        }
        let sandbox = self.find(&search.sandbox).await?;
        let root = sandbox.fs().absolute(search.path.unwrap_or(".".into())).await?;
        let files = files_below(&sandbox, &root, search.glob.as_deref().unwrap_or("*")).await?;
        if files.is_empty() {
            return Ok("(There is no such file to search.)".into());
        }
        let mut grep = sandbox.command("xargs");
        grep.args(["-0", "grep", "-nHIE", "-e", &search.pattern]).input(files);
        let output = checked(grep.timeout(TIMEOUT).max_output(MAX_MATCHES).output().await?)?;
        Ok(match output.stdout.is_empty() {
            true => "(none)".into(),
            false => Excerpt::of([output.stdout, output.stderr].concat()),
        })
    }
}
