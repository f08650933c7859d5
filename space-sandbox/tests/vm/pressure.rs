//! A runtime whose cgroup has less memory left than its guest has written.

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use space_sandbox::{ErrorKind, Result, Sandbox, Size, State, Timeline};

use crate::{
    Adder, Fixture, builder,
    catalog::{apply, vm_test},
    process_of, sh, small_root,
};

/// Names the cgroup, for the process that this program starts to be the runtime in it.
const CGROUP: &str = "SPACE_TEST_CGROUP";
const SUM: &str = "md5sum < /dev/shm/data";

fn make_cgroup() -> Result<PathBuf> {
    let own = fs::read_to_string("/proc/self/cgroup")?;
    let parent = match own.lines().find_map(|line| line.split_once(":memory:/")) {
        Some((_, own)) => Path::new("/sys/fs/cgroup/memory").join(own),
        None => fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory")
            .map(|()| "/sys/fs/cgroup".into())?,
    };
    let cgroup = parent.join(format!("space-test-{}", std::process::id()));
    Ok(fs::create_dir(&cgroup).map(|()| cgroup)?)
}

/// Sets the limit so that `free` is left beside what the runtime and the VMM of `sandbox` cannot give back.
async fn leave(cgroup: &Path, sandbox: &Sandbox, free: Size) -> Result<()> {
    let mut limit = free.as_bytes();
    for process in [process_of(sandbox).await?, "/proc/self".into()] {
        let status = fs::read_to_string(process.join("status"))?;
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        limit += line.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10;
    }
    let files = ["memory.max", "memory.limit_in_bytes"].map(|name| cgroup.join(name));
    let file = files.iter().find(|it| it.exists()).unwrap();
    // Version 1 refuses until it has written enough of its cache out.
    while fs::write(file, limit.to_string())
        .is_err_and(|it| it.kind() == std::io::ErrorKind::ResourceBusy)
    {
        rustix::fs::sync();
    }
    Ok(())
}

/// Plays the runtime of the test below, if this process was started for that.
pub(crate) async fn run_if_asked() -> Option<Result<()>> {
    Some(run_in(Path::new(&env::var_os(CGROUP)?)).await)
}

async fn run_in(cgroup: &Path) -> Result<()> {
    fs::write(cgroup.join("cgroup.procs"), "0")?;
    let home = tempfile::tempdir()?;
    let runtime = builder(home.path()).open().await?;
    let create = runtime.sandboxes().create(small_root()).memory(Size::mib(640));
    let sandbox = create.timeline(Timeline::off()).await?;
    let mut adder = Adder::start(&sandbox).await?;
    let fill = "head -c 1048576 /dev/urandom > /dev/shm/part
        for it in $(seq 224); do cat /dev/shm/part; done | dd of=/dev/shm/data bs=1M conv=notrunc";
    let first = sh(&sandbox, &format!("{fill}; {SUM}")).await?;
    leave(cgroup, &sandbox, Size::mib(160)).await?;
    let checkpoint = sandbox.checkpoint().await?;
    assert_eq!(adder.add(&sandbox, 2).await?, 2);

    leave(cgroup, &sandbox, Size::gib(2)).await?;
    let second = sh(&sandbox, &format!("{fill}; {SUM}")).await?;
    leave(cgroup, &sandbox, Size::mib(88)).await?;
    let grow =
        "until [ -e /dev/shm/enough ]; do cat /dev/shm/part >> /dev/shm/more; sleep 0.1; done";
    sandbox.shell(grow).detached(true).spawn().await?;
    while sandbox.state().await? == State::Running {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    assert_eq!(sandbox.inspect().await?.pause_reason.unwrap().kind(), ErrorKind::HostFull);
    sandbox.suspend().await?;

    assert_eq!(sh(&sandbox, &format!("touch /dev/shm/enough; {SUM}")).await?, second);
    assert_eq!(adder.add(&sandbox, 3).await?, 5);
    sandbox.rewind(&checkpoint).await?;
    assert_eq!(sh(&sandbox, SUM).await?, first);
    assert_ne!(first, second);
    runtime.close().await
}

#[apply(vm_test!)]
#[also(InLab)]
#[needs(Root, TimeOnQemu, Vm)]
async fn a_guest_is_saved_though_the_host_has_no_memory_for_a_copy(_: Fixture) -> Result<()> {
    let cgroup = make_cgroup()?;
    let mut runtime = tokio::process::Command::new(env::current_exe()?);
    let status = runtime.env(CGROUP, &cgroup).kill_on_drop(true).status().await?;
    // The VMMs of a runtime that was killed take a moment to go.
    crate::until(|| {
        fs::read_dir(&cgroup).unwrap().for_each(|it| _ = fs::remove_dir(it.unwrap().path()));
        fs::remove_dir(&cgroup).is_ok()
    })
    .await;
    assert!(status.success(), "the runtime has ended with {status}");
    Ok(())
}
