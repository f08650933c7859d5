use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tempfile::TempDir;

use crate::service::{Service, ports};

/// SeaweedFS, with the bucket `space`.
#[derive(Debug)]
pub struct S3 {
    /// Its process.
    pub service: Service,
    /// Those of S3 and of the filer.
    ports: [u16; 2],
    _directory: TempDir,
}

impl S3 {
    /// An access key that has the same secret as the usual one, and cannot write.
    pub const READ_ONLY_KEY: &str = "reader";

    /// Starts it with an empty bucket.
    pub fn start() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let ports = ports::<8>();
        let identities = [("key", "Admin"), (Self::READ_ONLY_KEY, "Read")].map(|(key, action)| {
            let credentials = json!([{ "accessKey": key, "secretKey": "secret" }]);
            json!({ "name": key, "credentials": credentials, "actions": [action] })
        });
        fs::write(
            directory.path().join("s3.json"),
            json!({ "identities": identities }).to_string(),
        )?;
        let mut weed = Command::new(
            std::env::var_os("SPACE_TEST_WEED").context("SPACE_TEST_WEED is not set")?,
        );
        let options = "server -ip=127.0.0.1 -ip.bind=127.0.0.1 -dir=. -master.telemetry=false \
            -master.raftBootstrap -master.volumeSizeLimitMB=1024 -volume.max=64 \
            -s3 -s3.config=s3.json -s3.port.iceberg=0";
        weed.current_dir(&directory).args(options.split(' '));
        for (role, ports) in ["s3", "master", "volume", "filer"].into_iter().zip(ports.chunks(2)) {
            weed.args([
                format!("-{role}.port={}", ports[0]),
                format!("-{role}.port.grpc={}", ports[1]),
            ]);
        }
        let service = Service::start(weed, directory.path().join("log"))?;
        let mut s3 = Self { service, ports: [ports[0], ports[6]], _directory: directory };
        s3.wait().map(|()| s3)
    }

    /// A directory below `/buckets` in the filer is a bucket.
    fn wait(&mut self) -> Result<()> {
        let [s3, filer] = self.ports;
        self.service.until(|| {
            request(filer, "POST /buckets/space/").and_then(|()| request(s3, "GET /status"))
        })
    }

    /// Kills it if it runs, and waits until it is back.
    pub fn restart(&mut self) -> Result<()> {
        self.service.restart().and_then(|()| self.wait())
    }

    /// The variables by which a client finds it and gets in.
    pub fn options(&self) -> [(&'static str, String); 4] {
        [
            ("AWS_ENDPOINT", format!("http://127.0.0.1:{}", self.ports[0])),
            ("AWS_ALLOW_HTTP", "true".into()),
            ("AWS_ACCESS_KEY_ID", "key".into()),
            ("AWS_SECRET_ACCESS_KEY", "secret".into()),
        ]
    }
}

/// To have made the directory before is as good as to make it.
fn request(port: u16, line: &str) -> Result<()> {
    let mut stream = TcpStream::connect(("127.0.0.1", port))?;
    let mut answer = String::new();
    // One that comes while the server starts may never be answered.
    stream.set_read_timeout(Some(std::time::Duration::from_secs(2)))?;
    stream.write_all(format!("{line} HTTP/1.0\r\nContent-Length: 0\r\n\r\n").as_bytes())?;
    stream.read_to_string(&mut answer)?;
    let status = answer.split(' ').nth(1).unwrap_or_default();
    ensure!(status.starts_with('2') || status == "409", "{line} gave {status}");
    Ok(())
}
