//! Documents that describe an image or a checkpoint. Each line is a blob of an OCI layout, the last
//! is its index, and `@0` stands for the digest of the first line, which is a layer.
#![no_main]
#![allow(clippy::unwrap_used)]

use std::fs;

use space_fuzz::{digest, import, scratch, store};

libfuzzer_sys::fuzz_target!(|text: &str| {
    space_engine::fuzzing::documents(text.as_bytes());
    if !text.contains('@') {
        return;
    }
    let mut layer = tar::Builder::new(Vec::new());
    let directory = scratch();
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o644);
    header.set_size(0);
    layer.append_data(&mut header, "file", &[][..]).unwrap();
    let mut blobs = vec![layer.into_inner().unwrap()];
    for line in text.lines().take(9) {
        let fill = |line: String, (n, blob): (usize, &Vec<u8>)| {
            line.replace(&format!("@{n}"), &digest(blob))
        };
        blobs.push(blobs.iter().enumerate().fold(line.into(), fill).into_bytes());
    }
    let last = blobs.last().unwrap();
    let mut saved = tar::Builder::new(Vec::new());
    for (n, blob) in blobs.iter().enumerate() {
        store(directory.path(), blob);
        header.set_size(blob.len() as u64);
        let name = if blob == last { "manifest.json".into() } else { n.to_string() };
        saved.append_data(&mut header, name, &blob[..]).unwrap();
    }
    let (kind, name, content) = match last.starts_with(b"[") {
        true => ("docker-archive", "saved", &saved.into_inner().unwrap()),
        false => ("oci", "index.json", last),
    };
    let path = directory.path().join(name);
    fs::write(&path, content).unwrap();
    if let Ok(listing) = import(kind, if kind == "oci" { directory.path() } else { &path }) {
        assert!(listing.keys().all(|path| path[..] == [b"file"]));
    }
});
