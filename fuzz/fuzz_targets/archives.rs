//! A tar archive as a root filesystem, a saved image and an exported sandbox, and the stream in which
//! a guest sends a directory. An image that is accepted is sound, and nothing lands outside.
#![no_main]
#![allow(clippy::unwrap_used)]

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use space_core::Progress;
use space_fuzz::{TOKIO, digest, import, scratch};
use space_protocol::tree::Unpack;
use space_store::transfer::{ArchiveReader, TransferIndex};

/// Gives each header its checksum, and keeps the zeros of a sparse file few.
fn mend(archive: &mut [u8]) {
    for block in archive.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        if block[156] == b'S' {
            block[483..489].fill(b'0');
        }
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().copied().map(u32::from).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
}

/// An exported sandbox with this index, and one chunk of 4096 ones.
fn export(index: &[u8]) -> Vec<u8> {
    let [index, chunk] = [index, &[1; 4096]].map(|it| zstd::bulk::compress(it, 1).unwrap());
    let index = [format!("space-parcel 1 {}\n", digest(&index)).as_bytes(), &index].concat();
    let name = &digest(&[1; 4096])[7..];
    let mut archive = tar::Builder::new(Vec::new());
    let key = format!("chunks/{}/{name}", &name[..2]);
    for (key, content) in [("sandboxes/exported", index), (&key, chunk)] {
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, key, &content[..]).unwrap();
    }
    archive.into_inner().unwrap()
}

async fn receive(archive: &Path) -> space_core::Result<()> {
    let store = ArchiveReader::open(archive)?;
    let parcel = TransferIndex::<serde_json::Value>::find(&store, &"exported".parse()?).await?;
    for (name, layout) in parcel.into_iter().flat_map(|parcel| parcel.files) {
        let path = archive.with_extension(name.as_str());
        layout.receive(&store, &path, &Progress::default()).await?;
        assert_eq!(path.metadata()?.len(), layout.length);
    }
    Ok(())
}

fn copy_out(stream: &[u8]) {
    let home = scratch();
    let outside = home.path().join("o");
    let to = home.path().join("to");
    fs::create_dir(&outside).unwrap();
    let before = outside.metadata().unwrap().permissions().mode();
    // A directory that its owner cannot enter would stay behind.
    _ = Unpack { trusted: false, limit: 1 << 20, owner: None, mode: Some(0o700) }.run(stream, &to);
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    assert_eq!(outside.metadata().unwrap().permissions().mode(), before);
    assert!(fs::read_dir(&home).unwrap().count() <= 2 && !to.is_symlink());
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if data.first().is_some_and(|byte| byte & 0xe0 == 0xa0) {
        return copy_out(data);
    }
    let mut archive = if data.starts_with(b"{") { export(data) } else { data.to_vec() };
    let directory = scratch();
    let path = directory.path().join("archive");
    mend(&mut archive);
    fs::write(&path, archive).unwrap();
    _ = import("tar", &path);
    _ = import("docker-archive", &path);
    _ = TOKIO.block_on(receive(&path));
});
