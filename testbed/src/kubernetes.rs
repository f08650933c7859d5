use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use serde_json::json;
use tempfile::TempDir;

use crate::service::{Service, ports, program, run};

const ADMIN: &str = "the-token-of-the-admin";

/// An API server with RBAC, and its etcd. There is no kubelet, scheduler or controller manager.
#[derive(Debug)]
pub struct Kubernetes {
    _services: [Service; 2],
    port: u16,
    directory: TempDir,
}

fn tool(name: &str) -> Result<Command> {
    Ok(Command::new(program("SPACE_TEST_KUBERNETES", name)?))
}

impl Kubernetes {
    /// Starts both, and waits until the API server is ready.
    pub fn start() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let [port, clients, peers] = ports();
        let path = directory.path();
        let [clients, peers] = [clients, peers].map(|port| format!("http://127.0.0.1:{port}"));
        let mut etcd = tool("etcd")?;
        etcd.current_dir(path).args([
            "--listen-client-urls",
            &clients,
            "--advertise-client-urls",
            &clients,
        ]);
        etcd.args(["--listen-peer-urls", &peers]);
        let etcd = Service::start(etcd, path.join("etcd.log"))?;

        run(Command::new("openssl").args(["genrsa", "-out", "accounts.key"]).current_dir(path))?;
        fs::write(path.join("tokens.csv"), format!("{ADMIN},admin,admin,system:masters\n"))?;
        let options = "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
            --cert-dir=. --token-auth-file=tokens.csv --authorization-mode=RBAC --allow-privileged \
            --service-account-issuer=https://space.test --service-account-key-file=accounts.key \
            --service-account-signing-key-file=accounts.key --service-cluster-ip-range=192.0.2.0/24";
        let mut server = tool("kube-apiserver")?;
        server.current_dir(path).args(options.split(' '));
        server.args([format!("--secure-port={port}"), format!("--etcd-servers={clients}")]);
        let mut server = Service::start(server, path.join("apiserver.log"))?;
        let admin = configure(path, port, "admin", ADMIN)?;
        server.until(|| {
            run(tool("kubectl")?.env("KUBECONFIG", &admin).args(["get", "--raw=/readyz"]))
        })?;
        Ok(Self { _services: [server, etcd], port, directory })
    }

    /// What `kubectl` or `helm` prints, as the admin.
    pub fn run(&self, name: &str, arguments: &[&str]) -> Result<String> {
        let path = self.directory.path();
        run(tool(name)?
            .env("KUBECONFIG", path.join("admin.json"))
            .env("HOME", path)
            .args(arguments))
    }

    /// Applies resources, as the admin.
    pub fn apply(&self, yaml: &str) -> Result<String> {
        let path = self.directory.path().join("applied.yaml");
        fs::write(&path, yaml)?;
        self.run("kubectl", &["apply", "--filename", &path.to_string_lossy()])
    }

    /// A kubeconfig with the token of a service account.
    pub fn account(&self, namespace: &str, name: &str) -> Result<PathBuf> {
        let token = self.run("kubectl", &["create", "token", name, "--namespace", namespace])?;
        configure(self.directory.path(), self.port, name, &token)
    }
}

fn configure(directory: &Path, port: u16, user: &str, token: &str) -> Result<PathBuf> {
    let server = format!("https://127.0.0.1:{port}");
    let authority = directory.join("apiserver.crt");
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "it", "cluster": { "server": server, "certificate-authority": authority } }],
        "users": [{ "name": "it", "user": { "token": token } }],
        "contexts": [{ "name": "it", "context": { "cluster": "it", "user": "it" } }],
        "current-context": "it",
    });
    let path = directory.join(format!("{user}.json"));
    Ok(fs::write(&path, config.to_string()).map(|()| path)?)
}
