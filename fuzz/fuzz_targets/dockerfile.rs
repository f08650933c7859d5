//! A Dockerfile becomes steps or an error, in bounded memory.
#![no_main]
#![allow(clippy::unwrap_used)]

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let directory = space_fuzz::scratch();
    let path = directory.path().join("Dockerfile");
    std::fs::write(&path, text).unwrap();
    _ = space_engine::fuzzing::dockerfile(path);
});
