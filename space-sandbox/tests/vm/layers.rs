//! Checkpoints on storage without reflinks, which is what a user with no root has on ext4.

use std::{fs, os::unix::fs::FileExt, time::Duration};

use space_sandbox::{
    Checkpoint, ErrorKind::Corrupt, EventKind, Reason, Result, Sandbox, Size, Timeline,
};

use crate::{
    Fixture, UNCACHED, assert_fails,
    catalog::{apply, vm_test},
    event, files_of, sh,
};

async fn sandbox_with_data(fixture: &Fixture, timeline: Timeline) -> Result<Sandbox> {
    let sandbox = fixture.runtime.sandboxes().create(&fixture.template).timeline(timeline).await?;
    sh(&sandbox, "head -c 48M /dev/urandom > /root/data; sync").await.map(|_| sandbox)
}

async fn overwrite(sandbox: &Sandbox, mib: usize) -> Result<String> {
    let write = format!("dd if=/dev/urandom of=/root/data bs=1M seek={mib} count=1 conv=notrunc");
    sh(sandbox, &format!("{write}; md5sum < /root/data")).await
}

async fn has_layers(fixture: &Fixture, checkpoint: &Checkpoint) -> Result<bool> {
    Ok(files_of(&*fixture.storage, checkpoint.id()).await?.join("disk.1").exists())
}

#[apply(vm_test!)]
#[also(InLab)]
#[needs(Root)]
async fn checkpoints_take_room_for_what_changed_and_need_no_other(_: Fixture) -> Result<()> {
    let (fixture, _home) = Fixture::without_reflinks().await?;
    let sandbox = sandbox_with_data(&fixture, Timeline::off()).await?;
    sh(&sandbox, "yes | head -c 64M > /dev/shm/all").await?;
    let mut saved = vec![(overwrite(&sandbox, 0).await?, sandbox.checkpoint().await?)];
    // These 16 MiB are scattered, so they stay in the log.
    let dirty = "perl -e 'open F, \"+</dev/shm/all\"; sysseek(F, $_ * 16384, 0), syswrite F, 2 for 0..4095'";
    sh(&sandbox, dirty).await?;
    saved.push((overwrite(&sandbox, 1).await?, sandbox.checkpoint().await?));

    let before = fixture.storage.used().await?;
    for mib in 2..6 {
        saved.push((overwrite(&sandbox, mib).await?, sandbox.checkpoint().await?));
    }
    let each = (fixture.storage.used().await?.as_bytes() - before.as_bytes()) / 4;
    assert!((Size::mib(1)..Size::mib(14)).contains(&Size::bytes(each)), "{each}");

    sandbox.remove().await?;
    for (number, (sum, checkpoint)) in saved.into_iter().enumerate() {
        let create = fixture.runtime.sandboxes().create(&checkpoint);
        let copy = if number == 4 { create.cold_boot() } else { create }.await?;
        fixture.runtime.checkpoints().remove(checkpoint.id()).await?;
        assert_eq!(sh(&copy, &format!("{UNCACHED}; md5sum < /root/data")).await?, sum);
        copy.remove().await?;
    }
    fixture.runtime.close().await
}

#[apply(vm_test!)]
#[also(InLab)]
#[needs(Root)]
async fn what_a_guest_writes_during_a_save_is_in_it(_: Fixture) -> Result<()> {
    let (fixture, _home) = Fixture::without_reflinks().await?;
    let sandbox = sandbox_with_data(&fixture, Timeline::off()).await?;
    // It writes one block over and over, past its own cache.
    let writer = "n=0; while :; do printf '%04096d' $n | dd of=/root/data bs=4k iflag=fullblock \
        oflag=direct conv=notrunc; echo $n > /dev/shm/written; n=$((n + 1)); done 2> /dev/null";
    sandbox.shell(writer).detached(true).spawn().await?;
    sh(&sandbox, "until [ -s /dev/shm/written ]; do sleep 0.1; done").await?;
    for _ in 0..3 {
        let checkpoint = sandbox.checkpoint().await?;
        let files = fixture.runtime.checkpoints().browse(checkpoint.id()).await?;
        let number = |text: &[u8]| String::from_utf8_lossy(text).trim().parse::<u64>().ok();
        let written = number(&files.read("/dev/shm/written").await?);
        let stored = number(&files.read("/root/data").await?[..4096]);
        assert!(stored.is_some() && stored >= written, "{stored:?} of {written:?}");
    }
    sandbox.remove().await?;
    fixture.runtime.close().await
}

#[apply(vm_test!)]
#[also(OnQemu)]
#[needs(Root)]
async fn the_default_timeline_is_on_and_an_export_has_nothing_overwritten(
    _: Fixture,
) -> Result<()> {
    let (fixture, home) = Fixture::without_reflinks().await?;
    let sandboxes = fixture.runtime.sandboxes();
    let sandbox = sandboxes.create(&fixture.template).name("plain").await?;
    assert_eq!(sandbox.inspect().await?.timeline.every, Some(Duration::from_secs(60)));
    let mut events = fixture.runtime.events().await?;
    sh(&sandbox, "head -c 8M /dev/urandom > /root/data").await?;
    let automatic = event(&mut events, &sandbox, |kind| match kind {
        EventKind::Checkpointed { checkpoint, .. } => Some(checkpoint),
        _ => None,
    });
    let automatic = automatic.await?;
    assert_eq!(automatic.reason(), Reason::Timeline);
    assert!(has_layers(&fixture, &automatic).await?);

    sandbox.stop().await?;
    let [full, emptied] = ["full", "emptied"].map(|name| home.path().join(name));
    sandbox.export(&full).await?;
    let sum = sh(
        &sandbox,
        "dd if=/dev/zero of=/root/data bs=1M count=7 conv=notrunc; md5sum < /root/data",
    )
    .await?;
    sandbox.stop().await?;
    sandbox.export(&emptied).await?;
    assert!(fs::metadata(&emptied)?.len() + (6 << 20) < fs::metadata(&full)?.len());
    let imported = sandboxes.import(emptied).name("imported").await?;
    assert_eq!(sh(&imported, "md5sum < /root/data").await?, sum);
    tokio::try_join!(sandbox.remove(), imported.remove())?;
    fixture.runtime.close().await
}

#[apply(vm_test!)]
#[also(OnQemu)]
#[needs(Root)]
async fn damage_to_shared_files_does_not_reach_the_next_checkpoint(_: Fixture) -> Result<()> {
    const SUMS: &str = "md5sum /dev/shm/data /root/data";
    let (fixture, _home) = Fixture::without_reflinks().await?;
    let create = fixture.runtime.sandboxes().create(&fixture.template);
    let sandbox = create.name("box").timeline(Timeline::off()).await?;
    let fill = "yes balance=1000 | head -c 1M | tee /dev/shm/data > /root/data";
    let sums = sh(&sandbox, &format!("{fill}; {SUMS}")).await?;
    let damaged = sandbox.checkpoint().await?;
    let mut altered = 0;
    for entry in fs::read_dir(files_of(&*fixture.storage, damaged.id()).await?)? {
        let path = entry?.path();
        if path.file_stem().is_some_and(|it| it == "pages" || it == "segment" || it == "disk")
            && path.metadata()?.len() < 1 << 27
        {
            let content = fs::read(&path)?;
            if let Some(at) =
                content.windows(24).rposition(|it| it == b"1000\nbalance=1000\nbalanc")
            {
                fs::File::options().write(true).open(path)?.write_all_at(b"9", at as u64)?;
                altered += 1;
            }
        }
    }
    assert_eq!(altered, 2);
    assert_fails(fixture.runtime.sandboxes().create(&damaged).await, Corrupt, "has been altered");

    sandbox.suspend().await?;
    assert_eq!(sh(&sandbox, &format!("{UNCACHED}; {SUMS}")).await?, sums);
    sandbox.remove().await?;
    fixture.runtime.close().await
}
