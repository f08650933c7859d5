//! Bad input and failing hosts.

use std::{fs, sync::Arc, time::Duration};

use rustix::process::Signal;
use space_sandbox::{
    ErrorKind::*,
    IsolationLevel, Result, Size, State, Stdio,
    backend::{Btrfs, Directory, Shelf, Storage, Volume},
};

use crate::{
    Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    files_of, memory_files, process_of, sh, signal_vmm, small_root,
};

#[apply(vm_test!)]
#[also(InLab)]
#[needs(Root)]
async fn a_checkpoint_on_a_full_disk_fails_and_the_next_is_right(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let storage = Arc::new(Btrfs::create(&home.path().join("image"), Some(Size::mib(600)))?);
    let runtime = builder(home.path()).storage(storage.clone()).open().await?;
    let sandbox = runtime.sandboxes().create(small_root()).memory(Size::mib(256)).await?;
    let sum = sh(&sandbox, "yes $(head -c 3000 /dev/urandom | base64) | head -c 90000000 | tee /dev/shm/early | md5sum").await?;

    let ballast = Volume::new(Shelf::Scratch, "ballast")?;
    storage.create(&ballast).await?;
    let file = fs::File::create(storage.path(&ballast).join("file"))?;
    // Btrfs must have room for metadata before data takes all of the device, or the disk's clone may
    // fail first. Small files are stored as metadata, and each that stays keeps its block group.
    let small = |number: u32| storage.path(&ballast).join(number.to_string());
    (0..6000).try_for_each(|number| fs::write(small(number), [1; 2000]))?;
    rustix::fs::syncfs(&file).unwrap();
    (0..6000).filter(|number| number % 200 != 0).try_for_each(|it| fs::remove_file(small(it)))?;
    // Enough is left to begin a checkpoint, and not enough for its memory.
    rustix::fs::syncfs(&file).unwrap();
    let free = rustix::fs::fstatvfs(&file).unwrap();
    rustix::fs::fallocate(
        &file,
        rustix::fs::FallocateFlags::empty(),
        0,
        free.f_bavail * free.f_frsize - (80 << 20),
    )
    .unwrap();
    assert_fails(sandbox.checkpoint().await, StorageFull, "memory: No space left on device");
    // On Firecracker it is paused while the disk is full, until what was written of its memory is gone.
    while sandbox.state().await? == State::Paused {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(sh(&sandbox, "echo late | tee /dev/shm/late").await?, "late");
    assert_eq!(runtime.checkpoints().list().await?, []);

    file.set_len(0)?;
    rustix::fs::syncfs(&file).unwrap();
    let restored = runtime.sandboxes().create(&sandbox.checkpoint().await?).await?;
    assert_eq!(
        sh(&restored, "md5sum < /dev/shm/early; cat /dev/shm/late").await?,
        format!("{sum}\nlate")
    );
    runtime.close().await?;
    assert_eq!(storage.list(Shelf::Scratch).await?, [ballast]);
    Ok(())
}

#[apply(vm_test!)]
#[also(Connected, OnCluster, InLab)]
async fn a_vmm_that_dies_is_reported(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let mut child = sandbox.command("cat").stdin(Stdio::piped()).spawn().await?;
    let _input = child.stdin.take();
    signal_vmm(&sandbox, Signal::KILL).await?;
    assert_fails(child.wait().await, VmFailed, "SIGKILL");
    assert_fails(sandbox.pause().await, VmFailed, "SIGKILL");
    assert_fails(sandbox.fork().await, VmFailed, "SIGKILL");
    sandbox.remove().await
}

#[apply(vm_test!)]
#[also(InLab)]
async fn a_vmm_that_hangs_times_out_and_can_be_removed(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let runtime = builder(home.path()).open().await?;
    runtime.templates().build("small").image(small_root()).memory(Size::mib(128)).await?;
    runtime.close().await?;

    let runtime = builder(home.path()).guest_timeout(Duration::from_secs(8)).open().await?;
    let sandbox = runtime.sandboxes().create("small").await?;
    assert!(sandbox.command("sleep").arg("12").status().await?.success(), "quiet is not hung");
    let process = process_of(&sandbox).await?;
    let mut child = sandbox.command("sleep").arg("600").spawn().await?;
    signal_vmm(&sandbox, Signal::STOP).await?;
    let (status, waited) =
        tokio::join!(async { sandbox.command("true").status().await }, child.wait());
    assert_fails(status, TimedOut, "has not answered for 8s");
    assert_fails(waited, TimedOut, "has not answered");
    signal_vmm(&sandbox, Signal::CONT).await?;
    assert_eq!(sh(&sandbox, "echo recovered").await?, "recovered");
    child.kill().await?;

    signal_vmm(&sandbox, Signal::STOP).await?;
    let (paused, removed) = tokio::join!(sandbox.pause(), sandbox.remove());
    assert!(paused.unwrap_err().message().contains("was removed"));
    assert!(removed.is_ok() && !fs::exists(process)?);
    runtime.close().await
}

#[apply(vm_test!)]
#[also(InLab)]
#[needs(Vm)]
async fn a_host_that_lacks_something_says_what(fixture: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let bare = || builder(home.path()).tools(home.path().join("tools"));
    assert_fails(bare().open().await, HostSetup, "no guest kernel");
    let findings = bare().doctor().await?;
    let kernel = findings.iter().find(|finding| finding.subject == "kernel").unwrap();
    assert!(kernel.remedy.as_ref().unwrap().contains("space setup"));
    assert_fails(bare().kernel("/no/vmlinuz").setup().await, NotFound, "/no/vmlinuz");
    assert_fails(bare().kernel("/bin/sh").setup().await, InvalidInput, "not a Linux kernel");
    assert_eq!(fs::read_dir(home.path().join("tools"))?.count(), 0);

    let strict = builder(home.path()).require(IsolationLevel::Hardware).open().await;
    match fixture.runtime.isolation().level {
        IsolationLevel::Hardware => strict?.close().await?,
        _ => assert_fails(strict, HostSetup, "hardware isolation is required"),
    }
    Ok(())
}

#[apply(vm_test!)]
#[also(Connected, OnCluster, InLab)]
async fn a_bad_request_is_refused(fixture: Fixture) -> Result<()> {
    let sandboxes = fixture.runtime.sandboxes();
    let templates = fixture.runtime.templates();
    let create = || sandboxes.create(&fixture.template);
    assert_fails(create().memory(Size::mib(16)).await, InvalidInput, "memory: 16 MiB is outside");
    assert_fails(create().env("", "x").await, InvalidInput, "environment variable");
    assert_fails(sandboxes.create("nothing").await, NotFound, "no template \"nothing\"");
    assert_fails(sandboxes.create("tar:/no/root.tar").await, NotFound, "/no/root.tar");
    assert_fails(sandboxes.create("tar:/bin/sh").await, InvalidInput, "not a tar archive");
    assert_fails(sandboxes.create("tar:/etc").await, InvalidInput, "/etc");
    assert_fails(templates.build("../up").image(small_root()).await, InvalidInput, "not a name");
    assert_fails(templates.build("empty").await, InvalidInput, "needs an image");
    assert_fails(create().await?.fork().many(5000).await, InvalidInput, "limit of 1024");
    Ok(())
}

#[apply(vm_test!)]
#[also(InLab)]
async fn a_damaged_or_foreign_checkpoint_is_refused(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let storage = Arc::new(Directory::open(&home.path().join("storage"))?);
    let runtime = builder(home.path()).storage(storage.clone()).open().await?;
    let sandbox = runtime.sandboxes().create(small_root()).memory(Size::mib(128)).await?;
    let id = sandbox.checkpoint().await?.id();
    let directory = files_of(&*storage, id).await?;
    let memory = memory_files(&directory).remove(0);
    let memory = memory.file_name().unwrap().to_str().unwrap();
    let with = async |name: &str, change: fn(Vec<u8>) -> Vec<u8>| {
        let path = directory.join(name);
        let aside = home.path().join("aside");
        fs::rename(&path, &aside)?;
        fs::write(&path, change(if name == memory { vec![] } else { fs::read(&aside)? }))?;
        let created = runtime.sandboxes().create(id).await;
        fs::rename(aside, path)?;
        created
    };
    fn replace(text: Vec<u8>, from: &str, to: &str) -> Vec<u8> {
        String::from_utf8(text).unwrap().replace(from, to).into()
    }
    let newer = with("manifest.json", |text| replace(text, "\"format\": 2", "\"format\": 3")).await;
    assert_fails(newer, Incompatible, "has format 3");
    let altered =
        with("manifest.json", |text| replace(text, "\"cpu\": \"", "\"cpu\": \"Z80 ")).await;
    assert_fails(altered, Corrupt, "its checksum is wrong");
    let foreign = with("manifest.json", |text| {
        replace(
            replace(text, "\"cpu\": \"", "\"cpu\": \"Z80 "),
            "\n  \"checksum",
            "\n  \"unchecked",
        )
    })
    .await;
    assert_fails(foreign, Incompatible, "cold_boot");
    assert_fails(with("manifest.json", |text| text[..50].into()).await, Corrupt, "is damaged");
    assert_fails(with(memory, |nothing| nothing).await, Corrupt, "wrong size");
    assert_fails(with("state", |state| state[..1000].into()).await, Corrupt, "wrong size");
    let flipped = with("state", |mut state| (state[900] ^= 1, state).1).await;
    assert_fails(flipped, Corrupt, "\"state\" has been altered");
    assert_eq!(sh(&runtime.sandboxes().create(id).await?, "echo whole").await?, "whole");
    runtime.close().await?;
    assert_eq!(storage.list(Shelf::Scratch).await?, []);
    Ok(())
}

#[apply(vm_test!)]
#[also(InLab)]
async fn a_root_that_cannot_boot_shows_the_console(fixture: Fixture) -> Result<()> {
    let root = tempfile::NamedTempFile::new()?;
    let mut archive = tar::Builder::new(root.as_file());
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o644);
    header.set_size(0);
    archive.append_data(&mut header, "proc", &[][..])?;
    archive.finish()?;
    let source = format!("tar:{}", root.path().display());
    let created = fixture.runtime.sandboxes().create(source).memory(Size::mib(128)).await;
    assert_fails(created, VmFailed, "space-guestd: cannot mount proc on /proc");
    Ok(())
}
