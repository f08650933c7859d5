//! Broadcasts what happens to sandboxes.

use futures::stream;
use space_api::{
    Caller,
    types::{Event, EventFields, EventKind, Events, event_stream},
};
use space_core::{Error, ErrorKind, Name, SandboxId, now};
use tokio::sync::broadcast::{self, error::RecvError};
use tokio_util::sync::CancellationToken;

/// How many events a listener may be behind.
const BACKLOG: usize = 4096;

#[derive(Debug)]
pub(crate) struct EventBus(broadcast::Sender<Event>);

impl Default for EventBus {
    fn default() -> Self {
        Self(broadcast::Sender::new(BACKLOG))
    }
}

impl EventBus {
    /// `agent` is the one that holds the sandbox.
    pub(crate) fn send(
        &self,
        namespace: &str,
        sandbox: SandboxId,
        agent: Option<String>,
        kind: EventKind,
    ) {
        let event = EventFields { time: now(), namespace: namespace.into(), sandbox, agent, kind };
        let _ = self.0.send(event.build());
    }

    /// The events that a caller may see, until the runtime has `closed`.
    pub(crate) fn subscribe(&self, caller: &Caller, closed: CancellationToken) -> Events {
        let listener = Listener {
            events: self.0.subscribe(),
            closed,
            namespace: caller.namespace.to_string(),
            agent: caller.agent.as_ref().map(Name::to_string),
        };
        event_stream(stream::unfold(listener, async |mut listener| {
            Some((listener.next().await?, listener))
        }))
    }
}

struct Listener {
    events: broadcast::Receiver<Event>,
    closed: CancellationToken,
    namespace: String,
    agent: Option<String>,
}

impl Listener {
    async fn next(&mut self) -> Option<Result<Event, Error>> {
        loop {
            let event = tokio::select! {
                biased;
                event = self.events.recv() => event,
                () = self.closed.cancelled() => return None,
            };
            match event {
                Ok(event) if event.namespace != self.namespace => {}
                Ok(event) if self.agent.is_some() && event.agent != self.agent => {}
                Ok(event) => return Some(Ok(event)),
                Err(RecvError::Lagged(count)) => {
                    let message = format!("up to {count} events were missed");
                    return Some(Err(Error::new(ErrorKind::Lagged, message)));
                }
                Err(RecvError::Closed) => return None,
            }
        }
    }
}
