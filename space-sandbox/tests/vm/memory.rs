//! What a sandbox's memory costs the host.

use std::{
    collections::HashSet,
    fs,
    os::unix::fs::MetadataExt,
    time::{Duration, Instant},
};

use space_sandbox::{Result, Sandbox};

use crate::{
    Adder, Fixture,
    catalog::{apply, vm_test},
    files_of, process_of, sh,
};

const FILL: &str = "head -c 33554432 /dev/urandom > /dev/shm/data; cksum < /dev/shm/data";

#[apply(vm_test!)]
#[also(InShortLab)]
async fn a_checkpoint_stores_no_untouched_memory(fixture: Fixture) -> Result<()> {
    let checkpoint = fixture.sandbox().await?.checkpoint().await?;
    let directory = files_of(&*fixture.storage, checkpoint.id()).await?;
    for name in ["memory", "disk"] {
        let file = fs::metadata(directory.join(name))?;
        assert!(file.blocks() * 512 < file.len() / 2, "{name} is not sparse: {file:?}");
    }
    let touched: u32 = fs::read(directory.join("touched"))?.iter().map(|it| it.count_ones()).sum();
    assert!((16..=1024).contains(&touched), "{touched} blocks are to be read ahead");
    fixture.runtime.checkpoints().remove(checkpoint.id()).await
}

/// The memory file that its VMM maps, and how many KiB of that it shares with another process.
async fn shared(sandbox: &Sandbox) -> Result<(String, u64)> {
    let maps = fs::read_to_string(process_of(sandbox).await?.join("smaps"))?;
    let mut file = String::new();
    let mut is_memory = false;
    let mut kib = 0;
    for line in maps.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Shared_Clean:" | "Shared_Dirty:", size, _] if is_memory => {
                kib += size.parse::<u64>().unwrap();
            }
            [range, _, _, device, inode, ..] if range.contains('-') => {
                is_memory = line.trim_end_matches(" (deleted)").ends_with("/memory");
                file = if is_memory { format!("{device} {inode}") } else { file };
            }
            _ => {}
        }
    }
    Ok((file, kib))
}

#[apply(vm_test!)]
#[also(InShortLab)]
async fn forks_share_the_pages_of_one_capture(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let sum = sh(&sandbox, FILL).await?;
    let forks = sandbox.fork().many(3).await?.into_iter().collect::<Result<Vec<_>>>()?;
    for fork in &forks {
        assert_eq!(sh(fork, "cksum < /dev/shm/data").await?, sum);
    }
    let mut files = HashSet::new();
    for fork in &forks {
        let (file, kib) = shared(fork).await?;
        assert!(kib >= 32 << 10, "a fork shares {kib} KiB");
        files.insert(file);
    }
    assert_eq!(files.len(), 1, "{files:?}");
    Ok(())
}

#[apply(vm_test!)]
#[also(InShortLab)]
#[needs(Firecracker)]
async fn firecracker_returns_freed_memory_to_the_host(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let mut adder = Adder::start(&sandbox).await?;
    let used = async || sandbox.usage().await;
    assert_eq!(adder.add(&sandbox, 2).await?, 2);
    sh(&sandbox, "dd if=/dev/zero of=/dev/shm/large bs=1M count=96").await?;
    let peak = used().await?.memory.as_mib();
    let began = Instant::now();
    sh(&sandbox, "rm /dev/shm/large").await?;
    while used().await?.memory.as_mib() + 64 > peak {
        assert!(began.elapsed().as_secs() < 300, "{:?}, of {peak} MiB", used().await?);
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    // The pages come back, and a checkpoint sees what is written to them.
    let sum = sh(&sandbox, FILL).await?;
    assert!(sum.ends_with(" 33554432"), "{sum}");
    let fork = sandbox.fork().await?;
    assert_eq!((sh(&fork, "cksum < /dev/shm/data").await?, adder.add(&fork, 3).await?), (sum, 5));
    Ok(())
}

#[apply(vm_test!)]
#[also(InLab)]
#[needs(Firecracker)]
async fn firecracker_saves_the_changes_to_memory_above_3_gib(fixture: Fixture) -> Result<()> {
    let sandboxes = fixture.runtime.sandboxes();
    let sandbox =
        sandboxes.create(crate::small_root()).memory(space_sandbox::Size::mib(3328)).await?;
    // The kernel sets no bounce buffers aside, and hands out its highest pages first.
    assert_eq!(sh(&sandbox, "dmesg | grep -c 'software IO TLB: mapped' || true").await?, "0");
    let sum = sh(&sandbox, "head -c 3000000 /dev/urandom | tee /dev/shm/high | md5sum").await?;
    let checkpoint = sandbox.checkpoint().await?;
    assert_eq!(sh(&sandboxes.create(&checkpoint).await?, "md5sum < /dev/shm/high").await?, sum);
    fixture.runtime.checkpoints().remove(checkpoint.id()).await
}
