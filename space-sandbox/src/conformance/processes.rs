use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, sink};

use super::{Dialogue, Subject, assert_fails, sh, until};
use crate::{ErrorKind, Result, Signal, Stdio};

const SLEEPERS: &str =
    "$(cat /proc/[0-9]*/cmdline 2> /dev/null | tr '\\0' _ | grep -o 'sleep_60[0]' | wc -l)";

fn sleepers(count: usize) -> String {
    format!("[ {SLEEPERS} = {count} ]")
}

pub(super) async fn a_timeout_kills_the_tree_and_keeps_the_output(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let mut command = sandbox.shell("echo so far; setsid sleep 600 & sleep 600");
    let output = command.timeout(Duration::from_secs(3)).output().await?;
    assert_eq!(
        (output.status.timed_out(), output.status.success(), &*output.stdout),
        (true, false, &b"so far\n"[..])
    );
    until(&sandbox, &sleepers(0)).await?;
    // The orphan has been reaped.
    sh(&sandbox, "grep -qs '^State:.[RS]' /proc/[0-9]*/status").await?;
    until(&sandbox, "! grep -qs '^State:.Z' /proc/[0-9]*/status").await
}

pub(super) async fn a_command_returns_when_it_exits(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    assert_eq!(sh(&sandbox, "sleep 600 & echo started").await?, "started");
    until(&sandbox, &sleepers(1)).await?;
    assert_eq!(sh(&sandbox, "cat").await?, "");
    let mut echo = sandbox.command("echo").arg("hi").stdin(Stdio::piped()).spawn().await?;
    let _never_closed = echo.stdin.take();
    assert_eq!(echo.wait_with_output().await?.stdout, b"hi\n");
    Ok(())
}

pub(super) async fn every_byte_before_exit_arrives(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let print =
        || sandbox.shell("stty -opost 2> /dev/null; head -c 50000000 /dev/zero; printf end");
    for output in [print().output().await?, print().terminal(24, 80).output().await?] {
        assert!(output.stdout.ends_with(b"\0end") && !output.truncated);
        assert_eq!(output.stdout.len(), 50_000_003);
    }
    let cut = sandbox.command("seq").arg("100000").max_output(6).output().await?;
    assert_eq!(
        (&*cut.stdout, cut.truncated, cut.status.success()),
        (&b"1\n2\n3\n"[..], true, true)
    );
    Ok(())
}

pub(super) async fn a_reader_that_stops_holds_up_nobody(subject: Subject) -> Result<()> {
    const TOTAL: u64 = 8_000_000;
    let sandbox = subject.sandbox().await?;
    let mut writer =
        Dialogue::start(&sandbox, &format!("echo; read go; head -c {} /dev/zero", TOTAL - 1))
            .await?;
    let mut stopped = writer.find(&sandbox, 0).await?.output.into_inner();
    stopped.read_u8().await?;
    writer.input.write_all(b"\n").await?;
    assert_eq!(copy(&mut writer.output, &mut sink()).await?, TOTAL);
    assert_eq!(sh(&sandbox, "echo others").await?, "others");

    // While the buffers on the way to it fill, it can fall behind more than once.
    let mut rest = Vec::new();
    let mut gaps = 0;
    while let Err(gap) = stopped.read_to_end(&mut rest).await {
        assert_fails(Err::<(), _>(gap.into()), ErrorKind::Lagged, "overwritten");
        gaps += 1;
    }
    assert!(gaps > 0, "it was not told of what it missed");
    assert!(rest.len() < 3 << 20, "{} bytes were held for it", rest.len());
    assert_eq!((1 + rest.len() as u64 + stopped.missed(), stopped.offset()), (TOTAL, TOTAL));
    Ok(())
}

pub(super) async fn a_detached_process_is_listed_spooled_and_found_again(
    subject: Subject,
) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let line = "seq 500000; : > /printed; read code; echo bye >&2; exit $code";
    let id =
        sandbox.shell(line).stdin(Stdio::piped()).detached(true).spool(true).spawn().await?.id();
    until(&sandbox, "[ -e /printed ]").await?;
    let listed = sandbox.processes().await?;
    assert_eq!((listed.len(), listed[0].id, listed[0].status), (1, id, None));
    assert_eq!(listed[0].command, ["/bin/sh", "-c", line]);

    let mut child = sandbox.attach(id).await?;
    child.stdin.as_mut().expect("a pipe").write_all(b"9\n").await?;
    assert_eq!(child.wait().await?.code(), Some(9));
    let late = sandbox.attach(id).await?.wait_with_output().await?;
    assert!(late.stdout == (1..=500_000).map(|n| format!("{n}\n")).collect::<String>().as_bytes());
    assert_eq!((&*late.stderr, late.truncated), (&b"bye\n"[..], false));
    assert_eq!(sandbox.processes().await?[0].status, Some(late.status));
    assert_fails(sandbox.attach("999".parse()?).await, ErrorKind::NotFound, "no process 999");
    Ok(())
}

pub(super) async fn signals_and_drops_reach_the_tree(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let tree = || sandbox.shell("setsid sleep 600 & sleep 600");
    let two = sleepers(2);
    let none = sleepers(0);
    let mut child = tree().spawn().await?;
    until(&sandbox, &two).await?;
    assert_fails(
        child.signal(Signal::from_number(99)).await,
        ErrorKind::InvalidInput,
        "not a signal",
    );
    child.signal(Signal::TERM).await?;
    assert_eq!(child.wait().await?.signal(), Some(15));
    until(&sandbox, &none).await?;

    let child = tree().kill_on_drop(true).spawn().await?;
    until(&sandbox, &two).await?;
    drop(child);
    until(&sandbox, &none).await?;

    tokio::select! {
        output = async { tree().output().await } => panic!("{output:?}"),
        started = until(&sandbox, &two) => started?,
    }
    until(&sandbox, &none).await
}

pub(super) async fn a_terminal_is_a_real_one(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let mut command =
        sandbox.shell("stty -echo; echo $TERM; while read x; do stty size < /dev/tty; done");
    let mut shell = Dialogue::with(command.user("nobody").terminal(30, 100).spawn().await?, 0);
    let mut first = [0; 7];
    shell.output.read_exact(&mut first).await?;
    assert_eq!((&first, &*shell.say("").await?), (b"xterm\r\n", "30 100"));
    shell.child.resize(50, 132).await?;
    assert_eq!(shell.say("").await?, "50 132");
    shell.input.write_all(b"\x03").await?;
    assert_eq!(shell.child.wait().await?.signal(), Some(2));
    assert!(sandbox.command("cat").terminal(24, 80).output().await?.status.success());
    Ok(())
}

pub(super) async fn a_command_starts_clean(subject: Subject) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    let run = async |argv: &[&str]| -> Result<String> {
        Ok(String::from_utf8_lossy(
            &sandbox.command(argv[0]).args(&argv[1..]).output().await?.stdout,
        )
        .into())
    };
    // That lists each signal that is blocked or ignored.
    let state = "exec 2>&1; env --list-signal-handling true; umask; cat /proc/self/oom_score_adj";
    assert_eq!(run(&["bash", "-c", state]).await?, "0022\n0\n");
    assert_eq!(run(&["ls", "/proc/self/fd"]).await?, "0\n1\n2\n3\n");
    let variables = run(&["env"]).await?;
    let names: Vec<_> = variables.lines().filter_map(|line| line.split('=').next()).collect();
    let expected = "DENO_CERT GRPC_DEFAULT_SSL_ROOTS_FILE_PATH HOME HOSTNAME NODE_EXTRA_CA_CERTS PATH \
                    REQUESTS_CA_BUNDLE SSL_CERT_FILE";
    assert_eq!(names.join(" "), expected);
    assert_eq!(
        sh(&sandbox, "[ $(cut -d ' ' -f 6 /proc/$$/stat) = $$ ] && echo leader > /dev/stdout")
            .await?,
        "leader"
    );
    Ok(())
}
