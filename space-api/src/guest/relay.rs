//! Carries a remote handle's calls to a guest.
//!
//! The client uses the guest protocol with the server, which forwards each stream to the guest's
//! channel. A stream cannot say why it ended, so the client also opens an error stream (one that is
//! shut down before its first byte), on which the server reports why calls have failed.

use std::{io, sync::Arc};

use serde::{Deserialize, Serialize};
use space_core::{Error, Result, Transport, lock};
use space_protocol::{
    channel::{Channel, Link, LinkError, Listener, Reason, Stream},
    packet::{self, CHUNK, Packet},
};
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    sync::{Mutex, mpsc},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

use super::call::{self, Guest};
use crate::errors::{closed, lost, unexpected_reply};

/// Sent on the error stream when all open calls have failed.
#[derive(Serialize, Deserialize)]
struct Failure {
    error: Error,
    /// Whether every later call will, too.
    is_final: bool,
}

struct Relay {
    guest: Guest,
    ask: mpsc::Sender<Stream>,
    asking: Mutex<mpsc::Receiver<Stream>>,
    /// Streams that fail together have one reason, and that is told once.
    reported: std::sync::Mutex<Option<Reason>>,
}

/// Runs until the client hangs up. `ended` says that the VM is gone.
pub async fn serve(client: impl Transport, guest: Guest, ended: CancellationToken) -> Result<()> {
    let (ask, asking) = mpsc::channel(1);
    let (started, mut sessions) = mpsc::channel::<Channel>(1);
    let relay = Arc::new(Relay { guest, ask, asking: asking.into(), reported: Default::default() });
    let mut listener = Listener::default();
    let mut calls = JoinSet::new();
    let mut session = None;
    let accept = async {
        session = sessions.recv().await;
        let Some(session) = &session else { return };
        while let Some(stream) = session.accept().await {
            calls.spawn(relay.clone().carry(stream));
            while calls.try_join_next().is_some() {}
        }
    };
    let report_end = async {
        ended.cancelled().await;
        // The channel is closed an instant later.
        while relay.guest.end_reason().is_none() {
            tokio::task::yield_now().await;
        }
        while let Some(error) = relay.guest.end_reason() {
            relay.report(error).await;
        }
    };
    tokio::select! {
        _ = listener.serve(client, |session| _ = started.try_send(session)) => {}
        () = accept => {}
        () = report_end => {}
    }
    // What the client wrote before it hung up is still delivered.
    session.inspect(|session| session.close(Arc::new(LinkError::SessionEnded)));
    calls.detach_all();
    Ok(())
}

impl Relay {
    async fn carry(self: Arc<Self>, client: Stream) {
        let dropped = client.abandoned();
        let mut client = BufReader::with_capacity(CHUNK, client);
        match client.fill_buf().await {
            Ok([]) => return drop(self.ask.try_send(client.into_inner())),
            Ok(_) => {}
            Err(_) => return,
        }
        let joined = async {
            let guest = self.guest.channel.open()?;
            let client_gone = client.get_ref().abandoned();
            let guest_gone = guest.abandoned();
            let (from_client, to_client) = tokio::io::split(&mut client);
            let (from_guest, to_guest) = tokio::io::split(guest);
            tokio::select! {
                ended = pump(BufReader::with_capacity(CHUNK, from_client), to_guest, client_gone, |_| false) => ended,
                ended = pump(BufReader::with_capacity(CHUNK, from_guest), to_client, guest_gone, has_hung_up) => ended,
            }
        };
        let failure = joined.await.err();
        let Some(error) =
            failure.as_ref().and_then(call::reason).or_else(|| self.guest.end_reason())
        else {
            return;
        };
        let reason =
            failure.as_ref().and_then(|failure| failure.get_ref()?.downcast_ref::<Reason>());
        if reason.is_some_and(|reason| {
            lock(&self.reported)
                .replace(reason.clone())
                .is_some_and(|last| Arc::ptr_eq(&last, reason))
        }) {
            return dropped.await;
        }
        // The stream stays open until the client knows why it fails.
        tokio::select! {
            biased;
            () = dropped => {}
            _ = async { (self.report(error).await, std::future::pending::<()>().await) } => {}
        }
    }

    async fn report(&self, error: Error) {
        if let Some(mut asking) = self.asking.lock().await.recv().await {
            let _ = packet::send(
                &mut asking,
                &Failure { error, is_final: self.guest.channel.is_closed() },
            )
            .await;
        }
    }
}

fn has_hung_up(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ConnectionAborted && call::reason(error).is_none()
}

/// Passes on all that one side sends, and ends once that side is `gone`.
async fn pump(
    mut from: impl AsyncBufRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    gone: impl Future<Output = ()>,
    is_unread: fn(&io::Error) -> bool,
) -> io::Result<()> {
    match tokio::io::copy_buf(&mut from, &mut to).await {
        Ok(_) => to.shutdown().await?,
        // What the other side said before it hung up is still on its way.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe || is_unread(&error) => {}
        Err(error) => return Err(error),
    }
    gone.await;
    Ok(())
}

/// Joins a client to the node that does the relaying, until either hangs up or the node is lost.
pub async fn splice(
    mut client: impl Transport,
    mut node: impl Transport,
    node_lost: CancellationToken,
) {
    let copy = tokio::io::copy_bidirectional_with_sizes(&mut client, &mut node, CHUNK, CHUNK);
    node_lost.run_until_cancelled(copy).await;
}

/// The client's end. It lasts while the guard does.
pub(super) async fn dial(
    server: impl Transport + 'static,
) -> Result<(Channel, tokio_util::sync::DropGuard)> {
    let link = Link::start(server).await.map_err(lost)?;
    let channel = link.channel().clone();
    let session = channel.clone();
    let calls = channel.clone();
    let listen = async move {
        loop {
            let mut asking = calls.open()?;
            asking.shutdown().await?;
            match packet::receive(&mut asking).await? {
                Packet::Message(Failure { error, is_final: true }) => return io::Result::Ok(error),
                Packet::Message(Failure { error, .. }) => {
                    calls.abort_streams(&(Arc::new(error) as _))
                }
                Packet::Data(..) => return Ok(unexpected_reply()),
            }
        }
    };
    let unused = CancellationToken::new();
    let last = channel.clone();
    let guard = unused.clone().drop_guard();
    let flush = async move {
        unused.cancelled().await;
        // A flush barrier: the server drops a second error stream, and by then has all earlier data.
        let mut probe = last.open()?;
        probe.shutdown().await?;
        probe.abandoned().await;
        io::Result::Ok(())
    };
    let run = async move {
        let error = tokio::select! {
            biased;
            told = listen => told.unwrap_or_else(lost),
            _ = flush => closed(),
            error = link.run() => lost(error),
        };
        session.close(Arc::new(error));
    };
    tokio::spawn(run);
    Ok((channel, guard))
}
