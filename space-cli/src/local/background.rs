//! Finds the runtime that a command is for, and starts one in the background if the home has none.

use std::{
    fs::File,
    os::unix::{fs::OpenOptionsExt, net::UnixStream},
    process::Stdio,
    time::{Duration, Instant},
};

use serde::Deserialize;
use space_sandbox::{Backend, Error, ErrorKind, Result, Runtime, RuntimeBuilder};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::remote::end;

/// How long a home may be open without being served, as while a runtime starts or ends.
const STARTUP: Duration = Duration::from_secs(10);
const LOG: &str = "runtime.log";

/// Connects to the runtime of the home, and starts one, without the `hidden` variables, if there is none.
pub(crate) async fn connect(
    builder: RuntimeBuilder,
    backend: Backend,
    hidden: &[&str],
) -> Result<Runtime> {
    let mut first_try = None;
    let runtime = loop {
        let mut has_waited = |limit| first_try.get_or_insert_with(Instant::now).elapsed() > limit;
        match builder.clone().connect().await {
            // A runtime that is suspending its sandboxes takes as long as it takes.
            Err(error) if error.kind() == ErrorKind::Interrupted => first_try = None,
            Err(error) if is_absent(&error) => {
                match start(builder.clone().setup().await?, backend, hidden).await {
                    Ok(()) if has_waited(6 * STARTUP) => return Err(error),
                    Ok(()) => continue,
                    Err(error) if error.kind() == ErrorKind::Busy && !has_waited(STARTUP) => {}
                    // A runtime that listens has said why it is unavailable, as when its database is.
                    Err(_) if UnixStream::connect(builder.home_path()?.join("socket")).is_ok() => {
                        return Err(error);
                    }
                    Err(error) => return Err(error),
                }
            }
            connected => break connected?,
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    };
    if backend != Backend::Auto && backend.to_string() != runtime.isolation().name {
        let message =
            format!("the runtime of this home uses {}, and not {backend}", runtime.isolation());
        return Err(
            Error::new(ErrorKind::Conflict, message).with_remedy("end it with `space shutdown`")
        );
    }
    Ok(runtime)
}

fn is_absent(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Interrupted)
}

/// The runtime prints one line, once it listens or has failed.
async fn start(builder: RuntimeBuilder, backend: Backend, hidden: &[&str]) -> Result<()> {
    #[derive(Deserialize)]
    struct Started {
        error: Option<Error>,
    }
    let home = builder.home_path()?;
    let log = home.join(LOG);
    let mut command = tokio::process::Command::new(std::env::current_exe()?);
    command
        .args(["serve", "--background", "--json", "--backend", &backend.to_string(), "--home"])
        .arg(home);
    // It must keep neither the caller's directory busy, nor the caller's locks and pipes open.
    for name in ["SPACE_TOOLS", "SPACE_FIRECRACKER", "SPACE_QEMU", "SPACE_RUNSC", "DOCKER_CONFIG"] {
        command.envs(
            std::env::var_os(name).and_then(|path| Some((name, std::fs::canonicalize(path).ok()?))),
        );
    }
    hidden.iter().for_each(|name| _ = command.env_remove(name));
    // SAFETY: the hook makes one system call, which takes no pointer.
    unsafe {
        command.pre_exec(|| {
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            Ok(())
        })
    };
    // On a full disk there may be no log, and a runtime is needed to make room.
    let opened = File::options().append(true).create(true).mode(0o600).open(&log);
    let mut child = command
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(opened.map_or(Stdio::null(), Stdio::from))
        .spawn()?;
    let mut line = String::new();
    if let Some(stdout) = child.stdout.take() {
        BufReader::new(stdout).read_line(&mut line).await?;
    }
    let silent = |_| {
        Error::new(ErrorKind::Io, "the background runtime ended, and printed nothing")
            .with_remedy(format!("see {}", log.display()))
    };
    serde_json::from_str::<Started>(&line).map_err(silent)?.error.map_or(Ok(()), Err)
}

pub(crate) async fn shutdown(
    builder: RuntimeBuilder,
    backend: Backend,
    detach: bool,
) -> Result<()> {
    let runtime = match builder.clone().connect().await {
        Err(error)
            if is_absent(&error)
                && (detach || !builder.home_path()?.join("state.sqlite").exists()) =>
        {
            return Ok(());
        }
        // A runtime that was killed or detached may have left VMs running.
        Err(error) if is_absent(&error) => connect(builder, backend, &[]).await?,
        connected => connected?,
    };
    end(runtime, detach).await
}
