//! Directories of files in the bucket, encrypted for their tenant.
//!
//! Files are cut into chunks, and chunks go into packs of a few megabytes. A parcel's index names the
//! packs that it uses, among them those of earlier parcels. The database counts the users of each
//! object. No key is used twice and an object with no user never gets one again, so a collector that
//! is slow, or was frozen, cannot delete what is needed.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::File,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use space_core::{Digest, Error, ErrorKind, Name, Result, blocking};

use super::{
    Key,
    local::{LocalFiles, Relative, Unfinished},
    token,
};
use crate::{
    Postgres,
    postgres::{change, sql},
    sparse,
    transfer::{Bucket, Layout, MAX_INDEX, TransferStore, damaged, encode_index},
};

/// Each object begins with this.
const FORMAT: &[u8] = b"space-vault 1\n";
const PACK: u64 = 8 << 20;
const CONCURRENCY: usize = 4;
/// A pack is used again only if at least one in this many of its bytes is needed.
const MAX_PACK_OVERHEAD: u64 = 4;
/// Images and templates wait this many times as long to be collected, as a build takes its time.
const CACHE_GRACE_FACTOR: f64 = 120.0;

/// The bucket of a cluster.
#[derive(Debug)]
pub struct ClusterBucket {
    db: Postgres,
    bucket: Bucket,
    key: Key,
}

/// An uploaded parcel that is not yet committed. It is garbage-collected unless it is committed.
#[derive(Debug)]
pub struct Upload {
    /// The key of its index.
    pub id: String,
    /// The number of bytes uploaded.
    pub sent: u64,
}

/// A parcel that has been written into a directory.
#[derive(Debug)]
pub struct Download {
    /// What is there now.
    pub files: LocalFiles,
    /// The number of bytes in the packs that were needed, before compression.
    pub received: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Index {
    files: BTreeMap<Name, Layout>,
    /// By key, each with the digests and lengths of its chunks.
    packs: BTreeMap<String, Vec<(Digest, u64)>>,
}

/// Every place that a chunk has in the files, and its length.
type Places = HashMap<Digest, (Vec<(Arc<File>, u64)>, u64)>;

/// Also gives the chunks in the order of the files.
fn places<'a>(files: impl IntoIterator<Item = (Arc<File>, &'a Layout)>) -> (Places, Vec<Digest>) {
    let mut places = Places::new();
    let mut order = Vec::new();
    for (file, layout) in files {
        for (offset, length, digest) in layout.chunks() {
            let first = || (order.push(digest), (Vec::new(), length)).1;
            places.entry(digest).or_insert_with(first).0.push((file.clone(), offset));
        }
    }
    (places, order)
}

impl ClusterBucket {
    /// The cluster's files in a bucket.
    pub fn new(db: Postgres, bucket: Bucket, key: Key) -> Self {
        Self { db, bucket, key }
    }

    /// The id of the committed parcel with this name. The lookup postpones its garbage collection.
    pub async fn find(&self, namespace: &Name, name: &str) -> Result<Option<String>> {
        let find = "UPDATE space.parcels SET used = now()
            WHERE (namespace, name) = ($1, $2) AND writer IS NULL AND repository IS NULL RETURNING id";
        Ok(sql!(self.db, find, namespace.as_str(), name).await?.pop().map(|(id,)| id))
    }

    /// The ids of the parcels of this name that any cluster has in the bucket.
    pub async fn search(&self, namespace: &Name, name: &str) -> Result<Vec<String>> {
        self.bucket.list(&format!("{namespace}/parcels/{name}")).await.map_err(away)
    }

    /// Uploads `files`, skipping chunks that the parcels in `bases` have. `permit` is
    /// called before each object is uploaded, and can abort the upload.
    pub async fn send(
        &self,
        (namespace, name): (&Name, &str),
        files: &LocalFiles,
        bases: &[String],
        permit: &(dyn Fn() -> Result<()> + Sync),
    ) -> Result<Upload> {
        let id = format!("{namespace}/parcels/{name}/{}", token());
        let sent = self.fill((namespace, name), &id, files, bases, permit).await;
        let upload = Upload { id, sent: *sent.as_ref().unwrap_or(&0) };
        if sent.is_err() {
            self.discard(&upload).await;
        }
        sent.map(|_| upload)
    }

    async fn fill(
        &self,
        (namespace, name): (&Name, &str),
        id: &str,
        files: &LocalFiles,
        bases: &[String],
        permit: &(dyn Fn() -> Result<()> + Sync),
    ) -> Result<u64> {
        let layouts = files.layouts().map(|(name, layout)| (name.clone(), layout.clone()));
        let mut index = Index { files: layouts.collect(), ..Index::default() };
        let opened = files.layouts().map(|(name, layout)| Ok((files.open(name)?.into(), layout)));
        let (places, order) = places(opened.collect::<Result<Vec<_>>>()?);
        let mut offered = self.reusable(namespace, bases, &places).await?;
        let begin = "WITH kept AS (UPDATE space.objects SET users = users + 1 WHERE users > 0 AND key IN
                (SELECT key FROM space.objects WHERE key = ANY ($5) ORDER BY key FOR UPDATE) RETURNING key)
            INSERT INTO space.parcels SELECT $2, $3, $4, $1, ARRAY(SELECT key FROM kept)
            WHERE space.has_lease($1) RETURNING objects";
        let db = &self.db;
        let keys = Vec::from_iter(offered.keys().cloned());
        let (kept,): (Vec<String>,) =
            sql!(db, begin, &db.writer, id, namespace.as_str(), name, keys).await?.swap_remove(0);
        index.packs.extend(kept.iter().filter_map(|key| offered.remove_entry(key)));

        let known: HashSet<_> = index.packs.values().flatten().map(|(digest, _)| *digest).collect();
        let mut packs = Vec::<(String, Vec<_>)>::new();
        let mut room = 0;
        for digest in order.into_iter().filter(|digest| !known.contains(digest)) {
            let length = places[&digest].1;
            if length > room {
                packs.push((format!("{namespace}/packs/{}", token()), Vec::new()));
                room = PACK;
            }
            packs.last_mut().into_iter().for_each(|pack| pack.1.push((digest, length)));
            room -= length;
        }
        // Objects are noted before they exist, so that those of a failed upload are collected.
        let note = "WITH parcel AS (UPDATE space.parcels SET objects = objects || $2 WHERE id = $1 RETURNING id)
            INSERT INTO space.objects SELECT unnest($2), 1 FROM parcel";
        let keys = Vec::from_iter(packs.iter().map(|(key, _)| &**key).chain([id]));
        if change!(db, note, id, keys).await? == 0 {
            return Err(upload_aborted());
        }
        let send = |(key, chunks): (String, Vec<(Digest, u64)>)| {
            let place = |(digest, length)| (places[&digest].0[0].clone(), length);
            let parts = Vec::from_iter(chunks.into_iter().map(place));
            let read = move || {
                let read = |((file, offset), length): ((Arc<File>, _), _)| {
                    sparse::read(&file, offset, length)
                };
                let parts = parts.into_iter().map(read).collect::<std::io::Result<Vec<_>>>()?;
                Ok(Vec::from_iter(parts.into_iter().flatten()).concat())
            };
            self.put(namespace, key, read, permit)
        };
        let sent = stream::iter(packs.clone()).map(send).buffer_unordered(CONCURRENCY);
        let sent = sent.try_fold(0, async |sum, sent| Ok(sum + sent)).await?;
        index.packs.extend(packs);
        let encode = move || encode_index(&index, MAX_INDEX);
        Ok(sent + self.put(namespace, id.into(), encode, permit).await?)
    }

    /// The packs of `bases` that are worth using again.
    async fn reusable(
        &self,
        namespace: &Name,
        bases: &[String],
        places: &Places,
    ) -> Result<BTreeMap<String, Vec<(Digest, u64)>>> {
        let mut packs = BTreeMap::new();
        let mut covered = HashSet::new();
        for base in bases {
            let Some(id) = self.find(namespace, base).await? else { continue };
            let index = match self.index(namespace, &id).await {
                Err(error) if error.kind() == ErrorKind::Corrupt => continue,
                index => index?,
            };
            for (key, chunks) in index.packs {
                let is_needed =
                    |it: &&(Digest, u64)| places.contains_key(&it.0) && !covered.contains(&it.0);
                let needed: u64 = chunks.iter().filter(is_needed).map(|it| it.1).sum();
                if needed * MAX_PACK_OVERHEAD >= chunks.iter().map(|it| it.1).sum() {
                    covered.extend(chunks.iter().map(|it| it.0));
                    packs.insert(key, chunks);
                }
            }
        }
        Ok(packs)
    }

    /// Commits an upload under its name, or discards it if another node committed that name first.
    pub async fn keep(&self, upload: &Upload) -> Result<()> {
        let keep = "UPDATE space.parcels SET writer = NULL, used = now()
            WHERE (SELECT space.has_lease($1)) AND id = $2";
        let kept = change!(self.db, keep, &self.db.writer, &upload.id).await;
        if kept.is_err() {
            self.discard(upload).await;
        }
        match kept {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            Ok(0) => Err(upload_aborted()),
            kept => kept.map(drop),
        }
    }

    /// Aborts an uncommitted upload. If that fails, it is garbage-collected a day later.
    pub async fn discard(&self, upload: &Upload) {
        let discard = "DELETE FROM space.parcels WHERE id = $1 AND writer IS NOT NULL";
        let _ = change!(self.db, discard, &upload.id).await;
    }

    /// Writes the files of the parcel `id` into `directory`. What `relative` has in the same place is
    /// not downloaded.
    pub async fn receive(
        &self,
        namespace: &Name,
        id: &str,
        directory: &Path,
        relative: Option<Relative<'_>>,
    ) -> Result<Download> {
        let index = self.index(namespace, id).await?;
        let mut files = Vec::new();
        for file in &index.files {
            files.push(Unfinished::create(directory, file, relative).await?);
        }
        let (mut places, _) = places(files.iter().map(|it| (it.file.clone(), &it.missing)));
        let mut packs = Vec::new();
        for (key, chunks) in index.packs {
            let chunks = Vec::from_iter(chunks.into_iter().map(|it| (places.remove(&it.0), it.1)));
            packs
                .extend(chunks.iter().any(|(places, _)| places.is_some()).then_some((key, chunks)));
        }
        if !places.is_empty() {
            return Err(damaged(format!("{id} names a chunk that none of its packs has")));
        }
        let write = async |(key, chunks): (String, Vec<_>)| {
            let content = self.get(namespace, &key, PACK).await?;
            blocking(move || {
                let mut rest = &content[..];
                for (places, length) in chunks {
                    let chunk = usize::try_from(length).ok().and_then(|it| rest.split_off(..it));
                    let chunk = chunk.ok_or_else(|| damaged(format!("{key} is cut short")))?;
                    let (places, _): (Vec<(Arc<File>, u64)>, u64) =
                        Option::unwrap_or_default(places);
                    places
                        .iter()
                        .try_for_each(|(file, offset)| file.write_all_at(chunk, *offset))?;
                }
                Ok(())
            })
            .await
        };
        let received = packs.iter().flat_map(|(_, chunks)| chunks).map(|(_, length)| length).sum();
        let writes = Vec::from_iter(packs.into_iter().map(write));
        let written: Result<()> =
            stream::iter(writes).buffer_unordered(CONCURRENCY).try_collect().await;
        written?;
        Ok(Download { files: LocalFiles::written(directory, index.files)?, received })
    }

    /// Garbage-collects what has been unreferenced for `grace`. Returns the number of objects deleted.
    pub async fn collect(&self, grace: Duration) -> Result<usize> {
        let checkpoints = "WITH gone AS (DELETE FROM space.checkpoints c
                WHERE removed <= now() - make_interval(secs => $1)
                    AND NOT EXISTS (SELECT FROM space.sandboxes WHERE mentions @> ARRAY[c.id COLLATE \"default\"])
                RETURNING namespace, id)
            DELETE FROM space.parcels p USING gone
            WHERE (p.namespace, name) = (gone.namespace, gone.id) AND writer IS NULL AND repository IS NULL";
        let repositories =
            "DELETE FROM space.repositories r WHERE created <= now() - make_interval(secs => $1)
            AND NOT EXISTS (SELECT FROM space.documents
                WHERE kind = 'workspace' AND id = r.document AND strpos(body, r.id) > 0)";
        // The name of an image or a template ends with the digest by which a document refers to it.
        let cached = "DELETE FROM space.parcels p WHERE used <= now() - make_interval(secs => $1)
            AND repository IS NULL AND name NOT LIKE 'cp-%' AND writer IS NULL
            AND NOT EXISTS (SELECT FROM space.documents WHERE kind = 'template'
                AND id BETWEEN p.namespace || '/' AND p.namespace || '0' AND strpos(body, right(p.name, 64)) > 0)
            AND NOT EXISTS (SELECT FROM space.checkpoints WHERE (namespace, image) = (p.namespace, p.name))
            AND NOT EXISTS (SELECT FROM space.sandboxes
                WHERE namespace = p.namespace AND mentions @> ARRAY[p.name COLLATE \"default\"])";
        let unfinished = "DELETE FROM space.parcels WHERE writer IS NOT NULL AND used < now() - interval '1 day'";
        let db = &self.db;
        let grace = grace.as_secs_f64();
        // One that fails does not keep the others from freeing what they can.
        let stages = [
            change!(db, checkpoints, grace).await,
            change!(db, repositories, grace).await,
            change!(db, cached, grace * CACHE_GRACE_FACTOR).await,
            change!(db, unfinished).await,
        ];
        let mut count = 0;
        loop {
            let unused =
                sql!(db, "SELECT key FROM space.objects WHERE users = 0 LIMIT 1000").await?;
            let keys: Vec<String> = unused.into_iter().map(|(key,)| key).collect();
            if keys.is_empty() {
                return stages.into_iter().try_fold(count, |count, stage| stage.map(|_| count));
            }
            self.bucket.delete(keys.clone()).await.map_err(away)?;
            count += keys.len();
            change!(db, "DELETE FROM space.objects WHERE key = ANY ($1)", keys).await?;
        }
    }

    async fn index(&self, namespace: &Name, id: &str) -> Result<Index> {
        let text = self.get(namespace, id, MAX_INDEX).await?;
        let index = blocking(move || serde_json::from_slice::<Index>(&text)).await.ok();
        let index = index.filter(|index| index.files.values().all(Layout::is_sound));
        index.ok_or_else(|| damaged(format!("{id} is damaged")))
    }

    async fn put(
        &self,
        namespace: &Name,
        name: String,
        content: impl FnOnce() -> Result<Vec<u8>> + Send + 'static,
        permit: &(dyn Fn() -> Result<()> + Sync),
    ) -> Result<u64> {
        let key = self.key.of(namespace.as_str());
        let label = name.clone();
        let seal = move || {
            let sealed = key.seal(&label, zstd::bulk::compress(&content()?, 1)?);
            Ok::<_, Error>([FORMAT, &sealed].concat())
        };
        let object = blocking(seal).await?;
        let length = object.len() as u64;
        permit()?;
        self.bucket.put(&name, object).await.map_err(away).map(|()| length)
    }

    async fn get(&self, namespace: &Name, name: &str, most: u64) -> Result<Vec<u8>> {
        let object = self.bucket.get(name, 2 * most).await.map_err(away)?;
        let object = object.ok_or_else(|| damaged(format!("{name} is missing from the bucket")))?;
        let key = self.key.of(namespace.as_str());
        let name = name.to_owned();
        blocking(move || {
            let sealed = object.strip_prefix(FORMAT).ok_or_else(|| {
                let message = format!("{name} does not have format 1, which this release reads");
                Error::new(ErrorKind::Incompatible, message)
            })?;
            Ok(zstd::decode_all(&key.open(&name, sealed.into())?[..])?)
        })
        .await
    }
}

fn upload_aborted() -> Error {
    Error::new(ErrorKind::Unavailable, "the upload was aborted because the node's lease expired")
}

/// A bucket that does not exist must not pass for a file that is missing.
fn away(error: Error) -> Error {
    let kind =
        if error.kind() == ErrorKind::NotFound { ErrorKind::Unavailable } else { error.kind() };
    Error::new(kind, format!("the bucket failed: {error}"))
}
