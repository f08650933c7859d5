use std::{
    collections::HashSet,
    time::{SystemTime, UNIX_EPOCH},
};

use futures::{TryStreamExt, future::try_join_all};
use sha2::{Digest as _, Sha256};
use tokio::{io::AsyncWriteExt, sync::watch};

use super::{Dialogue, Subject, assert_fails, noise, sh, until};
use crate::{Digest, ErrorKind, Result, Sandbox, Size, State, Stdio};

const COUNTER: &str = "n=0; while read step; do n=$((n + step)); echo $n; done";

async fn forks(sandbox: &Sandbox, count: usize) -> Result<Vec<Sandbox>> {
    sandbox.fork().many(count).await?.into_iter().collect()
}

pub(super) async fn forks_have_their_own_disks(subject: Subject) -> Result<()> {
    let parent = subject.sandbox().await?;
    parent.fs().write("/file", "start\n").await?;
    let mut family = forks(&parent, 2).await?;
    family.push(parent);
    for (n, sandbox) in family.iter().enumerate() {
        sh(sandbox, format!("echo {n} >> /file; sync")).await?;
        if subject.is_linux() {
            sh(sandbox, "echo 3 > /proc/sys/vm/drop_caches").await?;
        }
    }
    for (n, sandbox) in family.iter().enumerate() {
        assert_eq!(sandbox.fs().read_to_string("/file").await?, format!("start\n{n}\n"));
    }
    Ok(())
}

pub(super) async fn forks_have_their_own_entropy_and_identity(subject: Subject) -> Result<()> {
    let forks = forks(&subject.sandbox().await?, 8).await?;
    let mut seen = HashSet::new();
    for fork in &forks {
        let mut random = Vec::new();
        tokio::io::copy(&mut fork.fs().open("/dev/urandom").range(..16).await?, &mut random)
            .await?;
        assert!(random.len() == 16 && seen.insert(random));
    }
    for fork in &forks[..2] {
        let id = fork.id().hex();
        let name = &fork.id().to_string()[..15];
        let told = sh(fork, "uname -n; cat /etc/hostname /etc/machine-id").await?;
        assert_eq!(told, format!("{name}\n{name}\n{id}"));
    }
    Ok(())
}

pub(super) async fn an_old_checkpoint_wakes_at_the_right_time(subject: Subject) -> Result<()> {
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let sandbox = subject.sandbox().await?;
    // A checkpoint's age shows only in its clock. Taken in a pause, it keeps the one that was set.
    if subject.is_linux() {
        sh(&sandbox, "date -s '5 days ago'").await?;
    }
    sandbox.pause().await?;
    let old = sandbox.checkpoint().await?;

    let before = now();
    for sandbox in [subject.runtime.sandboxes().create(&old).await?, sandbox] {
        let told: u64 = sh(&sandbox, "date +%s").await?.parse().expect("a number");
        assert!((before..=now() + 1).contains(&told), "{told}, not {before}");
    }
    subject.runtime.checkpoints().remove(old.id()).await
}

pub(super) async fn a_checkpoint_needs_nothing_else(subject: Subject) -> Result<()> {
    let sandboxes = subject.runtime.sandboxes();
    let checkpoints = subject.runtime.checkpoints();
    let sandbox = sandboxes.create(&subject.template).env("KEPT", "yes").await?;
    sandbox.fs().write("/first", "1").await?;
    let first = sandbox.checkpoint().await?;
    checkpoints.remove(first.id()).await?;
    sandbox.fs().write("/second", "2").await?;
    let second = sandbox.checkpoint().label("zwei \u{2713}").await?;
    assert_fails(sandbox.rewind(&first).await, ErrorKind::NotFound, "no checkpoint");
    assert_eq!(sh(&sandbox, "cat /second").await?, "2");
    sandbox.remove().await?;
    assert_eq!(sandbox.state().await?, State::Removed);
    assert_fails(sandbox.command("true").status().await, ErrorKind::NotFound, "was removed");

    assert!(checkpoints.list().await?.contains(&second));
    let later = sandboxes.create(second.id().to_string()).await?;
    checkpoints.remove(second.id()).await?;
    assert_eq!(sh(&later.fork().await?, "cat /first /second; echo $KEPT").await?, "12yes");
    Ok(())
}

pub(super) async fn a_checkpoint_boots_cold_at_another_size(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    sh(&sandbox, "echo disk > /kept; echo memory > /dev/shm/lost").await?;
    sandbox.pause().await?;
    let checkpoint = sandbox.checkpoint().await?;
    let create = || subject.runtime.sandboxes().create(&checkpoint).cpus(2).memory(Size::mib(128));
    if checkpoint.isolation().memory_checkpoints {
        assert_fails(create().await, ErrorKind::InvalidInput, "cold_boot");
    }
    let cold = create().disk(Size::gib(64)).cold_boot().await?;
    // A backend with a disk format of its own may report any size.
    if checkpoint.isolation().disk_format.is_none() {
        assert_eq!(sh(&cold, "df -B16G --output=size / | tail -1 | tr -d ' '").await?, "4");
    }
    assert!(cold.usage().await?.disk < Size::mib(128), "the larger disk was written out");
    assert_eq!(sh(&cold, "cat /kept; ls /dev/shm; nproc").await?, "disk\n2");
    let kib: u64 =
        sh(&cold, "grep MemTotal /proc/meminfo | tr -dc 0-9").await?.parse().expect("KiB");
    assert!((64 << 10..=128 << 10).contains(&kib), "{kib}");
    assert_eq!(sh(&cold.fork().await?, "nproc").await?, "2");
    subject.runtime.checkpoints().remove(checkpoint.id()).await
}

pub(super) async fn forks_and_rewinds_keep_processes(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let mut counter = Dialogue::start(&sandbox, COUNTER).await?;
    assert_eq!(counter.say("40").await?, "40");
    let saved = sandbox.checkpoint().await?;
    let offset = counter.offset();
    for (step, fork) in forks(&sandbox, 2).await?.iter().enumerate() {
        let answer = counter.find(fork, offset).await?.say(&step.to_string()).await?;
        assert_eq!(answer, (40 + step).to_string());
    }
    assert_eq!(counter.say("100").await?, "140");
    sh(&sandbox, "rm -r /usr/bin").await?;

    let id = sandbox.id();
    sandbox.rewind(&saved).await?;
    assert_fails(counter.say("1").await, ErrorKind::Interrupted, "was rewound");
    assert_fails(counter.child.wait().await, ErrorKind::Interrupted, "was rewound");
    assert_eq!(counter.find(&sandbox, offset).await?.say("2").await?, "42");
    assert_eq!(sh(&sandbox, "cat /etc/machine-id").await?, id.hex());
    subject.runtime.checkpoints().remove(saved.id()).await
}

pub(super) async fn a_large_write_finishes_in_the_restored_sandbox(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let block = noise(1 << 20);
    sandbox.fs().write("/block", &block).await?;
    // It writes past the page cache until it is told to stop, so the checkpoint falls inside a write.
    let writer = "until [ -e /stop ]; do echo >> /count; cat /block /block /block /block; done \
                  | dd of=/large bs=1M iflag=fullblock oflag=direct";
    let id = sandbox.shell(writer).spawn().await?.id();
    until(&sandbox, "[ -s /large ]").await?;
    let checkpoint = sandbox.checkpoint().await?;
    sandbox.remove().await?;

    let restored = subject.runtime.sandboxes().create(&checkpoint).await?;
    sh(&restored, "touch /stop").await?;
    assert!(restored.attach(id).await?.wait().await?.success());
    let mut expected = Sha256::new();
    (0..4 * restored.fs().read("/count").await?.len()).for_each(|_| expected.update(&block));
    let expected = Digest::from_bytes(expected.finalize().into()).hex();
    assert_eq!(sh(&restored, "sha256sum < /large").await?, format!("{expected}  -"));
    subject.runtime.checkpoints().remove(checkpoint.id()).await
}

pub(super) async fn a_template_holds_a_running_service(subject: Subject) -> Result<()> {
    let templates = subject.runtime.templates();
    let build = templates
        .build("conformance-service")
        .image(subject.template.name())
        .run("echo 40 > /start");
    let template = build
        .start("read n < /start; : > /dev/shm/up; read step; echo $((n + step))")
        .ready("ls /dev/shm/up")
        .await?;
    for step in [1, 2] {
        let sandbox = subject.runtime.sandboxes().create(&template).await?;
        let service = sandbox.attach(sandbox.processes().await?[0].id).await?;
        assert_eq!(
            Dialogue::with(service, 0).say(&step.to_string()).await?,
            (40 + step).to_string()
        );
    }
    templates.remove(template.name()).await
}

/// Only changed pages are saved, so try pages that change, change back, and turn to zeros.
pub(super) async fn memory_is_right_in_every_generation(subject: Subject) -> Result<()> {
    let mut sandbox = subject.sandbox().await?;
    let data = noise(2 << 20);
    let zeros = vec![0; 2 << 20];
    let mut saved = Vec::new();
    for (generation, content) in [&data, &zeros, &data, &zeros].into_iter().enumerate() {
        sandbox.shell("cat 1<> /dev/shm/pages").input(&content[..]).status().await?;
        saved.push((sandbox.checkpoint().await?, content));
        if generation == 2 {
            sandbox = sandbox.fork().await?;
        }
    }
    for (checkpoint, content) in saved {
        sandbox.rewind(&checkpoint).await?;
        assert!(sandbox.fs().read("/dev/shm/pages").await? == *content);
        subject.runtime.checkpoints().remove(checkpoint.id()).await?;
    }
    Ok(())
}

pub(super) async fn a_stream_goes_on_through_ten_checkpoints(subject: Subject) -> Result<()> {
    const TENTH: usize = 10_000_000;
    let sandbox = subject.sandbox().await?;
    let data = noise(10 * TENTH);
    let mut cat = sandbox.command("cat").stdin(Stdio::piped()).spawn().await?;
    let (mut input, mut output) = cat.stdin.take().zip(cat.stdout.take()).expect("pipes");
    let (received, mut progress) = watch::channel(0);

    // Each checkpoint is taken while a tenth is flowing both ways.
    let write = async {
        let mut checkpoints = Vec::new();
        for (n, tenth) in data.chunks(TENTH).enumerate() {
            let checkpoint = async {
                let _ = progress.wait_for(|count| *count > n * TENTH).await;
                sandbox.checkpoint().await
            };
            let write = async { Ok(input.write_all(tenth).await?) };
            checkpoints.push(tokio::try_join!(checkpoint, write)?.0);
        }
        input.shutdown().await?;
        Ok(checkpoints)
    };
    let read = async {
        let mut hash = Sha256::new();
        while let Some(chunk) = output.try_next().await? {
            hash.update(&chunk);
            received.send_modify(|count| *count += chunk.len());
        }
        Ok::<_, crate::Error>(hash.finalize())
    };
    let (checkpoints, hash) = tokio::try_join!(write, read)?;
    assert_eq!((hash, checkpoints.len()), (Sha256::digest(&data), 10));
    assert!(cat.wait().await?.success());

    // One that was saved with data in flight answers a new host.
    sandbox.rewind(&checkpoints[5]).await?;
    assert_eq!(sh(&sandbox, "echo again").await?, "again");
    let store = subject.runtime.checkpoints();
    try_join_all(checkpoints.iter().map(|checkpoint| store.remove(checkpoint.id()))).await.map(drop)
}
