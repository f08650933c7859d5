//! An image that is being written, one layer after another.

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use space_core::{Digest, Error, ErrorKind, Result};

use super::{
    archive,
    blob::{self, Hashed},
    erofs::Writer,
    tree::Tree,
};

pub(super) const IMAGE: &str = "root.erofs";
/// The image's tree and the end of its file contents, for the next layer to go on from.
const TREE: &str = "tree";

pub(super) struct Stack {
    directory: PathBuf,
    writer: Writer,
    tree: Tree,
}

impl Stack {
    /// If there is a `parent` volume, `directory` must have a clone of its image.
    pub(super) fn open(directory: PathBuf, parent: Option<&Path>) -> Result<Self> {
        let (end, tree) = match parent {
            None => (1, Tree::new()),
            Some(parent) => {
                postcard::from_bytes(&fs::read(parent.join(TREE))?).map_err(|error| {
                    Error::new(ErrorKind::Corrupt, "a cached layer is damaged").caused_by(error)
                })?
            }
        };
        let file =
            File::options().write(true).create_new(parent.is_none()).open(directory.join(IMAGE))?;
        Ok(Self { writer: Writer::new(file, end)?, tree, directory })
    }

    /// Adds a whole root filesystem.
    pub(super) fn add_root(&mut self, input: impl Read) -> Result<()> {
        archive::unpack_root(archive::decompress(input)?, &mut self.tree, &mut self.writer)
    }

    /// Adds a layer whose uncompressed digest must be `content`, as images are cached by that.
    pub(super) fn add_layer(&mut self, input: impl Read, content: Digest) -> Result<()> {
        let mut input = Hashed::new(archive::decompress(input)?);
        archive::unpack_layer(&mut input, &mut self.tree, &mut self.writer)?;
        blob::check(input.finish().map_err(archive::damaged)?, content)
    }

    pub(super) fn finish(self) -> Result<()> {
        let tree =
            postcard::to_stdvec(&(self.writer.end(), &self.tree)).map_err(std::io::Error::other)?;
        fs::write(self.directory.join(TREE), tree)?;
        self.writer.finish(&self.tree)
    }
}

/// The digests of the empty image, and of the image after each layer.
pub(super) fn chain(contents: &[Digest]) -> Vec<Digest> {
    let mut chain = vec![blob::digest_of("no layers")];
    for content in contents {
        chain.push(blob::digest_of(format!("{} {content}", chain[chain.len() - 1])));
    }
    chain
}

#[cfg(test)]
mod tests {
    use super::{
        super::tree::{Attributes, Content, Node},
        *,
    };

    /// Postcard names no field, so any change to these types needs a new name for images.
    #[test]
    fn the_bytes_of_a_tree_are_frozen() {
        let extended = [(b"k".into(), b"v".into())].into();
        let attributes = Attributes { permissions: 1, uid: 2, gid: 3, mtime: 4, extended };
        let contents = [
            Content::Directory([(b"d".into(), 5)].into()),
            Content::File { block: 6, size: 7 },
            Content::Symlink(b"l".into()),
            Content::Special { kind: 8, major: 9, minor: 10 },
        ];
        let mut tree = Tree::new();
        tree.nodes =
            contents.map(|content| Node { attributes: attributes.clone(), content }).into();
        let each: &[u8] = b"\x01\x02\x03\x04\x01\x01k\x01v";
        let nodes: [&[u8]; 5] =
            [b"\x04", b"\0\x01\x01d\x05", b"\x01\x06\x07", b"\x02\x01l", b"\x03\x08\x09\x0a\0"];
        assert_eq!(postcard::to_stdvec(&tree).unwrap(), nodes.join(each));
    }
}
