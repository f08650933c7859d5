//! Warm pools, and the host's memory budget.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use futures::future::try_join_all;
use space_sandbox::{
    CreateSandbox,
    ErrorKind::*,
    Policy, PoolInfo, Quota, Result, Runtime, Sandbox, Size,
    backend::{Pool, Shelf, Storage, Survey},
};

use crate::{
    Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    process_of, sh, small_root, until,
    web::{TOKEN, Web},
};

/// Leaves the mark by which a member is known.
const WARM: &str = "date +%s.%N > /dev/shm/warmed";

async fn was_member(sandbox: &Sandbox) -> Result<bool> {
    Ok(sh(sandbox, "ls /dev/shm").await?.contains("warmed"))
}

async fn pool_with(runtime: &Runtime, condition: impl Fn(&PoolInfo) -> bool) -> Result<PoolInfo> {
    loop {
        match runtime.pools().list().await?.pop().filter(&condition) {
            Some(pool) => return Ok(pool),
            None => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

/// The processes that run from the volumes of `storage`.
async fn vmms(storage: &dyn Storage) -> Result<Vec<i32>> {
    let volumes = storage.list(Shelf::Scratch).await?;
    let vmm = |process: std::fs::DirEntry| {
        let directory = crate::directory_of(&process.path())?;
        // gVisor runs its guest in processes of its own, which share its descriptors.
        let status = std::fs::read_to_string(process.path().join("status")).ok()?;
        status.contains(&format!("PPid:\t{}\n", std::process::id())).then_some(())?;
        volumes.iter().find(|volume| directory.ends_with(volume.key()))?;
        process.file_name().to_str()?.parse().ok()
    };
    Ok(std::fs::read_dir("/proc")?.flatten().filter_map(vmm).collect())
}

#[apply(vm_test!)]
#[also(Connected, OnCluster, InLab)]
async fn a_member_gets_its_name_settings_and_rights_at_the_claim(fixture: Fixture) -> Result<()> {
    let runtime = fixture.tenant().await?;
    let web = Web::start(&fixture).await?;
    let create = |name: &str| {
        let create = runtime.sandboxes().create("debian").name(name).env("HOST", &web.host);
        create.policy(Policy::new().allow(web.rule().secret("TOKEN"))).secret("TOKEN", TOKEN)
    };
    // Other tests add authorities to this home, which puts members out of date.
    let (sandbox, claimed) = loop {
        let pool = runtime.pools().set("debian", 1).warm(WARM).await?;
        assert_eq!((pool.target, pool.resources.memory()), (1, Size::mib(256)));
        let claimed = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
        match create("claimed").workdir("/new").await? {
            sandbox if was_member(&sandbox).await? => break (sandbox, claimed),
            sandbox => sandbox.remove().await?,
        }
    };
    assert_eq!(runtime.pools().list().await?.len(), 1);
    assert!(fixture.runtime.pools().list().await?.is_empty());
    runtime.pools().remove("debian").await?;
    assert!(runtime.pools().list().await?.is_empty());

    let id = runtime.sandboxes().get("claimed").await?.id().to_string();
    assert_eq!(sh(&sandbox, "echo $(hostname) $PWD").await?, format!("{id:.15} /new"));
    assert!(sh(&sandbox, "date +%s.%N").await?.parse::<f64>().unwrap() > claimed);
    let call = r#"curl -fsS -H "Authorization: Bearer $TOKEN" https://$HOST/private/echo"#;
    let echoed = sh(&sandbox, call).await?;
    assert!(echoed.contains("Bearer ****") && !echoed.contains(TOKEN), "{echoed}");
    assert!(web.seen()[0].contains(TOKEN));
    sandbox.suspend().await?;
    assert!(was_member(&sandbox).await?);
    sandbox.remove().await
}

#[apply(vm_test!)]
async fn a_home_fills_its_pools_from_the_latest_build(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let storage = space_store::open(home.path())?;
    let builder = builder(home.path()).storage(storage.clone()).pool_budget(Size::mib(512));
    let runtime = builder.clone().open().await?;
    let build = |version: &str| {
        let build = runtime.templates().build("t").image(small_root()).memory(Size::mib(128));
        let build = build.start(format!("echo {version} > /dev/shm/version"));
        build.ready("test -s /dev/shm/version").after_restore("echo $WHO >> /dev/shm/hook")
    };
    let pools = runtime.pools();
    let create = || runtime.sandboxes().create("t");
    build("one").await?;
    assert_fails(pools.set("nope", 1).await, NotFound, "no template");
    assert_fails(pools.set("t", 2).max(1).await, InvalidInput, "over the maximum");
    assert_fails(pools.set("t", 5).await, InvalidInput, "5 members of 128 MiB are over");
    runtime.set_quota(Quota::default().memory(Size::gib(1))).await?;
    assert_fails(pools.set("t", 1).max(9).await, QuotaExceeded, "memory in pools: 1152 MiB");
    runtime.set_quota(Quota::default()).await?;
    assert_eq!(pools.set("t", 1).max(9).warm(WARM).await?.ready, 1);
    assert_fails(pools.set("t", 2).warm("echo no; exit 3").await, CommandFailed, "no");
    assert_fails(create().name("sb-".to_owned() + &"0".repeat(32)).await, InvalidInput, "an id");
    let pool = pools.list().await?.remove(0);
    assert_eq!((pool.size, pool.ready, pool.hits, pool.warm.as_deref()), (1, 1, 0, Some(WARM)));

    // A burst empties the pool, is served all the same, and makes the pool grow to its budget.
    let burst =
        try_join_all((0..5).map(|n| create().env("WHO", n.to_string()).into_future())).await?;
    let mut members = 0;
    let mut identities = HashSet::new();
    for (n, sandbox) in burst.iter().enumerate() {
        members += u64::from(was_member(sandbox).await?);
        assert_eq!(sh(sandbox, "cat /dev/shm/hook").await?, n.to_string());
        let identity = sh(sandbox, "cat /etc/machine-id; head -c 16 /dev/urandom | md5sum").await?;
        identities.extend(identity.lines().map(String::from));
        sandbox.remove().await?;
    }
    assert!(members >= 1 && identities.len() == 10, "{members} {identities:?}");
    let pool = pool_with(&runtime, |pool| pool.ready == 4).await?;
    assert_eq!((pool.target, pool.hits, pool.misses), (4, members, 5 - members));
    pools.set("t", 1).warm(WARM).await?;

    build("two").await?;
    assert_eq!(sh(&create().await?, "cat /dev/shm/version").await?, "two");
    pool_with(&runtime, |pool| pool.ready == 1).await?;
    let sandbox = create().await?;
    assert!(was_member(&sandbox).await? && sh(&sandbox, "cat /dev/shm/version").await? == "two");
    sandbox.remove().await?;

    pool_with(&runtime, |pool| pool.ready == 1).await?;
    let doomed = vmms(&*storage).await?;
    assert!(!doomed.is_empty());
    for pid in doomed.into_iter().filter_map(rustix::process::Pid::from_raw) {
        let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
    }
    assert_eq!(sh(&create().await?, "echo alive").await?, "alive");

    runtime.close().await?;
    assert_eq!(storage.list(Shelf::Scratch).await?, []);
    let runtime = builder.pool(Arc::new(Greedy)).open().await?;
    assert_eq!(pool_with(&runtime, |pool| pool.ready == 1).await?.target, 1);
    runtime.templates().remove("t").await?;
    assert!(runtime.pools().list().await?.is_empty() && vmms(&*storage).await?.is_empty());
    runtime.close().await
}

/// Plans past every bound.
#[derive(Debug)]
struct Greedy;

impl Pool for Greedy {
    fn plan(&self, _: &Survey) -> Vec<u32> {
        vec![u32::MAX; 9]
    }
}

#[apply(vm_test!)]
async fn a_home_keeps_to_its_memory_budget(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    builder(home.path()).memory_budget(Size::mib(256)).open().await?.close().await?;
    let runtime = builder(home.path()).open().await?;
    runtime.templates().build("t").image(small_root()).memory(Size::mib(128)).await?;
    let create = || runtime.sandboxes().create("t");
    let waiting = |create: CreateSandbox| tokio::spawn(create.wait(Duration::MAX).into_future());
    assert_eq!(runtime.pools().set("t", 2).await?.ready, 2);
    let first = create().name("first").await?;
    let second = create().await?;
    pool_with(&runtime, |pool| pool.target == 0).await?;

    let full = "no room for 128 MiB: sandboxes have 256 MiB of its memory budget of 256 MiB";
    assert_fails(create().await, HostFull, full);
    let misses = runtime.pools().list().await?[0].misses;
    assert_fails(create().wait(Duration::from_millis(50)).await, HostFull, full);
    assert_eq!(runtime.pools().list().await?[0].misses, misses, "one that waits claims nothing");
    assert_fails(runtime.pools().set("t", 1).warm("true").await, HostFull, full);
    assert_fails(first.fork().await, HostFull, full);
    let checkpoint = first.checkpoint().await?;
    first.rewind(&checkpoint).discard().await?;
    let large = runtime.sandboxes().create(&checkpoint).cold_boot().memory(Size::gib(1));
    assert_fails(
        large.wait(Duration::MAX).await,
        InvalidInput,
        "more than the host's memory budget",
    );

    let third = waiting(create());
    let process = process_of(&first).await?;
    first.suspend().await?;
    let third = third.await.unwrap()?;
    until(|| !process.exists()).await;
    assert_fails(first.resume().await, HostFull, full);
    third.set_policy(Policy::new().allow("example.com")).await?;
    let fork = tokio::spawn(third.fork().wait(Duration::MAX).into_future());
    sh(&third, "true").await?;
    third.set_policy(Policy::new()).await?;
    second.remove().await?;
    let fork = fork.await.unwrap()?;
    assert_eq!(sh(&fork, "echo in").await?, "in");
    assert_eq!(fork.policy().await?, Policy::new());
    fork.remove().await?;
    pool_with(&runtime, |pool| (pool.target, pool.ready) == (1, 1)).await?;

    first.resume().await?;
    let never = waiting(create());
    pool_with(&runtime, |pool| pool.ready == 0).await?;
    runtime.close().await?;
    assert_fails(never.await.unwrap(), Interrupted, "closed");
    Ok(())
}
