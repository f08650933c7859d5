//! The files that the sandbox has looked up and still refers to.

use std::collections::HashMap;

use crate::{erofs, metadata::Name};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct NodeId(u64);

/// What tells files apart, as a device and an inode number do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Identity {
    Lower(u64),
    Upper(u32),
}

/// A file of the image.
#[derive(Clone)]
pub(super) struct Lower {
    pub(super) inode: erofs::Inode,
    /// For a directory, its path in the image. That of the root is empty.
    pub(super) path: Vec<u8>,
}

/// A file by one name. A directory that has both layers is their union. Any other file has one.
pub(super) struct Node {
    pub(super) upper: Option<u32>,
    pub(super) lower: Option<Lower>,
    /// This stays the same when it is copied up.
    pub(super) identity: Identity,
    /// Its directory and its name, unless it is a root or has been removed.
    place: Option<(NodeId, Name)>,
    /// Its holders, among which are the nodes in it.
    users: u32,
}

impl Node {
    pub(super) fn new(upper: Option<u32>, lower: Option<Lower>) -> Self {
        let identity = match &lower {
            Some(lower) => Identity::Lower(lower.inode.number),
            None => Identity::Upper(upper.unwrap_or(0)),
        };
        Self { upper, lower, identity, place: None, users: 1 }
    }

    pub(super) fn place(&self) -> Option<(NodeId, Name)> {
        self.place.clone()
    }
}

#[derive(Default)]
pub(super) struct Nodes {
    all: HashMap<NodeId, Node>,
    by_place: HashMap<(NodeId, Name), NodeId>,
    last: u64,
}

impl std::ops::Index<NodeId> for Nodes {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.all[&id]
    }
}

impl Nodes {
    pub(super) fn get_mut(&mut self, id: NodeId) -> &mut Node {
        self.all.get_mut(&id).expect("a node stays while it is held")
    }

    /// Adds a node with no place, which the caller holds.
    pub(super) fn add(&mut self, node: Node) -> NodeId {
        self.last += 1;
        self.all.insert(NodeId(self.last), node);
        NodeId(self.last)
    }

    pub(super) fn find(&self, parent: NodeId, name: &[u8]) -> Option<NodeId> {
        self.by_place.get(&(parent, name.into())).copied()
    }

    /// Those that have no place.
    pub(super) fn detached(&self) -> impl Iterator<Item = NodeId> {
        self.all.iter().filter(|(_, node)| node.place.is_none()).map(|(id, _)| *id)
    }

    pub(super) fn hold(&mut self, id: NodeId) {
        self.get_mut(id).users += 1;
    }

    /// Gives a place, which must be vacant, to a node that has none.
    pub(super) fn attach(&mut self, id: NodeId, parent: NodeId, name: &[u8]) {
        self.hold(parent);
        self.by_place.insert((parent, name.into()), id);
        self.get_mut(id).place = Some((parent, name.into()));
    }

    /// Takes its place from a node, whose directory the caller holds.
    pub(super) fn detach(&mut self, id: NodeId) {
        if let Some(place) = self.get_mut(id).place.take() {
            self.by_place.remove(&place);
            self.get_mut(place.0).users -= 1;
        }
    }

    /// Returns the nodes that this has made unused.
    pub(super) fn release(&mut self, id: NodeId) -> Vec<Node> {
        let mut unused = Vec::new();
        let mut next = Some(id);
        while let Some(id) = next.take() {
            self.get_mut(id).users -= 1;
            if self[id].users == 0
                && let Some(node) = self.all.remove(&id)
            {
                next = node.place.as_ref().map(|(parent, _)| *parent);
                node.place.as_ref().map(|place| self.by_place.remove(place));
                unused.push(node);
            }
        }
        unused
    }
}
