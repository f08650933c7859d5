//! What a sandbox's memory costs the host.

use std::{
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
#[needs(Vm)]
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

/// How many KiB of its memory file its VMM shares with another process.
async fn shared(sandbox: &Sandbox) -> Result<u64> {
    let maps = fs::read_to_string(process_of(sandbox).await?.join("smaps"))?;
    let mut is_memory = false;
    let mut kib = 0;
    for line in maps.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Shared_Clean:" | "Shared_Dirty:", size, _] if is_memory => {
                kib += size.parse::<u64>().unwrap();
            }
            [range, ..] if range.contains('-') => {
                is_memory = line.trim_end_matches(" (deleted)").ends_with("/memory");
            }
            _ => {}
        }
    }
    Ok(kib)
}

#[apply(vm_test!)]
#[also(InShortLab)]
#[needs(Vm)]
async fn forks_share_memory_whenever_they_are_taken(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let sum = sh(&sandbox, FILL).await?;
    let mut forks = sandbox.fork().many(2).await?.into_iter().collect::<Result<Vec<_>>>()?;
    forks.push(sandbox.fork().await?);
    forks.push(forks[0].fork().await?);
    let woken = forks[3].fork().await?;
    woken.suspend().await?;
    forks.push(woken);
    // The host may drop clean pages at any time, so each fork is judged by its best round.
    let mut most = vec![0; forks.len()];
    for _ in 0..4 {
        for fork in &forks {
            assert_eq!(sh(fork, "cksum < /dev/shm/data").await?, sum);
        }
        for (fork, most) in forks.iter().zip(&mut most) {
            *most = shared(fork).await?.max(*most);
        }
        if most.iter().all(|kib| *kib >= 32 << 10) {
            break;
        }
    }
    assert!(most.iter().all(|kib| *kib >= 32 << 10), "the forks share {most:?} KiB");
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

#[apply(vm_test!)]
#[also(InLab)]
#[needs(Vm)]
async fn an_import_shares_no_memory_with_what_it_claims_to_be(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let sum = sh(&sandbox, FILL).await?;
    let archive = tempfile::tempdir()?;
    let archive = archive.path().join("archive");
    let sent = sandbox.export(&archive).await?;
    let own = fixture.runtime.sandboxes().create(sent.checkpoint).await?;
    let imported = fixture.empty_tenant()?.sandboxes().import(&archive).await?;
    let fork = sandbox.fork().await?;
    for copy in [&own, &fork, &imported] {
        assert_eq!(sh(copy, "cksum < /dev/shm/data").await?, sum);
    }
    assert!(shared(&own).await? >= 32 << 10);
    assert_eq!(shared(&imported).await?, 0);
    fixture.runtime.checkpoints().remove(sent.checkpoint).await?;
    imported.remove().await
}

/// How many KiB its VMM has that are its own.
async fn anonymous(sandbox: &Sandbox) -> Result<u64> {
    let status = fs::read_to_string(process_of(sandbox).await?.join("status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    Ok(line.split_whitespace().next().unwrap().parse().unwrap())
}

#[apply(vm_test!)]
#[needs(Vm, Time)]
async fn qemu_gives_up_its_copy_of_a_large_save_and_nothing_notices(_: Fixture) -> Result<()> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let home = tempfile::tempdir()?;
    let open = || crate::builder(home.path()).backend(space_sandbox::Backend::Qemu).open();
    let runtime = open().await?;
    let create = runtime.sandboxes().create(crate::small_root()).name("box");
    let sandbox = create.timeline(space_sandbox::Timeline::off()).await?;
    let mut adder = Adder::start(&sandbox).await?;
    let fill = async |sandbox: &Sandbox, byte: char| {
        let fill = format!("head -c 1048576 /dev/zero | tr '\\0' {byte} > /dev/shm/part");
        let copy = "for it in $(seq 96); do cat /dev/shm/part; done | dd of=/dev/shm/data bs=1M conv=notrunc";
        sh(sandbox, &format!("{fill}; {copy}; tail -c 1 /dev/shm/data"))
            .await
            .map(|it| assert!(it.ends_with(byte)))
    };
    let save = async |sandbox: &Sandbox| {
        let process = process_of(sandbox).await?;
        let own = anonymous(sandbox).await?;
        let cpu = sandbox.usage().await?.cpu;
        sandbox.checkpoint().await?;
        let left = anonymous(sandbox).await?;
        assert!(left + (64 << 10) < own, "{left} KiB are left of {own}");
        assert!(sandbox.usage().await?.cpu >= cpu);
        crate::until(|| !process.join("fd/101").exists()).await;
        Result::<_>::Ok(())
    };

    // A stream is in full flow both ways throughout.
    fill(&sandbox, 'a').await?;
    let mut cat = sandbox.command("cat").stdin(space_sandbox::Stdio::piped()).spawn().await?;
    let (mut input, mut output) = cat.stdin.take().zip(cat.stdout.take()).unwrap();
    let is_saved = std::sync::atomic::AtomicBool::new(false);
    let echo = async {
        for turn in 0_u32.. {
            let sent = turn.to_le_bytes().repeat(100_000);
            let mut received = vec![0; sent.len()];
            let is_last = is_saved.load(std::sync::atomic::Ordering::Relaxed);
            tokio::try_join!(input.write_all(&sent), output.read_exact(&mut received))?;
            assert!(sent == received);
            if is_last {
                break;
            }
        }
        Ok(())
    };
    let saving = async {
        save(&sandbox).await.map(|()| is_saved.store(true, std::sync::atomic::Ordering::Relaxed))
    };
    tokio::try_join!(echo, saving)?;
    assert_eq!(adder.add(&sandbox, 2).await?, 2);

    // The next runtime adopts the new process, and can replace that too.
    let process = process_of(&sandbox).await?;
    runtime.detach().await?;
    let runtime = open().await?;
    let sandbox = runtime.sandboxes().get("box").await?;
    assert_eq!((adder.add(&sandbox, 3).await?, process_of(&sandbox).await?), (5, process));
    fill(&sandbox, 'b').await?;
    save(&sandbox).await?;
    let fork = sandbox.fork().await?;
    assert_eq!(sh(&fork, "tr -d b < /dev/shm/data | wc -c").await?, "0");
    assert_eq!(adder.add(&fork, 4).await?, 9);
    sandbox.remove().await?;
    runtime.close().await
}
