//! Files from the network, accepted only with the digest that is pinned here.

use std::path::Path;

use space_core::{Error, ErrorKind, Progress, Result};

#[derive(Clone, Copy, Debug)]
pub(super) struct Pin<'a> {
    pub(super) name: &'a str,
    pub(super) url: &'a str,
    pub(super) sha256: &'a str,
}

pub(super) const FIRECRACKER: Pin<'_> = Pin {
    name: "Firecracker 1.17.0",
    url: "https://github.com/firecracker-microvm/firecracker/releases/download/v1.17.0/firecracker-v1.17.0-x86_64.tgz",
    sha256: "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558",
};

/// `linux-image-6.12.122+deb12-cloud-amd64-unsigned`, with the digests of Debian's signed index.
/// Debian's archive of past packages names a file by its SHA-1.
pub(super) const KERNEL: Pin<'_> = Pin {
    name: "Debian's Linux 6.12.122",
    url: "https://snapshot.debian.org/file/13ef5926b4a477819b71f00def8ef5c8b9115a2f",
    sha256: "c0534c80adaa89ab7569beb037083314a4e79be6cee5631d9cf65d2d43fa9a9e",
};

impl Pin<'_> {
    pub(super) async fn download(&self, to: &Path, progress: &Progress) -> Result<()> {
        use sha2::{Digest, Sha256};
        let data = self.fetch(progress).await.map_err(|cause| {
            Error::new(ErrorKind::HostSetup, format!("cannot download {}", self.url))
                .caused_by(cause)
        })?;
        let name = self.name.to_owned();
        let expected = self.sha256.to_owned();
        let to = to.to_owned();
        space_core::blocking(move || match hex::encode(Sha256::digest(&data)) {
            digest if digest == expected => Ok(std::fs::write(to, data)?),
            digest => Err(Error::new(
                ErrorKind::Corrupt,
                format!("the download of {name} has the SHA-256 {digest}, not {expected}"),
            )),
        })
        .await
    }

    /// Tries five times in about eight seconds, unless the server says that trying is of no use.
    #[cfg(feature = "download")]
    async fn fetch(&self, progress: &Progress) -> Result<Vec<u8>, String> {
        use std::time::Duration;

        use backon::{ExponentialBuilder, Retryable};
        const MAX_SIZE: usize = 256 << 20;
        let fetch = || async {
            let io_timeout = Duration::from_secs(30);
            let client =
                reqwest::Client::builder().connect_timeout(io_timeout).read_timeout(io_timeout);
            let mut response = client.build()?.get(self.url).send().await?.error_for_status()?;
            let task = format!("downloading {}", self.name);
            let total = response.content_length();
            let mut data = Vec::new();
            while let Some(chunk) = response.chunk().await?.filter(|_| data.len() < MAX_SIZE) {
                data.extend_from_slice(&chunk);
                progress.report(&task, data.len() as u64, total);
            }
            Ok(data)
        };
        let may_pass = |error: &reqwest::Error| {
            error.status().is_none_or(|status| matches!(status.as_u16(), 408 | 429 | 500..))
        };
        let waits = ExponentialBuilder::new().with_min_delay(Duration::from_millis(500));
        let fetched = fetch.retry(waits.with_max_times(4)).when(may_pass).await;
        fetched.map_err(|error| space_core::root_cause(&error.without_url()))
    }

    #[cfg(not(feature = "download"))]
    async fn fetch(&self, _: &Progress) -> Result<Vec<u8>, String> {
        Err("this program was built without the feature `download`".into())
    }
}

#[cfg(test)]
#[cfg(feature = "download")]
pub(super) mod tests {
    use std::sync::{Arc, Mutex};

    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    const ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    /// Gives each status and body to one request, and says that no body is shorter than 3 bytes.
    pub(in crate::setup) async fn serve(replies: &[(&str, &[u8])]) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/file", listener.local_addr().unwrap());
        let replies = Vec::from_iter(replies.iter().map(|(status, body)| {
            let head =
                format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n", body.len().max(3));
            [head.as_bytes(), body].concat()
        }));
        tokio::spawn(async move {
            for reply in replies {
                let mut stream = listener.accept().await.unwrap().0;
                let _ = stream.read(&mut [0; 4096]).await.unwrap();
                stream.write_all(&reply).await.unwrap();
            }
        });
        url
    }

    async fn download(replies: &[(&str, &[u8])]) -> Result<(String, Option<u64>)> {
        let url = serve(replies).await;
        let directory = tempfile::tempdir()?;
        let done = Arc::new(Mutex::new(None));
        let path = directory.path().join("file");
        let seen = done.clone();
        let progress = Progress::new(move |step| *seen.lock().unwrap() = Some(step.done));
        let result = Pin { name: "it", url: &url, sha256: ABC }.download(&path, &progress).await;
        assert_eq!(result.is_ok(), path.exists());
        result.map(|()| (std::fs::read_to_string(path).unwrap(), *done.lock().unwrap()))
    }

    #[tokio::test]
    async fn only_the_pinned_content_is_kept() {
        assert_eq!(download(&[("200 OK", b"abc")]).await.unwrap(), ("abc".into(), Some(3)));
        assert_eq!(download(&[("200 OK", b"abd")]).await.unwrap_err().kind(), ErrorKind::Corrupt);
    }

    #[tokio::test]
    async fn only_a_failure_that_may_pass_is_tried_again() {
        let passing: [(_, &[u8]); 3] = [("503 Busy", b""), ("200 OK", b"a"), ("200 OK", b"abc")];
        assert_eq!(download(&passing).await.unwrap().0, "abc");
        let lasting = download(&[("404 Not Found", b"abc"), ("200 OK", b"abc")]).await;
        assert!(lasting.unwrap_err().message().contains("404"));
    }
}
