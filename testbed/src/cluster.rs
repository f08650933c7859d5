use std::{
    fs,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    Postgres, S3,
    service::{Service, ports, run},
};

/// One `space serve` of a cluster.
#[derive(Debug)]
pub struct Member {
    /// Its name, which is also that of its home.
    pub name: String,
    /// Where a control plane listens, in plain HTTP. A node's has TLS.
    pub url: String,
    /// Its process. Its VMs outlive that.
    pub service: Service,
    /// The VMMs that it had when it was last asked.
    vmms: Vec<OwnedFd>,
}

fn probe(url: &str) -> Result<()> {
    let options = ["--fail", "--silent", "--insecure", "--noproxy", "*"];
    run(Command::new("curl").args(options).arg(format!("{url}/readyz"))).map(drop)
}

impl Member {
    /// Whether it says that it is ready.
    pub fn is_ready(&self) -> bool {
        probe(&self.url).is_ok()
    }

    /// Waits until it is.
    pub fn wait(&mut self) -> Result<()> {
        self.service
            .until(|| probe(&self.url))
            .with_context(|| format!("{} is not ready", self.name))
    }

    /// The processes that it has started.
    pub fn children(&self) -> Vec<i32> {
        let tasks =
            self.service.pid().and_then(|pid| fs::read_dir(format!("/proc/{pid}/task")).ok());
        let lists = tasks
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|it| fs::read_to_string(it.path().join("children")));
        lists.collect::<String>().split_whitespace().flat_map(str::parse).collect()
    }

    /// Ends its process with no warning, and leaves its VMs.
    pub fn crash(&mut self) {
        self.service.signal(Signal::STOP);
        let children = self.children().into_iter().filter_map(Pid::from_raw);
        self.vmms.extend(children.flat_map(|pid| pidfd_open(pid, PidfdFlags::empty())));
        self.service.kill();
    }

    /// Ends it and its VMs, as a power cut would.
    pub fn kill(&mut self) {
        self.crash();
        self.vmms.drain(..).for_each(|vmm| _ = pidfd_send_signal(vmm, Signal::KILL));
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Control planes and nodes, with their database and their bucket.
#[derive(Debug)]
pub struct Cluster {
    /// The control planes.
    pub controls: Vec<Member>,
    /// The nodes.
    pub nodes: Vec<Member>,
    /// Its database.
    pub postgres: Postgres,
    /// Its bucket.
    pub s3: S3,
    space: PathBuf,
    lease: String,
    directory: TempDir,
}

impl Cluster {
    /// Starts the database and the bucket of a cluster of the program `space`.
    pub fn start(space: &Path, lease: &str) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        fs::write(
            directory.path().join("key"),
            run(Command::new("openssl").args(["rand", "-hex", "32"]))?,
        )?;
        let postgres = Postgres::start()?;
        let s3 = S3::start()?;
        let space = space.into();
        let lease = lease.into();
        Ok(Self { controls: Vec::new(), nodes: Vec::new(), postgres, s3, space, lease, directory })
    }

    /// The home of a member.
    pub fn home(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// `space serve` in a role, on a database.
    pub fn serve(&self, role: &str, name: &str, database: &str) -> Command {
        let mut command = Command::new(&self.space);
        command
            .args(["serve", "--role", role, "--lease", &self.lease, "--home"])
            .arg(self.home(name));
        command.args(["--bucket=s3://space/cluster", "--cluster-key"]).arg(self.home("key"));
        // Its temporary files have a path that leads elsewhere for any other member, as on another host.
        if role == "control" && fs::create_dir_all(self.home(name)).is_ok() {
            command.current_dir(self.home(name)).env("TMPDIR", "/proc/self/cwd");
        }
        command
            .env("SPACE_DATABASE", database)
            .env("SPACE_NODE_NAME", name)
            .envs(self.s3.options());
        command
    }

    /// Starts a member of the cluster that has `database`, and waits until it is ready.
    pub fn member(
        &self,
        role: &str,
        name: &str,
        database: &str,
        options: &[&str],
    ) -> Result<Member> {
        let [port] = ports();
        let mut command = self.serve(role, name, database);
        command.arg(format!("--listen=127.0.0.1:{port}")).args(options);
        let url = format!("{}://127.0.0.1:{port}", if role == "node" { "https" } else { "http" });
        let service = Service::start(command, self.home(&format!("{name}.log")))?;
        let mut member = Member { name: name.into(), url, service, vmms: Vec::new() };
        member.wait().map(|()| member)
    }

    /// Adds control planes and nodes, each node with these `options` of `space serve`.
    pub fn grow(&mut self, controls: usize, nodes: usize, options: &[&str]) -> Result<()> {
        let database = self.postgres.url();
        for _ in 0..controls {
            let name = format!("control-{}", self.controls.len() + 1);
            self.controls.push(self.member("control", &name, &database, &[])?);
        }
        for _ in 0..nodes {
            let name = format!("node-{}", self.nodes.len() + 1);
            self.nodes.push(self.member("node", &name, &database, options)?);
        }
        Ok(())
    }

    /// A new admin's key, from the socket of a control plane.
    pub fn admin_key(&self, control: &Member) -> Result<String> {
        let mut create = Command::new(&self.space);
        create
            .args(["key", "create", "--role=admin", "--json", "--home"])
            .arg(self.home(&control.name));
        let made: Value = serde_json::from_str(&run(create.env_remove("SPACE_URL"))?)?;
        let key = made["secret"].as_str().unwrap_or_default();
        ensure!(!key.is_empty(), "that is no key: {made}");
        Ok(key.into())
    }
}
