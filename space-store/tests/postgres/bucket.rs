//! Parcels in a bucket that is a directory, so that its objects can be looked at.

use std::{
    fs,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::Duration,
};

use space_core::{CheckpointId, Document, Error, ErrorKind::*, Name, Result, StateStore};
use space_store::{
    Postgres,
    fleet::{CheckpointRow, ClusterBucket, LocalFiles, SandboxRow, Upload},
    transfer::Bucket,
};
use tempfile::{TempDir, tempdir};

use crate::{
    assert_fails,
    fleet::{add, key, node, sandbox},
};

const MARKER: &[u8] = b"what a guest has in its memory";

struct Rig {
    db: Postgres,
    cluster_bucket: ClusterBucket,
    bucket: TempDir,
    files: TempDir,
}

fn files(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else { return vec![path.into()] };
    entries.flat_map(|entry| files(&entry.unwrap().path())).collect()
}

impl Rig {
    /// Its files are 20 MiB of noise in a sparse gigabyte, and a small one.
    async fn new(url: &str) -> Result<Self> {
        let db = node(url, "one", 8).await?;
        let bucket = tempdir()?;
        let files = tempdir()?;
        let cluster_bucket = ClusterBucket::new(
            db.clone(),
            Bucket::open(&bucket.path().to_string_lossy(), &[].into())?,
            key(),
        );
        fs::write(files.path().join("state"), MARKER)?;
        fs::File::create(files.path().join("memory"))?.set_len(1 << 30)?;
        let rig = Self { db, cluster_bucket, bucket, files };
        rig.scribble(0..20).map(|()| rig)
    }

    fn scribble(&self, mut megabytes: std::ops::Range<u64>) -> Result<()> {
        let file = fs::File::options().write(true).open(self.files.path().join("memory"))?;
        let noise = || Vec::from_iter((0..256).flat_map(|_| space_core::random::<4096>()));
        Ok(megabytes.try_for_each(|at| file.write_all_at(&noise(), at << 20))?)
    }

    async fn send(&self, namespace: &str, name: &str, bases: &[String]) -> Result<Upload> {
        let files = LocalFiles::describe(self.files.path(), None).await?;
        self.cluster_bucket.send((&namespace.parse()?, name), &files, bases, &|| Ok(())).await
    }

    async fn keep(&self, namespace: &str, name: &str, bases: &[String]) -> Result<Upload> {
        let upload = self.send(namespace, name, bases).await?;
        self.cluster_bucket.keep(&upload).await.map(|()| upload)
    }

    /// Whether the parcel has what its files have now.
    async fn matches(&self, namespace: &str, id: &str) -> Result<bool> {
        let copy = tempdir()?;
        self.cluster_bucket.receive(&namespace.parse()?, id, copy.path(), None).await?;
        let sum = |directory: &TempDir, name| {
            let file = fs::File::open(directory.path().join(name)).unwrap();
            (file.metadata().unwrap().len(), space_store::checksum(&file).unwrap())
        };
        Ok(["memory", "state"].iter().all(|name| sum(&copy, name) == sum(&self.files, name)))
    }

    fn megabytes(&self) -> u64 {
        files(self.bucket.path()).iter().map(|it| it.metadata().unwrap().len()).sum::<u64>() >> 20
    }
}

pub(crate) async fn files_travel_encrypted_and_only_what_changed(url: String) -> Result<()> {
    let rig = Rig::new(&url).await?;
    let first = rig.keep("a", "first", &[]).await?;
    rig.scribble(3..4)?;
    let second = rig.keep("a", "second", &["first".into()]).await?;
    assert_eq!([first.sent, second.sent].map(|bytes| bytes >> 20), [20, 1]);
    assert!(rig.matches("a", &second.id).await? && !rig.matches("a", &first.id).await?);

    // Another tenant shares nothing, finds nothing and can open nothing.
    assert_eq!(rig.keep("b", "third", &["second".into()]).await?.sent >> 20, 20);
    assert_eq!(rig.cluster_bucket.find(&"b".parse()?, "second").await?, None);
    assert_eq!(
        rig.cluster_bucket.search(&"a".parse()?, "second").await?,
        std::slice::from_ref(&second.id)
    );
    assert_fails(rig.matches("b", &second.id).await, Corrupt, "another cluster's key");
    let noise = fs::read(rig.files.path().join("state"))?;
    assert!(rig.megabytes() >= 41);
    for path in files(rig.bucket.path()) {
        let content = fs::read(&path)?;
        let tenant = path.strip_prefix(rig.bucket.path()).unwrap();
        assert!(tenant.starts_with("a") || tenant.starts_with("b"), "{tenant:?}");
        assert!(!content.windows(noise.len()).any(|it| it == noise), "{tenant:?}");
    }
    for path in files(&rig.bucket.path().join("a/packs")) {
        fs::File::options().write(true).open(path)?.write_all_at(b"forged", 100)?;
    }
    assert_fails(rig.matches("a", &second.id).await, Corrupt, "damaged");
    Ok(())
}

pub(crate) async fn only_what_nothing_needs_is_collected(url: String) -> Result<()> {
    let rig = Rig::new(&url).await?;
    let collect =
        async || rig.cluster_bucket.collect(Duration::ZERO).await.map(|_| rig.megabytes());
    let ids = [1, 2].map(|n| CheckpointId::from_bytes([n; 16]));
    let [old, new] = ids.map(|id| id.to_string());
    let image = format!("images-v1-{}", "1".repeat(64));
    for id in [&old, &new] {
        let [id, namespace, sandbox, node, volume, image, manifest] =
            [id, "default", "other", "one", "", &image, ""].map(String::from);
        let is_asked = true;
        let is_uploaded = false;
        let is_removed = false;
        let row = CheckpointRow {
            id,
            namespace,
            sandbox,
            node,
            volume,
            image,
            is_asked,
            is_uploaded,
            is_removed,
            manifest,
        };
        rig.db.put_checkpoint(&row).await?;
    }
    rig.keep("default", &image, &[]).await?;
    rig.keep("default", &old, &[]).await?;
    rig.scribble(0..8)?;
    // The base goes while the upload that uses it is not yet whole.
    let upload = rig.send("default", &new, std::slice::from_ref(&old)).await?;
    assert_eq!(collect().await?, 48);
    rig.db.remove_checkpoints(&ids[..1]).await?;
    assert_eq!(
        (rig.cluster_bucket.collect(Duration::from_secs(60)).await?, collect().await?),
        (0, 40)
    );
    rig.cluster_bucket.keep(&upload).await?;

    // It is removed, and a sandbox goes on from it.
    add(&rig.db, &SandboxRow { mentions: vec![new], ..sandbox(1) }).await?;
    rig.db.remove_checkpoints(&ids).await?;
    assert!(collect().await? == 40 && rig.matches("default", &upload.id).await?);
    let template =
        Document::new("template", "default/base", 1, format!("sha256:{}", "1".repeat(64)));
    rig.db.write(template.clone()).await?;
    rig.db.remove_sandbox(sandbox(1).id).await?;
    assert_eq!(collect().await?, 20);
    rig.db.remove(template).await?;

    // An upload that fails half way leaves nothing either.
    let local = LocalFiles::describe(rig.files.path(), None).await?;
    let count = std::sync::atomic::AtomicU32::new(0);
    let permit = || match count.fetch_add(1, std::sync::atomic::Ordering::Relaxed) {
        ..3 => Ok(()),
        _ => Err(Error::new(Unavailable, "no lease")),
    };
    let failed = rig.cluster_bucket.send((&Name::default(), "failed"), &local, &[], &permit).await;
    assert_fails(failed, Unavailable, "no lease");
    assert_eq!((rig.megabytes(), collect().await?, files(rig.bucket.path())), (40, 0, vec![]));
    Ok(())
}

pub(crate) async fn one_of_two_moves_of_a_ref_wins(url: String) -> Result<()> {
    let rig = Rig::new(&url).await?;
    let main = |to: &str| [("main".to_owned(), to.to_owned())];
    fs::remove_file(rig.files.path().join("memory"))?;
    let shift = async |to, from| {
        let upload = rig.send("default", "git", &[]).await?;
        let moved =
            rig.db.move_refs(("repository", "default/work"), &upload, &main(to), from).await;
        rig.cluster_bucket.discard(&upload).await;
        moved
    };
    let workspace = Document::new("workspace", "default/work", 1, "repository");
    rig.db.write(workspace.clone()).await?;
    assert_eq!(shift("a", None).await?, Some(1));
    let (b, c) = futures::try_join!(shift("b", Some("a")), shift("c", Some("a")))?;
    assert_eq!(b.xor(c), Some(2));
    let changes = rig.db.ref_changes("repository", 1).await?;
    assert_eq!((changes.seq, changes.parcels.len()), (2, 1));
    assert_eq!(changes.refs, main(if b.is_some() { "b" } else { "c" }));

    let upload = rig.send("default", "git", &[]).await?;
    let below = [("main/x".into(), "e".into())];
    let clash = rig.db.move_refs(("repository", ""), &upload, &below, Some("")).await;
    assert_fails(clash, Conflict, "beside main");
    rig.cluster_bucket.discard(&upload).await;

    let whole = rig.send("default", "git", &[]).await?;
    rig.db.repack("repository", &whole, 2).await?;
    assert_eq!(rig.db.ref_changes("repository", 0).await?.parcels, [whole.id]);
    rig.cluster_bucket.collect(Duration::ZERO).await?;
    assert_eq!(files(rig.bucket.path()).len(), 2);
    rig.db.remove(workspace).await?;
    rig.cluster_bucket.collect(Duration::ZERO).await?;
    assert_fails(shift("d", Some("b")).await, Conflict, "removed");
    rig.cluster_bucket.collect(Duration::ZERO).await?;
    assert_eq!(files(rig.bucket.path()), [] as [PathBuf; 0]);
    Ok(())
}

pub(crate) async fn a_bucket_of_format_1_is_read(url: String) -> Result<()> {
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/postgres/vault-1");
    let received = tempdir()?;
    let cluster_bucket =
        ClusterBucket::new(node(&url, "one", 8).await?, Bucket::open(sample, &[].into())?, key());
    let shop = "shop".parse()?;
    cluster_bucket
        .receive(&shop, &cluster_bucket.search(&shop, "kept").await?[0], received.path(), None)
        .await?;
    assert!(fs::read(received.path().join("memory"))? == [&vec![0; 1 << 20], MARKER].concat());
    Ok(())
}

pub(crate) async fn a_mark_of_format_1_tells_its_bucket_from_another(url: String) -> Result<()> {
    let db = Postgres::connect(&url).await?;
    db.write(Document::new("bucket-mark", "", 1, format!("marks/{}", "4".repeat(32)))).await?;
    let open = |name| {
        Bucket::open(&format!("{}/tests/postgres/{name}", env!("CARGO_MANIFEST_DIR")), &[].into())
    };
    db.check_mark(&open("mark-1")?).await?;
    assert_fails(db.check_mark(&open("vault-1")?).await, InvalidInput, "it lacks marks/44");
    Ok(())
}
