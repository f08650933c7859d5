use super::{Subject, assert_fails, sh};
use crate::{ErrorKind, Result, Size};

pub(super) async fn the_daemon_answers_through_a_fork_bomb(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let bomb = "import os, time\nwhile True:\n  try: os.fork()\n  \
                except OSError: open('/dev/shm/refused', 'w'); time.sleep(1)";
    let mut bomb = sandbox.command("python3").args(["-Sc", bomb]).spawn().await?;
    // It has gone off once it is refused a process, or has used up the memory.
    let is_full = async || match subject.is_linux() {
        true => sandbox
            .fs()
            .read_to_string("/sys/fs/cgroup/workload/memory.events")
            .await
            .map(|it| it.lines().any(|line| line.starts_with("max ") && line != "max 0")),
        false => sandbox.fs().read_to_string("/proc/meminfo").await.map(|it| {
            it.lines().any(|line| line.starts_with("MemFree:") && line.ends_with(" 0 kB"))
        }),
    };
    while sandbox.fs().read("/dev/shm/refused").await.is_err() && !is_full().await? {}
    assert_eq!(sandbox.processes().await?[0].id, bomb.id());
    bomb.kill().await?;
    if subject.is_linux() {
        while sandbox.fs().read("/sys/fs/cgroup/workload/pids.current").await? != b"0\n" {}
    } else {
        while sandbox
            .shell("grep -qs '^Name:.python' /proc/[0-9]*/status")
            .status()
            .await?
            .success()
        {}
    }
    assert_eq!(sh(&sandbox, "echo calm | cat").await?, "calm");
    Ok(())
}

pub(super) async fn the_daemon_answers_when_memory_and_disk_run_out(
    subject: Subject,
) -> Result<()> {
    let create = subject.runtime.sandboxes().create(&subject.template);
    let sandbox = create.memory(Size::mib(128)).disk(Size::mib(64)).await?;
    let before = sandbox.usage().await?;
    let status = sandbox.command("tail").arg("/dev/zero").status().await?;
    assert!(status.out_of_memory() && status.signal() == Some(9), "{status}");
    assert!(!sandbox.shell("kill -9 $$").status().await?.out_of_memory());

    assert!(!sandbox.shell("cat /dev/zero > /full").status().await?.success());
    assert_fails(
        sandbox.fs().write("/more", vec![1; 4 << 20]).await,
        ErrorKind::StorageFull,
        "/more",
    );
    assert_eq!(sh(&sandbox, "sync; echo alive").await?, "alive");
    sandbox.pause().await?;
    let after = sandbox.usage().await?;
    assert!(after.cpu > before.cpu && after.memory > before.memory, "{before:?} {after:?}");
    assert!(after.disk.as_mib() > before.disk.as_mib() + 30, "{before:?} {after:?}");
    sandbox.fs().remove("/full").await?;
    sandbox.fs().write("/more", "room").await
}
