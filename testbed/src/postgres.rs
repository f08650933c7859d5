use std::{
    os::unix::{fs::chown, process::CommandExt},
    process::Command,
};

use anyhow::Result;
use rustix::process::{Signal, geteuid};
use tempfile::TempDir;

use crate::service::{Service, ports, program, run};

const NOBODY: u32 = 65534;

/// PostgreSQL with its default settings, which lets anyone on loopback in.
#[derive(Debug)]
pub struct Postgres {
    /// To kill it is to crash it, with its children.
    pub service: Service,
    port: u16,
    _directory: TempDir,
}

impl Postgres {
    /// Starts it with a new database. For root it runs as `nobody`.
    pub fn start() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let [port] = ports();
        let command = |name| {
            let mut command = Command::new(program("SPACE_TEST_POSTGRES", name)?);
            if geteuid().is_root() {
                chown(&directory, Some(NOBODY), Some(NOBODY))?;
                command.uid(NOBODY).gid(NOBODY);
            }
            command.current_dir(&directory).args(["-D", "data"]);
            anyhow::Ok(command)
        };
        run(command("initdb")?.args([
            "--no-sync",
            "--auth=trust",
            "--username=space",
            "--locale=C.UTF-8",
        ]))?;
        let mut server = command("postgres")?;
        server.args(["-h", "127.0.0.1", "-k", "", "-p", &port.to_string()]);
        let mut service = Service::start(server, directory.path().join("log"))?;
        service.end = Signal::QUIT;
        let mut postgres = Self { service, port, _directory: directory };
        postgres.wait().map(|()| postgres)
    }

    fn wait(&mut self) -> Result<()> {
        let url = self.url();
        self.service.until(|| query(&url, "SELECT")).map(drop)
    }

    /// Crashes it if it runs, and waits until it has recovered.
    pub fn restart(&mut self) -> Result<()> {
        self.service.restart().and_then(|()| self.wait())
    }

    /// The URL of its first database.
    pub fn url(&self) -> String {
        self.url_of("postgres")
    }

    fn url_of(&self, database: &str) -> String {
        format!("postgres://space@127.0.0.1:{}/{database}", self.port)
    }

    /// Makes another database, and gives its URL.
    pub fn database(&self, name: &str) -> Result<String> {
        self.query(&format!("CREATE DATABASE {name}")).map(|_| self.url_of(name))
    }

    /// The rows of a statement on its first database, as `psql` prints them.
    pub fn query(&self, statement: &str) -> Result<String> {
        query(&self.url(), statement)
    }
}

fn query(url: &str, statement: &str) -> Result<String> {
    run(Command::new(program("SPACE_TEST_POSTGRES", "psql")?).args(["-XAtq", url, "-c", statement]))
}
