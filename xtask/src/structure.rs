//! Checks the shape of the source: no cycles among a crate's parts, and an engine that knows no cluster.
//!
//! A part is a module of the crate's root, with all modules below it.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::{Result, anyhow, ensure};
use proc_macro2::{Delimiter, TokenStream, TokenTree};
use xshell::{Shell, cmd};

/// The parts that each part uses.
type Graph = BTreeMap<String, BTreeSet<String>>;

/// Each file's content, by its path below `src`.
type Sources = BTreeMap<String, String>;

pub(crate) fn check(sh: &Shell) -> Result<()> {
    let files = cmd!(sh, "git ls-files --cached --others --exclude-standard space-*/src/*.rs");
    let mut crates = BTreeMap::<String, Sources>::new();
    for path in files.read()?.lines().filter(|path| sh.path_exists(path)) {
        if let Some((name, file)) = path.split_once("/src/") {
            crates.entry(name.into()).or_default().insert(file.into(), sh.read_file(path)?);
        }
    }
    for (name, sources) in &crates {
        let cycle = find_cycle(&imports(sources)?);
        ensure!(cycle.is_empty(), "these parts of {name} import each other: {}", cycle.join(" → "));
    }
    for (file, text) in &crates["space-engine"] {
        ensure!(!text.to_lowercase().contains("cluster"), "the engine's {file} mentions a cluster");
        ensure!(!text.contains("Deref"), "the engine's {file} hides a field behind `Deref`");
    }
    println!("The parts of {} crates have no cycle.", crates.len());
    Ok(())
}

fn imports(sources: &Sources) -> Result<Graph> {
    let tokens = |text: &str| {
        let without_tests = text.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
        let stream = without_tests.parse::<TokenStream>().map_err(|error| anyhow!("{error}"))?;
        anyhow::Ok(Vec::from_iter(stream))
    };
    let is_root = |file: &str| matches!(file, "lib.rs" | "main.rs");
    let part_of = |file: &str| file.split(['/', '.']).next().unwrap_or_default().to_owned();

    // What `crate::NAME` can name: a part, or an item that the root re-exports from one.
    let parts = BTreeSet::from_iter(sources.keys().map(|file| part_of(file)));
    let mut owners = BTreeMap::from_iter(parts.iter().map(|part| (part.clone(), part.clone())));
    for (_, text) in sources.iter().filter(|(file, _)| is_root(file)) {
        let root = tokens(text)?;
        for part in &parts {
            for name in names_after(part, &root) {
                owners.entry(name).or_insert_with(|| part.clone());
            }
        }
    }

    let mut graph = Graph::new();
    for (file, text) in sources.iter().filter(|(it, _)| !is_root(it) && !it.ends_with("tests.rs")) {
        let part = part_of(file);
        let tokens = tokens(text)?;
        let mut names = names_after("crate", &tokens);
        if Path::new(file).with_extension("") == Path::new(&part)
            || *file == part.clone() + "/mod.rs"
        {
            names.extend(names_after("super", &tokens));
        }
        let used = names.iter().filter_map(|name| owners.get(name)).filter(|it| **it != part);
        graph.entry(part.clone()).or_default().extend(used.cloned());
    }
    Ok(graph)
}

/// `A` for each `prefix::A`, and `A` and `B` for each `prefix::{A::C, B}`.
fn names_after(prefix: &str, tokens: &[TokenTree]) -> Vec<String> {
    let mut names = Vec::new();
    for (at, token) in tokens.iter().enumerate() {
        match (token, &tokens[at + 1..]) {
            (TokenTree::Group(group), _) => {
                names.extend(names_after(prefix, &Vec::from_iter(group.stream())));
            }
            (TokenTree::Ident(word), [TokenTree::Punct(colon), TokenTree::Punct(_), next, ..])
                if word == prefix && colon.as_char() == ':' =>
            {
                let list = match next {
                    TokenTree::Group(it) if it.delimiter() == Delimiter::Brace => it.stream(),
                    single => single.clone().into(),
                };
                let list = Vec::from_iter(list.into_iter().map(|token| token.to_string()));
                names.extend(list.split(|it| it == ",").filter_map(|path| path.first().cloned()));
            }
            _ => {}
        }
    }
    names
}

/// The parts on one cycle, with the first at the end again. It is empty if there is none.
fn find_cycle(graph: &Graph) -> Vec<String> {
    let mut rest = graph.clone();
    // A part that uses none of the rest is on no cycle.
    while let Some((leaf, _)) =
        rest.iter().find(|(_, used)| !used.iter().any(|it| rest.contains_key(it)))
    {
        rest.remove(&leaf.clone());
    }
    let mut path = Vec::<String>::new();
    let mut next = rest.keys().next();
    while let Some(part) = next {
        let seen = path.iter().position(|it| it == part);
        path.push(part.clone());
        if let Some(start) = seen {
            return path.split_off(start);
        }
        next = rest[part].iter().find(|it| rest.contains_key(*it));
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cycle_with(last: &str) -> String {
        let files = [
            ("lib.rs", "mod a; mod b; mod c; pub use b::{Two, Other};"),
            ("a.rs", "use crate::{b::inner::One, Error};"),
            ("b/mod.rs", "mod inner; pub struct Two;"),
            ("b/inner.rs", "fn f() { vec![crate::c::three()]; }"),
            ("c.rs", last),
        ];
        let sources = files.map(|(file, text)| (file.into(), text.into())).into();
        find_cycle(&imports(&sources).unwrap()).join(" ")
    }

    #[test]
    fn a_cycle_is_found_through_paths_lists_and_re_exports() {
        assert_eq!(cycle_with("use super::a::Zero;"), "a b c a");
        assert_eq!(cycle_with("use crate::{Error, Two};"), "b c b");
        assert_eq!(cycle_with("// crate::a\npub(crate) const A: &str = \"crate::a\";"), "");
    }
}
