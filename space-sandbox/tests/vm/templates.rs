//! Building templates, and the cache behind them.

use std::{
    fs,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use space_sandbox::{
    Error,
    ErrorKind::*,
    IsolationInfo, Result, Runtime, Size,
    backend::{Directory, Isolation, Launch, Machine, Shelf, Storage},
    conformance::{ISOLATION, Subject},
};
use tokio::sync::Barrier;

use crate::{
    Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    root, sh, small_root,
};

#[apply(vm_test!)]
async fn steps_are_cached_by_content(fixture: Fixture) -> Result<()> {
    let host = tempfile::tempdir()?;
    let build = async || {
        let printed = Arc::new(Mutex::new(Vec::new()));
        let log = printed.clone();
        let build =
            fixture.runtime.templates().build("steps").image(small_root()).memory(Size::mib(128));
        let build = build
            .run("echo first; sleep 600 &")
            .env("A", "set")
            .workdir("/app")
            .copy(host.path(), ".");
        let build = build.user("7").run("pidof sleep; cat file; echo $A $(id -u) $PWD");
        let template =
            build.on_output(move |data| log.lock().unwrap().extend_from_slice(data)).await;
        template
            .map(|template| (template, String::from_utf8(printed.lock().unwrap().clone()).unwrap()))
    };
    fs::set_permissions(host.path(), std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    fs::write(host.path().join("file"), "one\n")?;
    let (first, printed) = build().await?;
    assert_eq!(printed, "first\none\nset 7 /app\n");
    fs::File::open(host.path().join("file"))?.set_modified(std::time::UNIX_EPOCH)?;
    assert_eq!(build().await?, (first, String::new()));

    fs::write(host.path().join("file"), "two\n")?;
    assert_eq!(build().await?.1, "two\nset 7 /app\n");
    let create = || fixture.runtime.sandboxes().create("steps");
    assert_eq!(sh(&create().await?, "cat file; echo $A $(id -u)").await?, "two\nset 7");
    assert_fails(create().disk(Size::gib(1)).await, InvalidInput, "cannot shrink");
    Ok(())
}

const DOCKERFILE: &str = r#"
ARG BASE=debian
FROM $BASE AS only
ARG WHO=nobody
ENV GREETING="hello, world" \
    PATH=/opt/bin:$PATH
env OLD style value
WORKDIR /passed
WORKDIR /opt
WORKDIR app
COPY --chown=$WHO . ./
COPY --chmod=755 *.sh /opt/bin/
ADD notes.txt /tmp
COPY --chown=$WHO notes.txt /fresh/.
COPY <<END /etc/motd
"$GREETING"
END
SHELL ["/bin/bash", "-c"]
RUN echo -n {a,b} \
    # a comment
    $WHO > /made
RUN <<END
echo ' more' >> /made
END
EXPOSE 80
USER $WHO
ENTRYPOINT ["tool.sh"]
CMD ["started"]
HEALTHCHECK CMD test -s /dev/shm/started
"#;

#[apply(vm_test!)]
async fn a_dockerfile_builds_as_in_docker(fixture: Fixture) -> Result<()> {
    let context = tempfile::tempdir()?;
    fs::create_dir(context.path().join("logs"))?;
    for (name, content) in [
        ("Dockerfile", DOCKERFILE),
        (".dockerignore", "\u{feff}# not these\r\nlogs\r\n!*/k*\r\n.docker*\r\n/Dockerfile\r\n"),
        ("tool.sh", "#!/bin/sh\necho $0 > /dev/shm/$1"),
        ("notes.txt", ""),
        ("logs/keep", ""),
        ("logs/drop", ""),
    ] {
        fs::write(context.path().join(name), content)?;
    }
    let build =
        fixture.runtime.templates().build("docker").dockerfile(context.path().join("Dockerfile"));
    let sandbox =
        fixture.runtime.sandboxes().create(&build.build_arg("WHO", "daemon").await?).await?;
    let show = "echo $PWD $(id -un) $OLD {1..2} $WHO; cat /made /etc/motd /dev/shm/started; \
                stat -c %U /passed /fresh; find . /tmp/notes.txt -type f -printf '%p %u\\n' | sort";
    let expected = "/opt/app daemon style value 1 2\na b daemon more\n\"hello, world\"\n/opt/bin/tool.sh\nroot\ndaemon\n\
                    ./logs/keep daemon\n./notes.txt daemon\n./tool.sh daemon\n/tmp/notes.txt root";
    assert_eq!(sh(&sandbox, show).await?, expected);
    Ok(())
}

#[apply(vm_test!)]
async fn a_build_that_fails_says_why(fixture: Fixture) -> Result<()> {
    let context = tempfile::tempdir()?;
    let templates = fixture.runtime.templates();
    std::os::unix::fs::symlink("/etc", context.path().join("out"))?;
    for (text, kind, words) in [
        ("FROM debian\n\nONBUILD RUN true", Unsupported, "line 3: ONBUILD is not supported"),
        ("FROM debian\nFROM debian", Unsupported, "a second FROM"),
        ("FROM --platform=linux/arm64 debian", Unsupported, "FROM --platform=linux/arm64"),
        ("FROM debian\nCOPY --from=x a b", Unsupported, "COPY --from"),
        ("FROM debian\nRUN --mount=type=cache,target=/x true", Unsupported, "RUN --mount"),
        ("FROM debian\nADD https://example.test/x /", Unsupported, "ADD from a URL"),
        ("FROM debian\nFROB x", InvalidInput, "line 2"),
        ("FROM debian\nENV A=\"open", InvalidInput, "line 2: a \" is not closed"),
        ("FROM debian\nCOPY none /", InvalidInput, "\"none\" is not in the context"),
        ("FROM debian\nCOPY out/passwd /", InvalidInput, "leads out of the context"),
        ("FROM debian\nCOPY ../../etc/passwd /", InvalidInput, "the context"),
        ("", InvalidInput, "Dockerfile"),
    ] {
        fs::write(context.path().join("Dockerfile"), text)?;
        assert_fails(
            templates.build("bad").dockerfile(context.path().join("Dockerfile")).await,
            kind,
            words,
        );
    }
    let build = || templates.build("bad").image(small_root()).memory(Size::mib(128));
    let words = "step 1 of 1, run echo why >&2; exit 3: it failed (exit status: 3)\nwhy";
    assert_fails(build().run("echo why >&2; exit 3").await, CommandFailed, words);
    assert_fails(build().start("echo crash; exit 1").ready("false").await, CommandFailed, "crash");
    assert_fails(
        build().ready("echo not yet; false").ready_timeout(Duration::from_secs(3)).await,
        TimedOut,
        "not yet",
    );
    assert_fails(templates.get("bad").await, NotFound, "no template");
    Ok(())
}

#[apply(vm_test!)]
async fn eviction_spares_what_is_needed(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let storage = space_store::open(home.path())?;
    let runtime =
        builder(home.path()).storage(storage.clone()).cache_limit(Size::bytes(0)).open().await?;
    let count = async |shelf| storage.list(shelf).await.map(|volumes| volumes.len());
    let images = space_core::Shelf::Images;
    let booted = space_core::Shelf::Templates;
    let sandbox = runtime.sandboxes().create(small_root()).memory(Size::mib(128)).await?;
    assert_eq!((count(images).await?, count(booted).await?), (1, 0));

    let checkpoint = sandbox.checkpoint().await?;
    sandbox.remove().await?;
    assert_eq!(runtime.templates().prune().await?, 0);
    let restored = runtime.sandboxes().create(&checkpoint).await?;
    assert_eq!(sh(&restored, "echo whole").await?, "whole");
    restored.remove().await?;
    runtime.checkpoints().remove(checkpoint.id()).await?;
    assert_eq!((runtime.templates().prune().await?, count(images).await?), (1, 0));
    runtime.close().await
}

/// A real backend that says that it cannot save memory.
#[derive(Debug)]
struct DiskOnly(Arc<dyn Isolation>, IsolationInfo);

#[async_trait::async_trait]
impl Isolation for DiskOnly {
    fn info(&self) -> &IsolationInfo {
        &self.1
    }

    async fn start(&self, launch: Launch) -> Result<Box<dyn Machine>> {
        assert_eq!(launch.restore, None);
        self.0.start(launch).await
    }
}

#[apply(vm_test!)]
async fn a_backend_with_no_memory_checkpoints_conforms(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let real = crate::built_in(home.path()).await?;
    let info = IsolationInfo::new("disk-only", "1", real.info().level);
    let runtime = builder(home.path()).isolation(Arc::new(DiskOnly(real, info))).open().await?;
    let template = runtime.templates().build("debian").image(root()).memory(Size::mib(128)).await?;
    // Every start is a boot, so one case stands for the rest. It takes checkpoints and a fork.
    let case = ISOLATION
        .iter()
        .find(|case| case.name().ends_with("a_checkpoint_needs_nothing_else"))
        .unwrap();
    case.run(Subject::new(runtime.clone(), template)).await?;
    let serving = runtime
        .templates()
        .build("x")
        .image("debian")
        .start("touch /dev/shm/up")
        .ready("ls /dev/shm/up")
        .await?;
    assert_eq!(sh(&runtime.sandboxes().create(&serving).await?, "ls /dev/shm").await?, "up");
    runtime.close().await
}

/// A real backend that fails as many restores as it is told to, and counts its boots.
#[derive(Debug)]
struct Unsteady {
    real: Arc<dyn Isolation>,
    info: IsolationInfo,
    failures: AtomicU32,
    boots: AtomicU32,
    /// The next restore meets this twice: once it has begun, and to go on.
    stall: Mutex<Option<Arc<Barrier>>>,
}

#[async_trait::async_trait]
impl Isolation for Unsteady {
    fn info(&self) -> &IsolationInfo {
        &self.info
    }

    async fn start(&self, launch: Launch) -> Result<Box<dyn Machine>> {
        let stall = self.stall.lock().unwrap().take();
        if let Some(barrier) = stall {
            barrier.wait().await;
            barrier.wait().await;
        }
        let fails = || self.failures.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        match launch.restore {
            None => _ = self.boots.fetch_add(1, Relaxed),
            Some(_) if fails().is_ok() => return Err(Error::new(VmFailed, "an MSR was refused")),
            Some(_) => {}
        }
        self.real.start(launch).await
    }
}

#[apply(vm_test!)]
#[also(OnQemu)]
async fn a_template_that_cannot_be_restored_is_booted_again(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let storage = Arc::new(Directory::open(&home.path().join("storage"))?);
    let open = async |host_kernel: &str| {
        let real = crate::built_in(home.path()).await?;
        let mut info = real.info().clone();
        info.host_kernel = host_kernel.into();
        let backend = Arc::new(Unsteady {
            real,
            info,
            failures: 0.into(),
            boots: 0.into(),
            stall: None.into(),
        });
        let builder = builder(home.path()).storage(storage.clone()).isolation(backend.clone());
        Ok::<_, Error>((builder.open().await?, backend))
    };
    let works = async |runtime: &Runtime| {
        let is_of_one_boot = &format!("{}; cmp /dev/shm/up /mark", crate::UNCACHED);
        sh(&runtime.sandboxes().create("small").await?, is_of_one_boot).await
    };
    let (runtime, backend) = open("6.1.0").await?;
    let build = runtime.templates().build("small").image(small_root()).memory(Size::mib(128));
    let mark = "head -c 16 /dev/urandom > /mark; sync; cp /mark /dev/shm/up";
    build.start(mark).ready("test -s /dev/shm/up").await?;
    backend.boots.store(0, Relaxed);
    for (failures, boots) in [(1, 0), (2, 1)] {
        backend.failures.store(failures, Relaxed);
        works(&runtime).await?;
        assert_eq!(backend.boots.swap(0, Relaxed), boots);
    }

    // One create has its copy of the disk when another replaces the template.
    let barrier = Arc::new(Barrier::new(2));
    *backend.stall.lock().unwrap() = Some(barrier.clone());
    let overtake = async {
        barrier.wait().await;
        backend.failures.store(2, Relaxed);
        works(&runtime).await?;
        Ok(barrier.wait().await)
    };
    tokio::try_join!(works(&runtime), overtake)?;
    assert_eq!(backend.boots.swap(0, Relaxed), 1);

    backend.failures.store(3, Relaxed);
    assert_fails(runtime.sandboxes().create("small").await, VmFailed, "an MSR was refused");
    assert_eq!(backend.boots.swap(0, Relaxed), 1);

    for volume in storage.list(Shelf::Templates).await? {
        let _ = fs::remove_file(storage.path(&volume).join("state"));
    }
    works(&runtime).await?;
    assert_eq!(backend.boots.load(Relaxed), 1);
    runtime.close().await?;

    for (host_kernel, boots) in [("6.1.0", 0), ("6.12.0", 1)] {
        let (runtime, backend) = open(host_kernel).await?;
        works(&runtime).await?;
        assert_eq!(backend.boots.load(Relaxed), boots);
        runtime.close().await?;
    }
    Ok(())
}
