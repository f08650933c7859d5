use std::{fs, net::TcpStream, os::unix::fs::PermissionsExt, path::PathBuf, process::Command};

use anyhow::Result;
use rustix::process::geteuid;
use tempfile::TempDir;

use crate::service::{Service, ports, run};

/// Makes a private authority, and its certificate for `localhost`.
const CERTIFY: &str = "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
    $new -subj /CN=authority -keyout ca.key -out ca.pem
    $new -subj /CN=localhost -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
        -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE
    chmod 644 key.pem";

/// PgBouncer in front of one role of one database. Its clients must use TLS.
#[derive(Debug)]
pub struct PgBouncer {
    _service: Service,
    /// With `sslmode=verify-full`, and no authority.
    pub url: String,
    /// The file of the authority that has signed its certificate.
    pub authority: PathBuf,
    _directory: TempDir,
}

impl PgBouncer {
    /// Pools the connections to `postgres://USER@HOST:PORT/DATABASE`, by `session` or by `transaction`.
    pub fn start(upstream: &str, mode: &str) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let [port] = ports();
        let parts: Vec<_> = upstream.split(['/', ':', '@']).collect();
        let [_, _, _, user, host, server_port, database] = parts[..] else {
            anyhow::bail!("{upstream} is not the URL of a test's database");
        };
        fs::set_permissions(&directory, PermissionsExt::from_mode(0o755))?;
        run(Command::new("sh").current_dir(&directory).args(["-ec", CERTIFY]))?;
        let settings = format!(
            "[databases]
            {database} = host={host} port={server_port} user={user}
            [pgbouncer]
            listen_addr = 127.0.0.1
            listen_port = {port}
            unix_socket_dir =
            auth_type = any
            pool_mode = {mode}
            client_tls_sslmode = require
            client_tls_key_file = key.pem
            client_tls_cert_file = cert.pem
            "
        );
        fs::write(directory.path().join("settings"), settings.replace("    ", ""))?;
        let mut command = Command::new("/usr/sbin/pgbouncer");
        command.args(geteuid().is_root().then_some("--user=nobody"));
        command.current_dir(&directory).arg("settings");
        let mut service = Service::start(command, directory.path().join("log"))?;
        service.until(|| Ok(TcpStream::connect(("127.0.0.1", port))?))?;
        let url = format!("postgres://{user}@localhost:{port}/{database}?sslmode=verify-full");
        let authority = directory.path().join("ca.pem");
        Ok(Self { _service: service, url, authority, _directory: directory })
    }
}
