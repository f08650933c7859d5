use std::{ffi::OsStr, os::unix::ffi::OsStrExt, time::Duration};

use tokio::time::timeout;

use super::{Dialogue, Subject, assert_fails, noise, sh};
use crate::{ErrorKind, Result, State};

pub(super) async fn a_command_gets_its_arguments_and_gives_its_bytes(
    subject: Subject,
) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let odd = OsStr::from_bytes(b"$(id) 'a b'\n\xff*");
    let mut command = sandbox.shell(r#"printf %s "$1$V"; pwd >&2; exit 3"#);
    let output = command.arg("sh").arg(odd).env("V", odd).current_dir("/usr").output().await?;
    assert_eq!(output.stdout, odd.as_bytes().repeat(2));
    assert_eq!((&output.stderr[..], output.status.code()), (&b"/usr\n"[..], Some(3)));

    let status = sandbox.shell("kill -TERM $$").status().await?;
    assert_eq!((status.code(), status.signal(), status.timed_out()), (None, Some(15), false));
    // The search passes over what cannot be run, and a script needs no `#!`.
    sh(&sandbox, "cd /tmp; mkdir a b; : > a/tool; echo 'echo $0 $1' > b/tool; chmod +x b/tool")
        .await?;
    let mut tool = sandbox.command("tool");
    let output = tool.arg("x").env("PATH", "/none:/tmp/a:/tmp/b").output().await?;
    assert_eq!(output.stdout, b"/tmp/b/tool x\n");
    let data = noise(3 << 20);
    assert!(sandbox.command("cat").input(&data[..]).output().await?.stdout == data);
    assert!(sandbox.command("true").input(data).status().await?.success());
    Ok(())
}

pub(super) async fn a_command_that_cannot_start_says_why(subject: Subject) -> Result<()> {
    use ErrorKind::{InvalidInput, NotFound, PermissionDenied};
    let sandbox = subject.sandbox().await?;
    let run = |program| sandbox.command(program);
    assert_fails(run("no-such").output().await, NotFound, "cannot run \"no-such\": No such file");
    assert_fails(run("/etc/passwd").spawn().await, PermissionDenied, "/etc/passwd");
    assert_fails(run("true").current_dir("/none").status().await, NotFound, "directory /none");
    assert_fails(run("true").user("ghost").status().await, NotFound, "\"ghost\"");
    assert_fails(run("true").arg("a\0b").status().await, InvalidInput, "NUL");
    assert_fails(run("true").env("A=B", "").status().await, InvalidInput, "A=B");
    assert_fails(run("true").arg("x".repeat(200_000)).status().await, InvalidInput, "too long");
    assert_fails(run("true").arg("x".repeat(5 << 20)).status().await, InvalidInput, "the limit");
    assert_eq!(sh(&sandbox, "echo fine").await?, "fine");
    Ok(())
}

pub(super) async fn a_child_streams_both_ways(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let mut cat = Dialogue::start(&sandbox, "cat; exit 7").await?;
    assert_eq!([cat.say("one").await?, cat.say("two").await?], ["one", "two"]);
    assert_eq!(cat.child.try_wait()?, None);
    drop(cat.input);
    assert_eq!(cat.child.wait().await?.code(), Some(7));
    Ok(())
}

pub(super) async fn a_paused_sandbox_stands_still_and_wakes_on_use(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let mut cat = Dialogue::start(&sandbox, "cat").await?;
    for _ in 0..2 {
        sandbox.pause().await?;
        assert_eq!(sandbox.state().await?, State::Paused);
    }
    {
        let mut answer = std::pin::pin!(cat.say("held"));
        assert!(timeout(Duration::from_millis(500), &mut answer).await.is_err());
        sandbox.resume().await?;
        assert_eq!(answer.await?, "held");
    }

    sandbox.pause().await?;
    let checkpoint = sandbox.checkpoint().await?;
    assert_eq!(sandbox.state().await?, State::Paused);
    assert_eq!(sh(&sandbox, "echo woken").await?, "woken");
    assert_eq!((sandbox.state().await?, &*cat.say("still").await?), (State::Running, "still"));
    sandbox.rewind(&checkpoint).await?;
    assert_eq!(sh(&sandbox, "echo rewound").await?, "rewound");
    subject.runtime.checkpoints().remove(checkpoint.id()).await
}

pub(super) async fn a_guest_that_panics_says_so(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let before = sandbox.checkpoint().await?;
    let crash = sandbox.shell("echo c > /proc/sysrq-trigger").status().await;
    assert!(crash.as_ref().is_err_and(|error| error.console().is_some()), "{crash:?}");
    assert_fails(crash, ErrorKind::VmFailed, "kernel panicked: sysrq triggered crash");
    assert_fails(sandbox.fs().read("/etc/passwd").await, ErrorKind::VmFailed, "panicked");
    assert_fails(sandbox.checkpoint().await, ErrorKind::VmFailed, "panicked");
    assert_eq!(sandbox.state().await?, State::Failed);

    sandbox.rewind(&before).await?;
    assert_eq!(sh(&sandbox, "echo back").await?, "back");
    subject.runtime.checkpoints().remove(before.id()).await
}
