//! An on-disk cache of manifests and tags. A missing or corrupt file is just a cache miss.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use space_core::Digest;

use crate::image::{blob, oci::Resolved};

#[derive(Debug)]
pub(in crate::image) struct Manifests {
    /// A [`Resolved`] in JSON for each index or manifest, under its digest.
    images: PathBuf,
    /// The digest that each tag named at its last pull, under the digest of the image's full name.
    tags: PathBuf,
}

impl Manifests {
    pub(super) fn new(cache: &Path) -> Self {
        Self { images: cache.join("manifests-v1"), tags: cache.join("tags-v1") }
    }

    pub(super) fn get(&self, digest: Digest) -> Option<Resolved> {
        read_image(&self.images.join(digest.hex()))
    }

    pub(super) fn put(&self, digest: Digest, resolved: &Resolved) {
        write(&self.images, digest, &serde_json::to_vec(resolved).expect("it is plain JSON"));
    }

    pub(super) fn tag(&self, name: &str) -> Option<Digest> {
        read_tag(&self.tags.join(blob::digest_of(name).hex()))
    }

    pub(super) fn put_tag(&self, name: &str, digest: Digest) {
        write(&self.tags, blob::digest_of(name), digest.to_string().as_bytes());
    }

    pub(super) fn forget_tag(&self, name: &str) {
        let _ = fs::remove_file(self.tags.join(blob::digest_of(name).hex()));
    }

    /// Keeps only the images whose layers `is_stored` accepts, and their tags.
    pub(in crate::image) fn retain(&self, is_stored: impl Fn(&[Digest]) -> bool) {
        retain_files(&self.images, |path| {
            let description = read_image(path).and_then(|it| it.description().ok());
            description.is_some_and(|it| is_stored(it.contents()))
        });
        retain_files(&self.tags, |path| read_tag(path).and_then(|it| self.get(it)).is_some());
    }
}

fn read_image(path: &Path) -> Option<Resolved> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn read_tag(path: &Path) -> Option<Digest> {
    fs::read_to_string(path).ok()?.parse().ok()
}

fn write(directory: &Path, key: Digest, content: &[u8]) {
    let path = directory.join(key.hex());
    let replace = || -> io::Result<()> {
        fs::create_dir_all(directory)?;
        let mut draft = tempfile::NamedTempFile::new_in(directory.with_file_name(""))?;
        draft.write_all(content)?;
        draft.as_file().sync_data()?;
        Ok(draft.into_temp_path().persist(&path)?)
    };
    if fs::read(&path).ok().as_deref() != Some(content)
        && let Err(error) = replace()
    {
        // A tag must not go on naming what it has moved away from.
        let _ = fs::remove_file(&path);
        tracing::warn!(%error, "cannot write {}", path.display());
    }
}

fn retain_files(directory: &Path, is_wanted: impl Fn(&Path) -> bool) {
    for path in fs::read_dir(directory).into_iter().flatten().flatten().map(|it| it.path()) {
        if !is_wanted(&path) {
            let _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_of_format_1_is_read() {
        let sample =
            Manifests::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/oci/cache-1").as_ref());
        let image = sample.get(sample.tag("registry.example.test/app:1").unwrap()).unwrap();
        assert_eq!((image.layers[0].digest.hex(), image.layers[0].size), ("2".repeat(64), 42));
        assert_eq!(image.description().unwrap().contents()[0].hex(), "3".repeat(64));
    }
}
