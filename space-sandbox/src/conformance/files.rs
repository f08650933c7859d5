use std::{
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::Path,
};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Subject, assert_fails, noise, sh, until};
use crate::{ChangeKind, ErrorKind, FileKind, Result, Size};

pub(super) async fn a_file_is_written_and_read(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let fs = sandbox.fs();
    let data = noise(5_000_001);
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

pub(super) async fn files_are_managed_under_any_name(subject: Subject) -> Result<()> {
    let sandbox =
        subject.runtime.sandboxes().create(&subject.template).workdir("/dev/shm/made").await?;
    let fs = sandbox.fs();
    let long = "n".repeat(255);
    let odd = Path::new(OsStr::from_bytes(b"-a b\n'$*\\\xff"));
    fs.create_dir_all("dir/deep").await?;
    fs.write(&long, "content").await?;
    fs.rename(&long, odd).await?;
    fs.set_mode(odd, 0o751).await?;
    fs.symlink(odd, "link").await?;
    assert_eq!(sh(&sandbox, "stat -Lc '%a %s' link; cat link").await?, "751 7\ncontent");

    let listed = fs.list(".").await?;
    let kinds: Vec<_> = listed.iter().map(|file| (Path::new(&file.name), file.kind)).collect();
    assert_eq!(
        kinds,
        [
            (odd, FileKind::File),
            ("dir".as_ref(), FileKind::Directory),
            ("link".as_ref(), FileKind::Symlink)
        ]
    );
    let file = fs.metadata("link").await?;
    let link = fs.symlink_metadata("link").await?;
    assert_eq!((file.mode, file.size, link.target.as_deref()), (0o751, 7, Some(odd)));
    assert!(file.modified.elapsed().unwrap_or_default().as_secs() < 3600);

    let libc = |call| format!("python3 -Sc 'import ctypes; assert ctypes.CDLL(None).{call} == 0'");
    sh(&sandbox, libc(r#"mount(b"none", b"dir/deep", b"tmpfs", 0, 0)"#)).await?;
    sh(&sandbox, "cd dir/deep; touch $(seq 1000)").await?;
    assert_eq!(fs.list("dir/deep").await?.len(), 1000);
    sh(&sandbox, libc(r#"umount(b"dir/deep")"#)).await?;
    assert_fails(fs.remove("dir").await, ErrorKind::InvalidInput, "not empty");
    assert_fails(fs.symlink("x", "link").await, ErrorKind::AlreadyExists, "link");
    fs.remove_all("dir").await?;
    fs.remove("link").await?;
    assert_eq!(
        [fs.exists("dir").await?, fs.exists("link").await?, fs.exists(odd).await?],
        [false, false, true]
    );
    Ok(())
}

pub(super) async fn a_write_belongs_to_its_user_and_is_all_or_nothing(
    subject: Subject,
) -> Result<()> {
    let sandbox = subject.runtime.sandboxes().create(&subject.template).user("nobody").await?;
    let fs = sandbox.fs();
    let path = "/tmp/new/key";
    let mut file = fs.create(path).mode(0o600).await?;
    file.write_all(b"old").await?;
    file.shutdown().await?;
    assert_eq!(
        sh(&sandbox, "stat -c '%U %a' /tmp/new /tmp/new/key").await?,
        "nobody 755\nnobody 600"
    );

    let mut interrupted = fs.create(path).await?;
    interrupted.write_all(&noise(2 << 20)).await?;
    assert_eq!(fs.read(path).await?, b"old");
    drop(interrupted);
    until(&sandbox, "[ \"$(ls -A /tmp/new)\" = key ]").await?;
    assert_eq!(fs.read(path).await?, b"old");
    Ok(())
}

pub(super) async fn a_tree_goes_in_and_out_unchanged(subject: Subject) -> Result<()> {
    fn describe(path: &Path) -> std::io::Result<String> {
        let metadata = path.symlink_metadata()?;
        let content = if metadata.is_dir() {
            let children = fs::read_dir(path)?
                .map(|child| child.and_then(|it| Ok((it.file_name(), describe(&it.path())?))));
            format!(
                "{:?}",
                children.collect::<std::io::Result<std::collections::BTreeMap<_, _>>>()?
            )
        } else if metadata.is_file() {
            let seconds = std::os::unix::fs::MetadataExt::mtime(&metadata);
            format!("{seconds} {}", fs::read(path)?.escape_ascii())
        } else {
            format!("{:?}", path.read_link()?)
        };
        Ok(format!("{:o} {content}", metadata.permissions().mode()))
    }
    let sandbox = subject.sandbox().await?;
    let host = tempfile::tempdir()?;
    let files = sandbox.fs();
    let from = host.path().join("from");
    let back = host.path().join("new/back");
    fs::create_dir_all(from.join("a/empty"))?;
    fs::write(from.join("a").join(OsStr::from_bytes(b"odd\n\xff")), noise(300_000))?;
    fs::write(from.join("run"), "#!/bin/sh\necho ran")?;
    fs::set_permissions(from.join("run"), fs::Permissions::from_mode(0o750))?;
    fs::set_permissions(from.join("a/empty"), fs::Permissions::from_mode(0o555))?;
    std::os::unix::fs::symlink("../../nowhere/", from.join("a/link"))?;
    files.upload(&from, "/work/tree").await?;
    assert_eq!(sh(&sandbox, "mkfifo /work/tree/fifo; /work/tree/run").await?, "ran");
    files.download("/work/tree", &back).await?;
    assert!(describe(&from)? == describe(&back)?);

    // A link from one copy must not lead the next one out.
    sh(
        &sandbox,
        format!(
            "mkdir -p /one /two/way; ln -s {} /one/way; touch /two/way/escaped",
            from.display()
        ),
    )
    .await?;
    files.download("/one", &back).await?;
    files.download("/two", &back).await?;
    assert!(back.join("way/escaped").exists() && !from.join("escaped").exists());

    assert_fails(
        files.download("/usr", &back).limit(Size::mib(1)).await,
        ErrorKind::InvalidInput,
        "size limit",
    );
    assert_fails(files.download("/none", &back).await, ErrorKind::NotFound, "/none");
    assert_fails(files.upload(host.path().join("none"), "/x").await, ErrorKind::NotFound, "none");
    assert_fails(
        files.user("nobody").upload(&from, "/etc/x").await,
        ErrorKind::PermissionDenied,
        "/etc/x",
    );
    Ok(())
}

pub(super) async fn a_watch_sees_what_commands_do(subject: Subject) -> Result<()> {
    use ChangeKind::{Created, Modified, Removed};
    let sandbox = subject.sandbox().await?;
    sandbox.fs().create_dir_all("/w").await?;
    let mut watcher = sandbox.fs().watch("/w").recursive().await?;
    for (line, kind, path) in [
        ("mkdir -p /w/a/b; : > /w/a/b/file", Created, "/w/a/b/file"),
        ("mv /w/a /w/moved", Removed, "/w/a"),
        ("echo more >> /w/moved/b/file", Modified, "/w/moved/b/file"),
        ("rm -r /w", Removed, "/w/moved"),
    ] {
        sh(&sandbox, line).await?;
        while watcher.change().await?.map(|it| (it.kind, it.path)).expect(line)
            != (kind, path.into())
        {}
    }
    assert_eq!(watcher.change().await?, None);
    assert_fails(sandbox.fs().watch("/w").await, ErrorKind::NotFound, "/w");
    Ok(())
}
