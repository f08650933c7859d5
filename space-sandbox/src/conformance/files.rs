use tokio::io::AsyncReadExt;

use super::{Subject, assert_fails, noise, sh};
use crate::{ErrorKind, Result};

pub(super) async fn a_file_is_written_and_read(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let (fs, data) = (sandbox.fs(), noise(5_000_001));
    fs.write("/new/parents/file", &data).await?;
    sh(&sandbox, "cp /new/parents/file /copy; : > /empty").await?;
    assert!(fs.read("/copy").await? == data);
    assert_eq!(fs.read("empty").await?, b"");

    let mut part = Vec::new();
    fs.open("/copy").range(4_999_990..6_000_000).await?.read_to_end(&mut part).await?;
    assert_eq!(part, data[4_999_990..]);

    assert_fails(fs.read("/none").await, ErrorKind::NotFound, "cannot read \"/none\"");
    assert_fails(fs.read("/usr").await, ErrorKind::InvalidInput, "Is a directory");
    assert_fails(fs.write("/usr", "").await, ErrorKind::InvalidInput, "Is a directory");
    assert_fails(fs.write("/dev/full", &data).await, ErrorKind::StorageFull, "/dev/full");
    assert_fails(fs.read_to_string("/copy").await, ErrorKind::Corrupt, "not UTF-8");
    assert_fails(fs.user("nobody").write("/copy", "").await, ErrorKind::PermissionDenied, "/copy");
    Ok(())
}
