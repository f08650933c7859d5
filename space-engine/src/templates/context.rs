//! The directory that a Dockerfile copies from.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use globset::{GlobBuilder, GlobMatcher};

/// The rules of a `.dockerignore`. The last that matches a path or a parent of it decides.
#[derive(Clone, Debug, Default)]
pub(super) struct Ignored {
    root: PathBuf,
    rules: Arc<[(GlobMatcher, bool)]>,
}

impl Ignored {
    pub(super) fn allows(&self, path: &Path, is_directory: bool) -> bool {
        let Ok(path) = path.strip_prefix(&self.root) else { return true };
        let mut parts = path.ancestors().filter(|part| !part.as_os_str().is_empty());
        let last =
            self.rules.iter().rposition(|(glob, _)| parts.clone().any(|part| glob.is_match(part)));
        let Some(last) = last.filter(|_| parts.next().is_some()) else { return true };
        // A directory stays if a later exception keeps something inside it.
        self.rules[last].1
            || is_directory
                && self.rules[last..].iter().any(|(_, allowed)| *allowed)
                && self.keeps_any(path)
    }

    fn keeps_any(&self, directory: &Path) -> bool {
        let mut children = fs::read_dir(self.root.join(directory)).into_iter().flatten().flatten();
        children.any(|child| {
            self.allows(&child.path(), child.file_type().is_ok_and(|kind| kind.is_dir()))
        })
    }
}

#[derive(Debug)]
pub(super) struct Context(pub(super) Ignored);

impl Context {
    pub(super) fn open(root: &Path) -> Result<Self, String> {
        let root = root
            .canonicalize()
            .map_err(|error| format!("the context {}: {error}", root.display()))?;
        let text = match read_text(&root.join(".dockerignore")) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
            text => text.map_err(|error| format!(".dockerignore: {error}"))?,
        };
        let lines =
            text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let rule = |line: &str| {
            let rule = rule_of(line.strip_prefix('!').unwrap_or(line).trim());
            Ok((rule.map_err(|error| format!(".dockerignore: {error}"))?, line.starts_with('!')))
        };
        Ok(Self(Ignored { root, rules: lines.map(rule).collect::<Result<_, String>>()? }))
    }

    /// What `pattern` names, each with the name that it was found under. No link leads outside.
    pub(super) fn find(&self, pattern: &str) -> Result<Vec<(PathBuf, PathBuf)>, String> {
        let mut paths = vec![self.0.root.clone()];
        for name in names(pattern) {
            if name.contains(['*', '?', '[']) {
                let glob = glob(name)?;
                let children = paths.iter().flat_map(fs::read_dir).flatten().flatten();
                paths = children
                    .filter(|child| glob.is_match(child.file_name()))
                    .map(|child| child.path())
                    .collect();
            } else {
                paths.iter_mut().for_each(|path| path.push(name));
            }
            // A link to nothing gets the same answer, or a client could learn which files the host has.
            let leads_out = |path: &PathBuf| match path.canonicalize() {
                Ok(real) => !real.starts_with(&self.0.root),
                Err(_) => path.is_symlink(),
            };
            paths.retain(|path| !leads_out(path) || self.0.allows(path, false));
            if paths.iter().any(leads_out) {
                return Err(format!(
                    "{pattern:?} leads out of the context, or is a link to nothing"
                ));
            }
        }
        paths.sort();
        let mut found = Vec::new();
        for path in paths {
            let Ok(real) = path.canonicalize() else { continue };
            if self.0.allows(&real, real.is_dir()) {
                found.push((real, path.file_name().unwrap_or_default().into()));
            }
        }
        if found.is_empty() && !pattern.contains(['*', '?', '[']) {
            return Err(format!(
                "{pattern:?} is not in the context, or .dockerignore leaves it out"
            ));
        }
        Ok(found)
    }
}

fn names(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|name| !matches!(*name, "" | "."))
}

/// As in Docker, a brace is only a brace.
fn without_alternatives(pattern: &str) -> String {
    let escape = |text: &str, brace| {
        text.replace(&format!("\\{brace}"), brace).replace(brace, &format!("\\{brace}"))
    };
    escape(&escape(pattern, "{"), "}")
}

/// A line of a `.dockerignore`. There `**` matches across directories, even as a part of a name.
fn rule_of(line: &str) -> Result<GlobMatcher, String> {
    let mut parts = Vec::new();
    for name in names(&without_alternatives(line)) {
        match name {
            ".." if parts.last().is_some_and(|last| last != "..") => drop(parts.pop()),
            "**" => parts.push(name.to_owned()),
            _ => parts.push(name.replace("**", "{*,*/**/*}")),
        }
    }
    glob(&parts.join("/"))
}

fn glob(pattern: &str) -> Result<GlobMatcher, String> {
    let glob = GlobBuilder::new(pattern).literal_separator(true).build();
    glob.map(|glob| glob.compile_matcher()).map_err(|error| error.to_string())
}

/// A UTF-8 text file, without a byte-order mark and with Unix line ends.
pub(super) fn read_text(path: &Path) -> std::io::Result<String> {
    let text = fs::read_to_string(path)?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_means_what_it_does_in_docker() {
        for (line, path, matches) in [
            ("**.pem", "a.pem", true),
            ("**.pem", "sub/a.pem", true),
            ("**.pem", "sub/deep/a.pem", true),
            ("*.pem", "sub/a.pem", false),
            ("sub/**", "sub/deep/a", true),
            ("sub/../up.txt", "up.txt", true),
            ("../up.txt", "up.txt", false),
            ("*.{p12,pfx}", "a.p12", false),
            ("{{name}}/.env", "{{name}}/.env", true),
            (r"\{a\}", "{a}", true),
        ] {
            assert_eq!(rule_of(line).unwrap().is_match(path), matches, "{line} {path}");
        }
    }
}
