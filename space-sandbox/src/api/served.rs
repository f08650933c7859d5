//! An embedded runtime, as a server needs it.

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::prelude::*;
use serde_json::Value;
use space_core::{Error, ErrorKind, Progress, Result, Transport};

use super::{Notice, Route, relay, requests::OnSandbox};
use crate::{
    Events, Pending, Runtime,
    engine::{Caller, SOCKET},
};

/// An embedded runtime, for one client.
#[derive(Clone, Debug)]
pub struct Served(Caller);

impl Served {
    /// For a client of the default namespace that has no session.
    pub fn new(runtime: &Runtime) -> Result<Self> {
        let remote =
            || Error::new(ErrorKind::Unsupported, "only an embedded runtime can be served");
        let caller = runtime.caller().ok_or_else(remote)?;
        let engine = caller.operator().map(|()| caller.engine)?;
        Ok(Self(Caller {
            engine,
            namespace: Default::default(),
            agent: None,
            session: None,
            progress: Progress::default(),
            output: None,
        }))
    }

    /// For the client that sent these headers.
    pub fn on_behalf(
        &self,
        namespace: Option<&str>,
        agent: Option<&str>,
        session: Option<&str>,
    ) -> Result<Self> {
        let invalid = |_| Error::new(ErrorKind::InvalidInput, "that is not the id of a session");
        let namespace = namespace.map(str::parse).transpose()?.unwrap_or_default();
        let session = session.map(str::parse).transpose().map_err(invalid)?;
        let agent = agent.map(str::parse).transpose()?;
        Ok(Self(Caller { namespace, agent, session, ..self.0.clone() }))
    }

    /// Tells `listener` of progress and output.
    #[must_use]
    pub fn reporting_to(self, listener: impl Fn(Notice) + Send + Sync + 'static) -> Self {
        let listener = Arc::new(listener);
        let other = listener.clone();
        let progress = Progress::new(move |step| {
            other(Notice::Progress { task: step.task.into(), done: step.done, total: step.total })
        });
        let output =
            Arc::new(move |data: &[u8]| listener(Notice::Output(BASE64_STANDARD.encode(data))));
        Self(Caller { progress, output: Some(output), ..self.0 })
    }

    /// Where clients look for the server of this home.
    pub fn socket(&self) -> PathBuf {
        self.0.home.join(SOCKET)
    }

    /// Performs an operation.
    pub fn perform(self, route: &Route, request: Value) -> Pending<Value> {
        (route.perform)(self.0, request)
    }

    /// The id of a new session, and what ends it. Until that is polled, it lasts.
    pub fn open_session(&self) -> Result<(String, Pending<()>)> {
        self.0.check_open()?;
        let session = self.0.open_session();
        Ok((session.to_string(), Box::pin(self.0.engine.clone().end_session(session))))
    }

    /// What happens in the namespace from now on.
    pub fn events(&self) -> Events {
        Events::of(&self.0)
    }

    /// Wakes a sandbox. Gives the id of its VM, and what relays a client's calls to that.
    pub async fn channel<T: Transport + 'static>(
        &self,
        sandbox: &str,
    ) -> Result<(String, impl FnOnce(T) -> Pending<()> + use<T>)> {
        let (instance, guest, awake) =
            self.0.running(OnSandbox { sandbox: sandbox.parse()? }).await?;
        let ended = instance.ended.clone();
        Ok((awake.vm, |client| Box::pin(relay::serve(client, guest, ended)) as _))
    }

    /// Whether a VM needs the runtime.
    pub fn has_work(&self) -> bool {
        self.0.has_work()
    }

    /// Waits until the runtime has let go of its home.
    pub async fn left(&self) {
        self.0.left.cancelled().await;
    }
}

/// A name for the socket at `path` that fits in an address, however deep that lies. It holds while
/// the file is open.
pub fn socket_address(path: &Path) -> io::Result<(File, PathBuf)> {
    let directory = File::open(path.with_file_name("."))?;
    let address = Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd()))
        .join(path.file_name().unwrap_or_default());
    Ok((directory, address))
}
