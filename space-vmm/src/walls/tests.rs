//! What the walls do to a stand-in for a VMM. The VM tests check them on real ones.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    os::unix::{
        fs::PermissionsExt,
        net::{UnixDatagram, UnixListener, UnixStream},
    },
};

use space_core::Size;

use super::*;
use crate::{
    process::{Process, Slot},
    programs::Program,
};

#[test]
fn only_what_was_handed_over_can_be_reached() {
    let home = tempfile::tempdir().unwrap();
    let path = |name| home.path().join(name);
    fs::create_dir(path("own")).unwrap();
    let mut plan = Plan::new(Some("/usr/bin/true".as_ref()), Role::Vmm, None).unwrap();
    plan.allow(&File::open(path("own")).unwrap(), LISTEN).unwrap();
    plan.allow(&File::create(path("base")).unwrap(), READ).unwrap();
    plan.allow(&File::create(path("disk")).unwrap(), WRITE).unwrap();
    File::create(path("other")).unwrap();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let _unix = UnixListener::bind(path("socket")).unwrap();
    let (confinement, _) = plan.seal().unwrap();

    let confined = || {
        confinement.enter().unwrap();
        let write = |name| File::options().write(true).open(path(name)).map(drop);
        fs::read(path("base")).unwrap();
        write("disk").unwrap();
        UnixListener::bind(path("own/socket")).unwrap();
        std::thread::spawn(|| ()).join().unwrap();
        // The official Firecracker wakes its processors so.
        let own = rustix::thread::gettid().as_raw_pid();
        // SAFETY: the call takes no pointer, and signal 0 is not sent.
        checked(unsafe { libc::syscall(libc::SYS_tkill, own, 0) }).unwrap();
        let by_id = Some(rustix::process::getpid());
        let core = Resource::Core;
        let attempts = [
            rustix::process::prlimit(by_id, core, rustix::process::getrlimit(core))
                .map(drop)
                .map_err(Into::into),
            write("base"),
            fs::read(path("other")).map(drop),
            fs::remove_file(path("disk")),
            fs::set_permissions(path("other"), fs::Permissions::from_mode(0o777)),
            std::os::unix::fs::symlink("../other", path("own/link")),
            TcpStream::connect(tcp.local_addr().unwrap()).map(drop),
            UnixStream::connect(path("socket")).map(drop),
            UnixDatagram::unbound().map(drop),
            Command::new("/usr/bin/true").status().map(drop),
            std::env::set_current_dir("."),
        ];
        for (index, attempt) in attempts.into_iter().enumerate() {
            let denied = Err(io::ErrorKind::PermissionDenied);
            assert_eq!(attempt.map_err(|error| error.kind()), denied, "{index}");
        }
        assert!(rustix::thread::capabilities(None).unwrap().permitted.is_empty());
    };
    std::thread::scope(|scope| _ = scope.spawn(confined));
}

const SHELL: &str = "/usr/bin/bash";

/// Starts a shell as a VMM is started.
async fn spawn(walls: &Walls, home: &Path, arguments: &[&str]) -> Process {
    let size = Size::mib(128);
    let resources = Resources::new(1, size, size).unwrap();
    let program = Program::At(SHELL.into());
    let mut launcher = walls.launcher("the shell", &program, Role::Vmm, home, resources).unwrap();
    launcher.share(Slot::Disk, File::create(home.join("disk")).unwrap(), WRITE).unwrap();
    launcher.spawn(arguments).await.unwrap()
}

/// Runs `script` as a VMM is run, and returns how it ended and its console. `$1` is another's file.
async fn run(walls: &Walls, script: &str) -> (String, String) {
    let home = tempfile::tempdir().unwrap();
    let other = tempfile::NamedTempFile::new().unwrap();
    let arguments = ["--norc", "-c", script, "sh", other.path().to_str().unwrap()];
    let process = spawn(walls, home.path(), &arguments).await;
    let cgroups = walls.plan(None, Role::Vmm, Resources::default()).unwrap().limits;
    let end = process.exited().await.message().to_owned();
    let groups = cgroups.cgroups(&process.pid().to_string());
    assert!(!groups.is_empty() || walls.examine(Wall::MemoryLimit).is_err());
    assert!(groups.iter().all(|group| !group.exists()));
    (end, process.console.tail().trim().to_owned())
}

#[tokio::test]
async fn a_vmm_that_is_slow_to_exit_still_explains_an_error() {
    let home = tempfile::tempdir().unwrap();
    let walls = Walls::probe(SHELL.as_ref(), Role::Vmm).unwrap();
    let process =
        spawn(&walls, home.path(), &["--norc", "-c", "echo why; while :; do :; done"]).await;
    let exchange = async {
        while !process.console.tail().contains("why") {
            tokio::task::yield_now().await;
        }
        Err::<(), _>(io::Error::from(io::ErrorKind::NotFound).into())
    };
    let error = process.within(std::time::Duration::MAX, exchange).await.unwrap_err();
    process.kill().await;
    assert!(error.console().is_some_and(|it| it.contains("why")), "{error:?}");
}

#[tokio::test]
#[ignore = "needs root; `cargo xtask test` runs it"]
async fn a_jail_hides_the_host_as_root_and_in_a_user_namespace() {
    let script = r#"for path in "$1" /etc/passwd /proc/1 /sys /run/lock /proc/self/fd/101; do
            test -e "$path" && echo -n "${path/#$1/other} "
        done
        echo saved >> /proc/self/fd/101 && echo -n "$((UID - $$ * (UID > 65534))) $HOSTNAME""#;
    let mut walls = Walls::probe(SHELL.as_ref(), Role::Vmm).unwrap();
    assert_eq!(run(&walls, script).await.1, "/proc/self/fd/101 1879048192 space");
    walls.jail = Ok(User::Runtime);
    assert_eq!(run(&walls, script).await.1, "/proc/self/fd/101 65534 space");
    assert!(!walls.active(Role::Vmm).contains(&Wall::OwnUser));
    walls.jail = Err(Error::new(ErrorKind::HostSetup, "no namespaces"));
    assert!(run(&walls, script).await.1.starts_with("other /etc/passwd /proc/1 /sys"));
    assert!(!walls.active(Role::Vmm).contains(&Wall::Namespaces));
}

#[tokio::test]
#[ignore = "needs root; `cargo xtask test` runs it"]
async fn a_vmm_that_takes_too_much_is_ended() {
    let walls = Walls::probe(SHELL.as_ref(), Role::Vmm).unwrap();
    walls.examine(Wall::MemoryLimit).unwrap();
    // The limit is 768 MiB, and the loop would end at 2 GiB.
    let greedy = r#"printf -v a %16777216s; for i in {1..128}; do b[i]=$a; done; echo survived"#;
    let (end, console) = run(&walls, greedy).await;
    assert!(end.contains("SIGKILL") && console.is_empty(), "{end}: {console}");
    let filling = r#"printf -v a %1048576s; for i in {1..129}; do echo "$a"; done >&101"#;
    let (end, _) = run(&walls, &format!("trap - XFSZ; {filling}")).await;
    assert!(end.contains("SIGXFSZ"), "{end}");
}
