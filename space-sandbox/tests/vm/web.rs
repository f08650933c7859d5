//! A server on loopback for one test, which the shared runtime's `config.toml` routes a name to.

use std::{
    collections::BTreeMap, fs, net::SocketAddr, ops::Deref, path::Path, process::Command,
    sync::Mutex,
};

use space_origin::Origin;
use space_sandbox::{Network, Result, Rule};

use crate::Fixture;

pub(crate) const TOKEN: &str = "sk-live-0123456789abcdef";

/// The routes and the authorities of all tests so far. A later one may get the port of an earlier.
pub(crate) type Routes = Mutex<(BTreeMap<String, SocketAddr>, String)>;

pub(crate) struct Web {
    origin: Origin,
    pub(crate) host: String,
}

impl Deref for Web {
    type Target = Origin;

    fn deref(&self) -> &Origin {
        &self.origin
    }
}

fn replace(path: &Path, text: &str) -> Result<()> {
    fs::write(path.with_extension("new"), text)?;
    Ok(fs::rename(path.with_extension("new"), path)?)
}

impl Web {
    pub(crate) async fn start(fixture: &Fixture) -> Result<Self> {
        let origin = Origin::start(TOKEN).await.unwrap();
        let host = format!("h{}.example.test", u32::from_ne_bytes(space_core::random()));
        let (routes, authorities) = &mut *fixture.routes.lock().unwrap();
        routes.insert(format!("{host}:443"), origin.https);
        routes.insert(format!("{host}:80"), origin.http);
        routes.insert(format!("192.0.2.1:{}", origin.http.port()), origin.http);
        let routes: String =
            routes.iter().map(|(from, to)| format!("{from:?} = \"{to}\"\n")).collect();
        *authorities += &fs::read_to_string(origin.authority())?;
        replace(&fixture.home.join("ca.pem"), authorities)?;
        replace(
            &fixture.home.join("config.toml"),
            &format!("[upstream]\nextra_ca = \"ca.pem\"\n[upstream.hosts]\n{routes}"),
        )?;
        Ok(Self { origin, host })
    }

    /// The same way to it, for another runtime.
    pub(crate) fn network(&self) -> Network {
        Network::new().route(format!("{}:443", self.host), self.https).extra_ca(self.authority())
    }

    pub(crate) fn rule(&self) -> Rule {
        Rule::host(&self.host)
    }

    /// Runs a shell line in its directory.
    pub(crate) fn prepare(&self, line: &str) {
        let output =
            Command::new("sh").args(["-ec", line]).current_dir(self.directory()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}
