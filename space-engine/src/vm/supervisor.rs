//! Keeps the channel to one VM up for as long as that VM lives, and ends its calls when it does not.

use std::{convert::Infallible, sync::Arc, time::Duration};

use space_core::{Error, ErrorKind, Machine, Result, Transport};
use space_protocol::channel::{Channel, Link, LinkError, Reason};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

/// A guest that breaks every link at once must not make the host spin.
const RETRY: Duration = Duration::from_millis(10);
/// The timeout of one handshake, which can be lost if the guest silently resets the connection.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) type Connection = Link<Box<dyn Transport>>;

/// Starts a session with a VM that has just been started.
pub(super) async fn greet(machine: &dyn Machine, limit: Duration) -> Result<Connection> {
    let greeted = tokio::select! {
        greeted = timeout(limit, link(machine, None)) => greeted,
        exit = machine.exited() => return Err(exit),
    };
    greeted.unwrap_or_else(|_| Err(no_answer(machine, limit)))
}

/// Runs until the VM is gone, then closes the channel with the reason and cancels `ended`. If that
/// is cancelled first, the VM is left alone.
pub(super) async fn supervise(
    machine: Arc<dyn Machine>,
    first: Connection,
    is_paused: impl Fn() -> bool,
    ended: CancellationToken,
    limit: Duration,
) {
    let channel = first.channel().clone();
    let error = tokio::select! {
        biased;
        () = ended.cancelled() => return,
        exit = machine.exited() => exit,
        Err(error) = carry(&*machine, first) => error,
        never = watch(&*machine, &channel, is_paused, limit) => match never {},
    };
    // Another thread may have cancelled `ended` and closed the channel since that was looked at.
    if !ended.is_cancelled() {
        channel.close(Arc::new(error));
        ended.cancel();
        machine.kill().await;
    }
}

async fn carry(machine: &dyn Machine, mut connection: Connection) -> Result<Infallible> {
    let channel = connection.channel().clone();
    loop {
        let rest = sleep(RETRY);
        check(connection.run().await)?;
        rest.await;
        connection = link(machine, Some(&channel)).await?;
    }
}

async fn link(machine: &dyn Machine, session: Option<&Channel>) -> Result<Connection> {
    loop {
        let transport = machine.connect().await?;
        let greet = async {
            match session {
                Some(channel) => Link::resume(transport, channel.clone()).await,
                None => Link::start(transport).await,
            }
        };
        match timeout(HANDSHAKE_TIMEOUT, greet).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => check(error)?,
            Err(_) => {}
        }
        sleep(RETRY).await;
    }
}

/// Returns `Ok` if the session can be resumed on a new connection after this error.
fn check(error: LinkError) -> Result<()> {
    let kind = match error {
        _ if error.is_resumable() => return Ok(()),
        LinkError::Version(_) => ErrorKind::Incompatible,
        _ => ErrorKind::VmFailed,
    };
    Err(Error::new(kind, format!("the channel to the guest failed: {error}")))
}

/// Fails the calls on a guest that hangs. The VM is left alone, as it may recover.
async fn watch(
    machine: &dyn Machine,
    channel: &Channel,
    is_paused: impl Fn() -> bool,
    limit: Duration,
) -> Infallible {
    const PROBES: u32 = 4;
    let mut silent = 0;
    loop {
        sleep(limit / PROBES).await;
        silent = if !is_paused() && channel.probe_silence() { silent + 1 } else { 0 };
        if silent >= PROBES {
            channel.abort_streams(&(Arc::new(no_answer(machine, limit)) as Reason));
        }
    }
}

/// The error for a guest that does not answer.
pub(crate) fn no_answer(machine: &dyn Machine, limit: Duration) -> Error {
    Error::new(ErrorKind::TimedOut, format!("the guest has not answered for {limit:?}"))
        .with_console(machine.console())
}
