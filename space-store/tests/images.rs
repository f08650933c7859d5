//! Importing archives. `fsck.erofs`, from the format's makers, is the judge of what is written.
#![allow(clippy::unwrap_used)]

use std::{
    fs,
    io::Write,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use niffler::Format;
use space_core::{ErrorKind, Progress, Result, Shelf, Storage};
use space_store::{Directory, Images};
use tar::EntryType::{self, Directory as Dir, Link, Regular, Symlink};

/// The data of a link is its target.
fn tar(entries: &[(EntryType, &str, &[u8])]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(kind, path, data) in entries {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(0o750);
        header.set_mtime(1_700_000_000);
        let is_link = matches!(kind, Link | Symlink);
        let target = is_link.then_some(("linkpath", data));
        builder
            .append_pax_extensions([("path", path.as_bytes())].into_iter().chain(target))
            .unwrap();
        let data = if is_link { &[] } else { data };
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, data).unwrap();
    }
    builder.into_inner().unwrap()
}

fn compress(data: &[u8], format: Format) -> Vec<u8> {
    let mut out = Vec::new();
    niffler::get_writer(Box::new(&mut out), format, niffler::Level::One)
        .unwrap()
        .write_all(data)
        .unwrap();
    out
}

async fn import(home: &Path, archive: &[u8]) -> Result<PathBuf> {
    let storage: Arc<dyn Storage> = Arc::new(Directory::open(&home.join("storage"))?);
    fs::write(home.join("root.tar"), archive)?;
    let images = Images::new(storage.clone(), home.join("digests"), Progress::default());
    let imported = images.import(&format!("tar:{}/root.tar", home.display())).await;
    assert_eq!(storage.list(Shelf::Scratch).await?, []);
    assert!(imported.is_ok() || storage.list(Shelf::Images).await?.is_empty());
    imported.map(|image| images.path(image.digest).unwrap())
}

#[tokio::test]
async fn an_image_holds_what_the_archive_did() {
    let large: Vec<u8> = (0..100_000u32).flat_map(u32::to_le_bytes).collect();
    let names: Vec<_> = (0..700).map(|n| format!("many/{}{n}", "-x".repeat(n % 120))).collect();
    let far = "t/".repeat(2040);
    let mut entries = vec![
        (Regular, "./usr/lib/large", &large[..]),
        (Regular, "empty", b""),
        (Symlink, "lib", b"/usr/../usr/lib"),
        (Regular, "lib/through-link", b"old"),
        (Regular, "/lib/through-link", b"new"),
        (Link, "hard", b"./lib/large"),
        (Dir, "usr/", b""),
        (Symlink, "far", far.as_bytes()),
    ];
    entries.extend(names.iter().map(|name| (Regular, &**name, name.as_bytes())));
    let home = tempfile::tempdir().unwrap();
    let image = import(home.path(), &tar(&entries)).await.unwrap();

    let out = home.path().join("out");
    let mut fsck = Command::new("fsck.erofs");
    fsck.arg(format!("--extract={}", out.display())).arg(&image);
    assert!(fsck.status().expect("fsck.erofs is in erofs-utils").success());
    assert!(fs::read(out.join("hard")).unwrap() == large);
    assert_eq!(fs::read(out.join("usr/lib/through-link")).unwrap(), b"new");
    assert_eq!(fs::read(out.join("empty")).unwrap(), b"");
    assert_eq!(fs::read_link(out.join("far")).unwrap(), Path::new(&far));
    let usr = fs::metadata(out.join("usr")).unwrap();
    assert_eq!((usr.mode() & 0o777, usr.mtime()), (0o750, 1_700_000_000));
    assert_eq!(fs::read_dir(out.join("many")).unwrap().count(), names.len());
    assert!(names.iter().all(|name| fs::read_to_string(out.join(name)).unwrap() == *name));
}

#[tokio::test]
async fn compression_makes_no_difference() {
    let plain = tar(&[(Regular, "file", b"content")]);
    let home = tempfile::tempdir().unwrap();
    let expected = fs::read(import(home.path(), &plain).await.unwrap()).unwrap();
    for format in [Format::Gzip, Format::Zstd, Format::Lzma] {
        let image = import(home.path(), &compress(&plain, format)).await.unwrap();
        assert!(fs::read(image).unwrap() == expected);
    }
}

#[tokio::test]
async fn a_bad_archive_is_named_and_leaves_nothing() {
    use ErrorKind::{Corrupt, InvalidInput};
    let sound = tar(&[(Regular, "file", &[1; 2000])]);
    let packed = compress(&sound, Format::Gzip);
    let mut huge = tar::Header::new_gnu();
    huge.set_mode(0);
    huge.set_size(1 << 40);
    huge.set_cksum();
    let cases: [(&[u8], _, _); 13] = [
        (b"", InvalidInput, "not a tar archive"),
        (b"<html>404</html>", InvalidInput, "not a tar archive"),
        (&[b'x'; 5000], InvalidInput, "not a tar archive"),
        (&sound[..2000], Corrupt, "\"file\": the archive is damaged or cut short"),
        (&sound[..sound.len() - 1024], Corrupt, "cut short"),
        (&packed[..packed.len() - 1], Corrupt, "cut short"),
        (&tar(&[(Regular, "a/../../etc/passwd", b"")]), InvalidInput, "climbs out"),
        (&tar(&[(Link, "a", b"nothing")]), InvalidInput, "hard link to \"nothing\""),
        (
            &tar(&[(Regular, "a", b""), (Regular, "a/b", b"")]),
            InvalidInput,
            "\"a\" is no directory",
        ),
        (
            &tar(&[(Symlink, "a", b"a"), (Regular, "a/b", b"")]),
            InvalidInput,
            "\"a\" is no directory",
        ),
        (&tar(&[(Regular, &"n".repeat(256), b"")]), InvalidInput, "over 255 bytes"),
        (&tar(&[(Regular, &"n".repeat(5 << 20), b"")]), InvalidInput, "over the limit of 4 MiB"),
        (huge.as_bytes(), InvalidInput, "over the limit of 128 GiB"),
    ];
    for (archive, kind, words) in cases {
        let error = import(tempfile::tempdir().unwrap().path(), archive).await.unwrap_err();
        assert!(error.kind() == kind && error.message().contains(words), "{words}: {error:?}");
    }
}
