//! SeaweedFS on loopback, from the program that `SPACE_TEST_WEED` names.

use std::{fs, net::TcpListener, process::Stdio, time::Duration};

use space_sandbox::{Bucket, Result};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::{Child, Command},
};

pub(crate) struct S3 {
    port: u16,
    _server: Child,
    _directory: tempfile::TempDir,
}

impl S3 {
    pub(crate) async fn start() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let identity = r#"{"name": "a", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}"#;
        fs::write(directory.path().join("s3.json"), format!(r#"{{"identities": [{identity}]}}"#))?;
        let mut weed = Command::new(std::env::var_os("SPACE_TEST_WEED").unwrap());
        weed.current_dir(&directory).args([
            "server",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-dir=.",
            "-master.telemetry=false",
        ]);
        weed.args([
            "-master.raftBootstrap",
            "-master.volumeSizeLimitMB=256",
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
        ]);
        let listeners = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = listeners.map(|listener| listener.local_addr().unwrap().port());
        for (role, ports) in ["s3", "master", "volume", "filer"].into_iter().zip(ports.chunks(2)) {
            weed.args([
                format!("-{role}.port={}", ports[0]),
                format!("-{role}.port.grpc={}", ports[1]),
            ]);
        }
        let log = directory.path().join("log");
        let mut server = weed
            .stdout(Stdio::null())
            .stderr(fs::File::create(&log)?)
            .kill_on_drop(true)
            .spawn()?;
        // A directory below `/buckets` in the filer is a bucket.
        while !request(ports[6], "POST /buckets/space/")
            .await
            .is_ok_and(|status| status.starts_with('2'))
            || request(ports[0], "GET /status").await.is_err()
        {
            assert!(server.try_wait()?.is_none(), "{}", fs::read_to_string(&log)?);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(Self { port: ports[0], _server: server, _directory: directory })
    }

    pub(crate) fn bucket(&self) -> Bucket {
        let bucket = Bucket::new("s3://space/some/prefix")
            .option("AWS_ENDPOINT", format!("http://127.0.0.1:{}", self.port));
        bucket
            .option("AWS_ALLOW_HTTP", "true")
            .option("AWS_ACCESS_KEY_ID", "key")
            .option("AWS_SECRET_ACCESS_KEY", "secret")
    }
}

/// Gives the status. To have made the directory before is as good as to make it.
async fn request(port: u16, line: &str) -> Result<String> {
    let (mut stream, mut answer) = (TcpStream::connect(("127.0.0.1", port)).await?, String::new());
    stream.write_all(format!("{line} HTTP/1.0\r\nContent-Length: 0\r\n\r\n").as_bytes()).await?;
    stream.read_to_string(&mut answer).await?;
    Ok(answer.split(' ').nth(1).unwrap_or_default().replace("409", "200"))
}
