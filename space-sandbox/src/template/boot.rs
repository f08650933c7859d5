//! Boots a template, starts its service, and saves it.

use std::time::Duration;

use space_core::{Error, ErrorKind, Result, Volume};
use tokio::time::{Instant, sleep};

use super::{Service, steps::failure};
use crate::{
    Checkpoint, Runtime, Sandbox, Stdio,
    instance::{Origin, Spec},
};

const READY_TIMEOUT: Duration = Duration::from_secs(300);
const READY_INTERVAL: Duration = Duration::from_millis(100);

pub(super) async fn boot(
    runtime: &Runtime,
    spec: Spec,
    origin: Origin,
    service: &Service,
    volume: Volume,
) -> Result<()> {
    if service.start.is_some() && !runtime.isolation().memory_checkpoints {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "this backend cannot keep a start command running",
        ));
    }
    let (sandbox, runtime) = (Sandbox::start(runtime, spec, origin).await?, runtime.clone());
    let save = async {
        sandbox.make_workdir().await?;
        // What a first command reads is then in the saved memory. An image may lack a shell.
        let _ = sandbox.shell("exec true").timeout(runtime.0.guest_timeout).status().await;
        start(&sandbox, service).await?;
        let saved = sandbox.in_turn(|sandbox, instance| async move {
            Checkpoint::take(&runtime, &instance, sandbox.id(), None, Some(volume)).await
        });
        saved.await
    };
    let saved = save.await;
    sandbox.remove().await.and(saved).map(drop)
}

async fn start(sandbox: &Sandbox, service: &Service) -> Result<()> {
    let mut child = match &service.start {
        Some(argv) => {
            Some(sandbox.command_of(argv).stdin(Stdio::piped()).detached(true).spawn().await?)
        }
        None => None,
    };
    let Some(ready) = &service.ready else { return Ok(()) };
    let limit = service.ready_timeout.unwrap_or(READY_TIMEOUT);
    let (began, mut last) = (Instant::now(), None);
    loop {
        let check = sandbox
            .command_of(ready)
            .timeout(limit.saturating_sub(began.elapsed()))
            .output()
            .await?;
        if check.status.success() {
            return Ok(());
        }
        // One that succeeds may have left a daemon behind.
        let status = child.as_mut().map_or(Ok(None), |child| child.try_wait())?;
        if let Some(failed) = child.take_if(|_| status.is_some_and(|status| !status.success())) {
            let output = failed.wait_with_output().await?;
            return Err(failure(
                "the start command",
                output.status,
                &[output.stdout, output.stderr].concat(),
            ));
        }
        // A check that the deadline cut short says less than the one before it.
        let check = last.take().filter(|_| check.status.timed_out()).unwrap_or(check);
        if began.elapsed() >= limit {
            let cause = failure(
                "the readiness check",
                check.status,
                &[check.stdout, check.stderr].concat(),
            );
            return Err(Error::new(ErrorKind::TimedOut, format!("it was not ready in {limit:?}"))
                .caused_by(cause));
        }
        last = Some(check);
        sleep(READY_INTERVAL).await;
    }
}
