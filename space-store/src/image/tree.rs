//! A root filesystem's names and metadata, in memory. File contents are elsewhere.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use space_core::{Error, ErrorKind, Result};

pub(super) type Name = Vec<u8>;
pub(super) type NodeId = usize;

pub(super) const ROOT: NodeId = 0;
const MAX_NODES: usize = 4_000_000;
/// The bytes of paths, link targets and extended attributes, all of which are held in memory.
const MAX_TEXT: usize = 512 << 20;
/// What each of those is counted as, on top of its length.
const TEXT_COST: usize = 32;
const MAX_NAME: usize = 255;
pub(super) const MAX_PATH: usize = 4095;
const MAX_LINKS: usize = 40;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Content {
    Directory(BTreeMap<Name, NodeId>),
    File {
        block: u32,
        size: u64,
    },
    Symlink(Name),
    /// A device or a FIFO, with its `S_IF` bits.
    Special {
        kind: u16,
        major: u32,
        minor: u32,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Attributes {
    pub(super) permissions: u16,
    pub(super) uid: u32,
    pub(super) gid: u32,
    pub(super) mtime: u64,
    pub(super) extended: BTreeMap<Name, Vec<u8>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Node {
    pub(super) attributes: Attributes,
    pub(super) content: Content,
}

impl Node {
    /// A directory that an archive implies and does not list.
    fn implied() -> Self {
        let attributes = Attributes { permissions: 0o755, ..Attributes::default() };
        Self { attributes, content: Content::Directory(BTreeMap::new()) }
    }

    pub(super) fn children(&self) -> Option<&BTreeMap<Name, NodeId>> {
        match &self.content {
            Content::Directory(children) => Some(children),
            _ => None,
        }
    }
}

/// Nodes that were replaced stay in the list, where nothing leads to them.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Tree {
    pub(super) nodes: Vec<Node>,
    text: usize,
    /// The names that the current layer has used, which its own whiteouts spare.
    #[serde(skip)]
    fresh: Option<HashSet<(NodeId, Name)>>,
}

impl Tree {
    pub(super) fn new() -> Self {
        Self { nodes: vec![Node::implied()], text: 0, fresh: None }
    }

    /// Counts some text against [`MAX_TEXT`].
    pub(super) fn charge(&mut self, length: usize) -> Result<()> {
        self.text += length + TEXT_COST;
        match self.text {
            ..=MAX_TEXT => Ok(()),
            _ => Err(invalid("the image's names and attributes are over the limit of 512 MiB")),
        }
    }

    pub(super) fn begin_layer(&mut self) {
        self.fresh = Some(HashSet::new());
    }

    /// If `path` is a whiteout in a layer, removes what earlier layers had there and says so.
    pub(super) fn white_out(&mut self, path: &[u8]) -> Result<bool> {
        let hidden = components(path).next_back().and_then(|name| name.strip_prefix(b".wh."));
        let Some(hidden) = hidden.filter(|_| self.fresh.is_some()) else { return Ok(false) };
        let Some((parent, _)) = self.locate(path)? else { return Ok(false) };
        let all = |tree: &Self, directory: NodeId| -> Vec<_> {
            let children = tree.nodes[directory].children().into_iter().flatten();
            children.map(|(name, _)| (directory, name.clone())).collect()
        };
        let mut doomed =
            if hidden == b".wh..opq" { all(self, parent) } else { vec![(parent, hidden.to_vec())] };
        while let Some(entry) = doomed.pop() {
            if !self.fresh.as_ref().is_some_and(|fresh| fresh.contains(&entry)) {
                self.edit(entry.0, |children| _ = children.remove(&entry.1));
            } else if let Some(spared) = self.child(entry.0, &entry.1) {
                doomed.extend(all(self, spared));
            }
        }
        Ok(true)
    }

    fn touch(&mut self, parent: NodeId, name: &[u8]) {
        if let Some(fresh) = &mut self.fresh {
            fresh.insert((parent, name.to_vec()));
        }
    }

    /// Puts `node` at `path`, in place of what is there. A directory over another keeps its content.
    pub(super) fn insert(&mut self, path: &[u8], node: Node) -> Result<()> {
        for (name, value) in &node.attributes.extended {
            self.charge(name.len() + value.len())?;
        }
        if let Content::Symlink(target) = &node.content {
            self.charge(target.len())?;
        }
        let place = self.locate(path)?;
        let old = place.map_or(Some(ROOT), |(parent, name)| self.child(parent, name));
        match (old, place) {
            (Some(old), _) if self.nodes[old].children().and(node.children()).is_some() => {
                self.nodes[old].attributes = node.attributes;
            }
            (_, Some((parent, name))) => _ = self.add(parent, name, node)?,
            (_, None) => return Err(invalid("the root must be a directory")),
        }
        Ok(())
    }

    /// Makes `path` another name of the file at `target`.
    pub(super) fn link(&mut self, path: &[u8], target: &[u8]) -> Result<()> {
        let file = self.locate(target)?.and_then(|(parent, name)| self.child(parent, name));
        let file = file.filter(|file| self.nodes[*file].children().is_none()).ok_or_else(|| {
            invalid(format!("it is a hard link to \"{}\", which is no file", target.escape_ascii()))
        })?;
        let (parent, name) = self.locate(path)?.ok_or_else(|| invalid("the root is a link"))?;
        self.edit(parent, |children| _ = children.insert(name.to_vec(), file));
        Ok(())
    }

    /// The directory that holds `path`, made if need be, and the name in it. `None` is the root.
    fn locate<'a>(&mut self, path: &'a [u8]) -> Result<Option<(NodeId, &'a [u8])>> {
        if path.len() > MAX_PATH || path.contains(&0) {
            return Err(invalid(format!("the path has a NUL or is over {MAX_PATH} bytes long")));
        }
        let mut names = Vec::new();
        for name in components(path) {
            match name {
                b".." => {
                    _ = names.pop().ok_or_else(|| invalid("the path climbs out of the root"))?
                }
                _ => names.push(name),
            }
        }
        let Some(last) = names.pop() else { return Ok(None) };
        check_name(last)?;
        let parent = self.directory(&names)?;
        self.touch(parent, last);
        Ok(Some((parent, last)))
    }

    /// Follows symbolic links as a process inside this root would.
    fn directory(&mut self, names: &[&[u8]]) -> Result<NodeId> {
        let mut left: Vec<Name> = names.iter().rev().map(|name| name.to_vec()).collect();
        let mut trail = Vec::new();
        let mut links = 0;
        while let Some(name) = left.pop() {
            let here = trail.last().copied().unwrap_or(ROOT);
            self.touch(here, &name);
            let next = match self.child(here, &name) {
                _ if name == b".." => {
                    trail.pop();
                    continue;
                }
                Some(next) => next,
                None => {
                    self.charge(name.len()).and_then(|()| self.add(here, &name, Node::implied()))?
                }
            };
            match &self.nodes[next].content {
                Content::Directory(_) => trail.push(next),
                Content::Symlink(target) if links < MAX_LINKS => {
                    links += 1;
                    if target.starts_with(b"/") {
                        trail.clear();
                    }
                    left.extend(components(target).rev().map(<[u8]>::to_vec));
                }
                _ => return Err(invalid(format!("\"{}\" is no directory", name.escape_ascii()))),
            }
        }
        Ok(trail.last().copied().unwrap_or(ROOT))
    }

    fn child(&self, parent: NodeId, name: &[u8]) -> Option<NodeId> {
        self.nodes[parent].children()?.get(name).copied()
    }

    fn edit(&mut self, directory: NodeId, change: impl FnOnce(&mut BTreeMap<Name, NodeId>)) {
        if let Content::Directory(children) = &mut self.nodes[directory].content {
            change(children);
        }
    }

    fn add(&mut self, parent: NodeId, name: &[u8], node: Node) -> Result<NodeId> {
        check_name(name)?;
        let id = self.nodes.len();
        if id >= MAX_NODES {
            return Err(invalid(format!("the image is over the limit of {MAX_NODES} files")));
        }
        self.nodes.push(node);
        self.edit(parent, |children| _ = children.insert(name.to_vec(), id));
        Ok(id)
    }
}

fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

fn check_name(name: &[u8]) -> Result<()> {
    match name.len() {
        ..=MAX_NAME => Ok(()),
        _ => Err(invalid(format!("a name is over {MAX_NAME} bytes long"))),
    }
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_count_against_the_limit() {
        let mut tree = Tree { text: MAX_TEXT - 3000, ..Tree::new() };
        let mut node = Node::implied();
        node.attributes.extended.insert(b"user.a".to_vec(), vec![0; 2000]);
        tree.insert(b"a", node.clone()).unwrap();
        assert!(tree.insert(b"b", node).unwrap_err().message().contains("512 MiB"));
    }
}
