use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use axum_server::Handle;
use space_api::http::socket_address;
use space_sandbox::{Error, Result, Runtime};
use tokio::net::UnixListener;

use crate::{Api, Listen, guard::Keyless, listen::Listener};

/// How long a client that does not read its last reply can keep the server from ending.
const GRACE: Duration = Duration::from_secs(2);

/// An [`Api`] on the Unix socket `socket` in its runtime's home, and on TCP if it is told to listen.
///
/// Only the runtime's user can open the socket, and needs no key there.
#[derive(Debug)]
pub struct Server {
    api: Api,
    socket: UnixListener,
    listeners: Vec<Listener>,
    until_idle: bool,
}

impl Server {
    /// [`of`](Self::of) an [`Api`] with the default limits.
    pub fn bind(runtime: &Runtime) -> Result<Self> {
        Self::of(Api::new(runtime)?)
    }

    /// Listens on the home's socket, in place of any server that the home had before.
    pub fn of(api: Api) -> Result<Self> {
        let path = api.shared.served.socket();
        let socket = listen(&path).map_err(|error| {
            Error::from(error).during(format!("cannot listen at {}", path.display()))
        })?;
        Ok(Self { api, socket, listeners: Vec::new(), until_idle: false })
    }

    /// Listens on a TCP address too, where every request needs a key or a token.
    ///
    /// A node serves HTTPS there with a certificate of its cluster, to control planes alone.
    pub fn listen(mut self, listen: Listen) -> Result<Self> {
        let listener = listen.open(&self.api.shared.served)?;
        self.api.shared.served.advertise(&listener.url);
        self.listeners.push(listener);
        Ok(self)
    }

    /// What to give to `Runtime::connect`: the address that it was last told to listen on, or else
    /// the socket.
    pub fn url(&self) -> String {
        let socket = || format!("unix:{}", self.api.shared.served.socket().display());
        self.listeners.last().map_or_else(socket, |listener| listener.url.clone())
    }

    /// Closes the runtime once no `Runtime` is connected and no sandbox is running or paused.
    #[must_use]
    pub fn until_idle(self) -> Self {
        Self { until_idle: true, ..self }
    }

    /// Serves until the runtime is closed or detached, from here or by a client.
    pub async fn run(self) -> Result<()> {
        let Self { api, socket, listeners, until_idle } = self;
        let handle = Handle::new();
        let served = &api.shared.served;
        let watched = api.shared.served.clone();
        let local = axum::serve(socket, api.router_for(Keyless::Owner))
            .with_graceful_shutdown(async move { watched.closed().await });
        let local = async { Ok(local.await?) };
        let remote = listeners.into_iter().map(|it| it.serve(api.router(), handle.clone()));
        let end = async {
            tokio::select! {
                () = served.closed() => {}
                () = api.shared.state.sessions.idle(|| served.has_work()), if until_idle => {
                    served.runtime().close().await?
                }
            }
            handle.graceful_shutdown(Some(GRACE));
            tokio::time::sleep(GRACE).await;
            Ok(())
        };
        tokio::select! {
            served = futures::future::try_join(local, futures::future::try_join_all(remote)) => served.map(drop),
            ended = end => ended,
        }
    }
}

/// The socket is made where nobody else can reach it, and has its mode before it is moved.
fn listen(socket: &Path) -> io::Result<UnixListener> {
    let hidden = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(socket.with_file_name(""))?;
    let (_directory, address) = socket_address(&hidden.path().join("socket"))?;
    let listener = UnixListener::bind(&address)?;
    fs::set_permissions(&address, Permissions::from_mode(0o600))?;
    fs::rename(address, socket).map(|()| listener)
}
