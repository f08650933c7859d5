//! Uploads and downloads that begin from the files of an earlier parcel.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use rustix::fs::{FallocateFlags, fallocate};
use space_core::{Name, Result, Shelf, Size, Storage, Volume};
use space_store::{
    Btrfs, Directory, Draft,
    fleet::{ClusterBucket, LocalFiles},
    transfer::Bucket,
};
use tempfile::tempdir;

use crate::fleet::{key, node};

const FILE: &str = "disk";
const SIZE: u64 = 6 << 20;
const CHUNK: u64 = 128 << 10;

fn noise(random: &mut fastrand::Rng, length: u64) -> Vec<u8> {
    let mut bytes = vec![0; length.try_into().unwrap()];
    random.fill(&mut bytes);
    bytes
}

/// Makes one change, which gives at most three chunks new data.
fn change(path: &Path, random: &mut fastrand::Rng) -> Result<()> {
    let file = File::options().write(true).open(path)?;
    let (offset, length) = (random.u64(..SIZE), random.u64(1..=CHUNK));
    let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    match random.u8(..5) {
        0 => file.set_len(SIZE - 4 * CHUNK + 8 * length)?,
        1 => fallocate(&file, hole, offset, 4 * length).unwrap(),
        2 => file.write_all_at(&vec![0; (4 * length).try_into().unwrap()], offset)?,
        _ => file.write_all_at(&noise(random, length), offset)?,
    }
    Ok(())
}

async fn follow_a_line(url: &str, storage: Arc<dyn Storage>) -> Result<()> {
    let objects = tempdir()?;
    let bucket = Bucket::open(&objects.path().to_string_lossy(), &[].into())?;
    let bucket = ClusterBucket::new(node(url, "one", 1).await?, bucket, key());
    let namespace = Name::default();
    let volume = |side: &str, n: u32| Volume::new(Shelf::Checkpoints, format!("{side}-{n}"));
    let mut random = fastrand::Rng::with_seed(20);
    let (mut sent, mut received) = (None, None::<LocalFiles>);
    for n in 0..60_u32 {
        let draft = Draft::create(&storage).await?;
        let path = draft.path().join(FILE);
        if n == 0 {
            fs::write(&path, noise(&mut random, SIZE))?;
        } else {
            let last = File::open(storage.path(&volume("source", n - 1)?).join(FILE))?;
            storage.clone_file(&last, &path).await?;
            change(&path, &mut random)?;
        }
        let [source, copy] = [volume("source", n)?, volume("copy", n)?];
        draft.publish_if(Ok(()), &source).await?;
        let files = LocalFiles::describe(&storage.path(&source), sent.take()).await?;
        let bases = Vec::from_iter(n.checked_sub(1).map(|last| last.to_string()));
        let upload = bucket.send((&namespace, &n.to_string()), &files, &bases, &|| Ok(())).await?;
        bucket.keep(&upload).await?;
        sent = Some(Arc::new(files));

        // Now and then the relative is gone, or other files have its path.
        let has_relative = n % 20 != 0;
        if n > 0 && !has_relative {
            let last = volume("copy", n - 1)?;
            storage.remove(&last).await?;
            if n == 40 {
                let other = Draft::create(&storage).await?;
                fs::write(other.path().join(FILE), noise(&mut random, SIZE))?;
                other.publish_if(Ok(()), &last).await?;
            }
        }
        let draft = Draft::create(&storage).await?;
        let relative = received.as_ref().map(|files| (files, &*storage));
        let download = bucket.receive(&namespace, &upload.id, &draft.path(), relative).await;
        let download = draft.publish_if(download, &copy).await?;
        let [original, copied] = [&source, &copy].map(|it| storage.path(it).join(FILE));
        assert!(fs::read(original)? == fs::read(copied)?, "parcel {n} differs");
        assert_eq!(download.received < SIZE / 2, has_relative, "{n}: {}", download.received);
        received = Some(download.files.moved_to(storage.path(&copy)));
    }
    Ok(())
}

pub(crate) async fn only_changes_are_downloaded_to_a_directory(url: String) -> Result<()> {
    let home = tempdir()?;
    follow_a_line(&url, Arc::new(Directory::open(home.path())?)).await
}

pub(crate) async fn only_changes_are_downloaded_to_btrfs(url: String) -> Result<()> {
    let home = tempdir()?;
    let storage = Btrfs::create(&home.path().join("image"), Some(Size::gib(1)))?;
    follow_a_line(&url, Arc::new(storage)).await
}
