//! The walls round a VMM, as the host sees them.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Instant,
};

use rustix::fs::StatVfsMountFlags;
use space_sandbox::{ErrorKind::*, Result, Severity, Size, Wall};

use crate::{
    Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    process_of, sh, small_root, until,
};

fn read(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The words after `name` on its line of a file of the process.
fn field(process: &Path, file: &str, name: &str) -> Vec<String> {
    let text = read(process.join(file));
    let line = text.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    line.split_whitespace().map(String::from).collect()
}

fn is_below(process: PathBuf, ancestor: &Path) -> bool {
    let parent = |it: &PathBuf| Some(it.with_file_name(field(it, "status", "PPid:").first()?));
    std::iter::successors(Some(process), parent).any(|it| it == ancestor)
}

/// The number in one of `files` of a cgroup that the process has to itself.
fn cgroup_limit(process: &Path, files: [&str; 2]) -> Option<u64> {
    read(process.join("cgroup")).lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let group = PathBuf::from(format!("/sys/fs/cgroup/{controllers}{path}"));
        // gVisor's are there with the processes that it has started.
        let members = read(group.join("cgroup.procs"));
        let is_alone = members.lines().all(|pid| is_below(Path::new("/proc").join(pid), process));
        let limit = files.map(|file| read(group.join(file))).concat();
        limit.split_whitespace().next().filter(|_| is_alone)?.parse().ok()
    })
}

fn every_thread_has(process: &Path, name: &str, value: &str) -> bool {
    let threads = fs::read_dir(process.join("task")).unwrap().flatten();
    let found = Vec::from_iter(threads.flat_map(|thread| field(&thread.path(), "status", name)));
    !found.is_empty() && found.iter().all(|it| it == value)
}

fn assert_stands(wall: Wall, process: &Path, neighbour: &Path, home: &Path) {
    let user = |process| field(process, "status", "Uid:")[0].clone();
    let program = read(process.join("comm"));
    // Its memory in MiB, its processors and its threads, for a guest with one processor and 256 MiB.
    let (memory, processors, threads) = match program.trim() {
        "runsc" => (2 * 256 + 512, 1, 129 + 8 * 256),
        "space-gofer" => (1024, 2, 129),
        _ => (2 * 256 + 512, 2, 129),
    };
    match wall {
        Wall::Seccomp => {
            assert!(every_thread_has(process, "Seccomp:", "2"));
            let filters = |it| field(it, "status", "Seccomp_filters:")[0].parse::<u32>().unwrap();
            let its_own = u32::from(program.starts_with("qemu") || program == "runsc\n");
            assert!(filters(process) > filters("/proc/self".as_ref()) + its_own);
        }
        Wall::NoCapabilities => {
            assert!(every_thread_has(process, "CapPrm:", "0000000000000000"));
            assert!(every_thread_has(process, "NoNewPrivs:", "1"));
        }
        Wall::Namespaces => {
            for name in ["ns/mnt", "ns/net", "ns/ipc", "ns/uts"] {
                let space = |process: &Path| fs::read_link(process.join(name)).unwrap();
                assert!(
                    ![space(neighbour), space("/proc/self".as_ref())].contains(&space(process))
                );
            }
            assert_eq!(read(process.join("net/dev")).matches(':').count(), 1, "loopback alone");
            assert_eq!(read(process.join("net/if_inet6")), "", "and that is down");
            let root = process.join("root");
            for hidden in ["etc/passwd", "sys", "proc/1", "dev/mem", "run/lock"] {
                assert!(!root.join(hidden).exists(), "{hidden}");
            }
            assert!(!root.join(home.join("state.sqlite").strip_prefix("/").unwrap()).exists());
            for shown in ["", "dev/null", "proc/self/fd"] {
                let flags = rustix::fs::statvfs(root.join(shown)).unwrap().f_flag;
                assert!(flags.contains(StatVfsMountFlags::RDONLY | StatVfsMountFlags::NOSUID));
            }
        }
        Wall::OwnUser => {
            let own = user(process);
            assert!(![user(neighbour), user("/proc/self".as_ref())].contains(&own));
            assert!(["Uid:", "Gid:"].iter().all(|name| every_thread_has(process, name, &own)));
            assert_eq!(field(process, "status", "Groups:"), [""; 0]);
            let disk = fs::metadata(process.join("fd/101"));
            assert_eq!(
                disk.ok().map(|it| it.uid().to_string()),
                (program != "runsc\n").then_some(own)
            );
        }
        Wall::MemoryLimit => {
            let limit = cgroup_limit(process, ["memory.max", "memory.limit_in_bytes"]);
            assert_eq!(limit, Some(Size::mib(memory).as_bytes()));
        }
        Wall::CpuLimit => {
            assert_eq!(
                cgroup_limit(process, ["cpu.max", "cpu.cfs_quota_us"]),
                Some(processors * 100_000)
            );
        }
        Wall::ProcessLimit => {
            assert_eq!(field(process, "limits", "Max processes")[1], threads.to_string())
        }
        // The host cannot see these. A stand-in for a VMM meets the one, and a guest the other.
        _ => assert!([Wall::Landlock, Wall::DiskRateLimit].contains(&wall), "{wall} is untested"),
    }
}

#[apply(vm_test!)]
#[also(InShortLab)]
async fn every_wall_that_is_reported_stands(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let neighbour = fixture.sandbox().await?;
    let process = process_of(&sandbox).await?;
    let walls = sandbox.inspect().await?.walls;
    let findings = builder(&fixture.home).doctor().await?;
    let promised = findings.iter().filter(|it| it.severity == Severity::Ok);
    assert_eq!(walls, Vec::from_iter(promised.filter_map(|it| it.subject.parse().ok())));
    println!("the walls are {walls:?}");
    assert!(walls.contains(&Wall::Seccomp));
    assert!(!rustix::process::geteuid().is_root() || walls.contains(&Wall::OwnUser));

    let cgroups = || read(process.join("cgroup")).matches("space-vmm-").count();
    if let Some(last) = walls.iter().rfind(|it| [Wall::MemoryLimit, Wall::CpuLimit].contains(it)) {
        let files = match last {
            Wall::CpuLimit => ["cpu.max", "cpu.cfs_quota_us"],
            _ => ["memory.max", "memory.limit_in_bytes"],
        };
        until(|| cgroups() > 0 && cgroup_limit(&process, files).is_some()).await;
    }
    let file_server = (!crate::is_vm()).then(|| crate::gvisor::file_server_of(&process));
    for wall in &walls {
        assert_stands(*wall, &process, &process_of(&neighbour).await?, &fixture.home);
        file_server.iter().for_each(|it| assert_stands(*wall, it, &process, &fixture.home));
    }
    assert_eq!(fs::read(process.join("environ"))?, b"");
    assert_eq!(field(&process, "limits", "Max core file size")[1], "0");
    assert_eq!(sh(&sandbox, "tail -n +3 /proc/net/dev | cut -d: -f1").await?.trim(), "lo");

    let groups = read(process.join("cgroup"));
    let groups =
        Vec::from_iter(groups.lines().filter(|it| it.contains("space-vmm-")).map(|line| {
            let path = line.split_once(':').unwrap().1.replace(':', "");
            Path::new("/sys/fs/cgroup/").join(path.trim_start_matches('/'))
        }));
    assert!(groups.iter().all(|group| group.exists()), "{groups:?}");
    sandbox.remove().await?;
    assert!(!groups.iter().any(|group| group.exists()), "{groups:?}");
    Ok(())
}

#[apply(vm_test!)]
#[also(InShortLab)]
#[needs(Vm)]
async fn a_guest_keeps_to_the_disk_rate(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    assert_fails(
        builder(home.path()).disk_rate(Size::bytes(0)).open().await,
        InvalidInput,
        "1 MiB",
    );
    let runtime = builder(home.path()).require_walls(&[Wall::DiskRateLimit]).open().await?;
    runtime.templates().build("small").image(small_root()).memory(Size::mib(128)).await?;
    runtime.close().await?;

    // The template was saved at another rate.
    let runtime = builder(home.path()).disk_rate(Size::mib(2)).open().await?;
    let sandbox = runtime.sandboxes().create("small").await?;
    let start = Instant::now();
    sh(&sandbox, "dd if=/dev/zero of=/file bs=256k count=48 oflag=direct").await?;
    // 12 MiB, of which a second's worth may go at once.
    assert!(start.elapsed().as_secs_f64() > 4.5, "{:?}", start.elapsed());
    runtime.close().await
}

#[apply(vm_test!)]
#[also(InShortLab)]
#[needs(Firecracker)]
async fn firecracker_runs_with_the_filter_that_is_beside_it(fixture: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let sandbox = fixture.sandbox().await?;
    let tools = home.path().join("tools");
    let vmm = process_of(&sandbox).await?;
    fs::create_dir(&tools)?;
    fs::write(tools.join("firecracker.seccomp"), "not a filter")?;
    // A file that this process writes cannot be run while a fork of another test has it open.
    let mut copy = std::process::Command::new("cp");
    assert!(
        copy.arg(Path::new(&vmm).join("exe")).arg(tools.join("firecracker")).status()?.success()
    );
    let kernel = Path::new(&std::env::var("SPACE_TOOLS").unwrap()).join("kernel");
    std::os::unix::fs::symlink(kernel, tools.join("kernel"))?;
    let runtime = builder(home.path()).tools(tools).open().await?;
    let error = runtime.sandboxes().create(small_root()).await.unwrap_err();
    assert!(error.console().is_some_and(|it| it.contains("Deserialization")), "{error:?}");
    runtime.close().await
}
