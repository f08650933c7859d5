//! Serves a [`Runtime`] over HTTP, so that other processes can `Runtime::connect` to it.
//!
//! ```no_run
//! # async fn demo() -> space_sandbox::Result<()> {
//! let runtime = space_sandbox::Runtime::builder().open().await?;
//! space_server::Server::bind(&runtime)?.run().await
//! # }
//! ```

mod routes;
mod sessions;

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use space_sandbox::{
    Error, Result, Runtime,
    api::{Served, socket_address},
};
use tokio::net::UnixListener;

use crate::sessions::Sessions;

/// How long a client that does not read its last reply can keep the server from ending.
const GRACE: Duration = Duration::from_secs(2);

/// The native API on the Unix socket `socket` in a runtime's home, which only the owner can use.
#[derive(Debug)]
pub struct Server {
    runtime: Runtime,
    served: Served,
    listener: UnixListener,
    until_idle: bool,
}

impl Server {
    /// Listens, in place of any server that the home had before.
    pub fn bind(runtime: &Runtime) -> Result<Self> {
        let served = Served::new(runtime)?;
        let socket = served.socket();
        let listener = listen(&socket).map_err(|error| {
            Error::from(error).during(format!("cannot listen at {}", socket.display()))
        })?;
        Ok(Self { runtime: runtime.clone(), served, listener, until_idle: false })
    }

    /// What to give to `Runtime::connect`.
    pub fn url(&self) -> String {
        format!("unix:{}", self.served.socket().display())
    }

    /// Closes the runtime once no `Runtime` is connected and no sandbox is running or paused.
    #[must_use]
    pub fn until_idle(self) -> Self {
        Self { until_idle: true, ..self }
    }

    /// Serves until the runtime is closed or detached, from here or by a client.
    pub async fn run(self) -> Result<()> {
        let Self { runtime, served, listener, until_idle } = self;
        let (sessions, watched) = (Arc::<Sessions>::default(), served.clone());
        let router = routes::router(served.clone(), sessions.clone());
        let serve = axum::serve(listener, router)
            .with_graceful_shutdown(async move { watched.left().await });
        let end = async {
            tokio::select! {
                () = served.left() => {}
                () = sessions.idle(|| served.has_work()), if until_idle => runtime.close().await?,
            }
            tokio::time::sleep(GRACE).await;
            Ok(())
        };
        tokio::select! {
            served = serve.into_future() => Ok(served?),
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
