//! Images made by umoci and copied by skopeo: from layouts, archives and a real registry.
#![allow(clippy::unwrap_used)]

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex},
    thread,
};

use space_core::{ErrorKind, ErrorKind::*, Progress, Result, Shelf, Storage};
use space_store::{Image, Images};

/// `app` is `base` and a layer that changes it. `arm` is for another processor.
const MAKE: &str = "mkdir -p 1/bin 1/old 2/usr; echo one > 1/old/file; echo base > 1/bin/tool; ln -s bin 1/sbin
    head -c 300000 /dev/urandom > 2/usr/data; mkdir 2/sbin; echo app > 2/sbin/tool; touch 2/.wh.old
    tar -C 1 -cf 1.tar .; tar -C 2 -cf 2.tar usr sbin/tool .wh.old
    umoci init --layout oci; umoci new --image oci:base; umoci raw add-layer --image oci:base 1.tar
    umoci raw add-layer --image oci:base --tag app 2.tar; umoci config --image oci:app --config.env A=b
    umoci config --image oci:base --tag arm --architecture arm64";

struct Home {
    directory: tempfile::TempDir,
    storage: Arc<dyn Storage>,
    images: Images,
    tasks: Arc<Mutex<Vec<String>>>,
}

impl Home {
    fn new() -> Self {
        let (directory, tasks) = (tempfile::tempdir().unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let (storage, seen) = (space_store::open(directory.path()).unwrap(), tasks.clone());
        let progress = Progress::new(move |step| seen.lock().unwrap().push(step.task.to_owned()));
        let images = Images::new(storage.clone(), directory.path().join("cache"), progress);
        let home = Self { directory, storage, images, tasks };
        home.sh(MAKE);
        home
    }

    fn sh(&self, script: &str) -> String {
        let output =
            Command::new("sh").current_dir(&self.directory).args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// `~` in `source` is this home.
    async fn import(&self, source: &str) -> Result<Image> {
        self.tasks.lock().unwrap().clear();
        let imported =
            self.images.import(&source.replace('~', self.directory.path().to_str().unwrap())).await;
        assert_eq!(self.storage.list(Shelf::Scratch).await?, []);
        imported
    }

    async fn refuses(&self, source: &str, kind: ErrorKind, words: &str) {
        let error = self.import(source).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{words}: {error:?}");
    }

    fn did(&self, task: &str) -> bool {
        self.tasks.lock().unwrap().iter().any(|done| done.starts_with(task))
    }

    fn assert_is_app(&self, image: &Image) {
        let path = self.images.path(image.digest).unwrap();
        let script = format!(
            "rm -rf out; fsck.erofs --extract=out {} >&2; cmp out/usr/data 2/usr/data; ls out; cat out/bin/tool",
            path.display()
        );
        assert_eq!(self.sh(&script), "bin\nsbin\nusr\napp\n");
        assert_eq!(image.config.env.as_deref().unwrap(), ["A=b"]);
    }

    fn largest_blob(&self) -> PathBuf {
        self.directory.path().join(self.sh("ls -S oci/blobs/sha256/* | head -1").trim())
    }
}

#[tokio::test]
async fn every_form_gives_the_same_image_and_layers_are_shared() {
    let home = Home::new();
    let base = home.import("oci:~/oci:base").await.unwrap();
    let app = home.import("oci:~/oci:app").await.unwrap();
    assert!(home.did("unpacking layer 2") && !home.did("unpacking layer 1"));
    home.assert_is_app(&app);

    home.sh("skopeo copy -q oci:oci:app docker-archive:saved.tar:app:1; gzip -k saved.tar
             skopeo copy -q --dest-compress-format zstd docker-archive:saved.tar oci:zstd:app");
    for source in ["docker-archive:~/saved.tar", "docker-archive:~/saved.tar.gz", "oci:~/zstd"] {
        for volume in home.storage.list(Shelf::Images).await.unwrap() {
            home.storage.remove(&volume).await.unwrap();
        }
        assert_eq!(home.import(source).await.unwrap(), app);
        home.assert_is_app(&app);
    }
    home.sh("umoci tag --image oci:base app");
    assert_eq!(home.import("oci:~/oci:app").await.unwrap(), base);
}

#[tokio::test]
async fn a_bad_image_is_named_and_leaves_the_cache_sound() {
    let home = Home::new();
    home.refuses("oci:~/oci:arm", Incompatible, "linux/arm64").await;
    home.refuses("oci:~/oci", NotFound, "\"base\"").await;
    home.refuses("oci:~/1", NotFound, "index.json").await;
    home.refuses("docker-archive:~/1.tar", InvalidInput, "docker save").await;
    home.sh("tar -P --transform s,^,../, -cf up.tar 1.tar; umoci raw add-layer --image oci:base --tag up up.tar");
    home.refuses("oci:~/oci:up", InvalidInput, "layer 2 of 2: \"../1.tar\": the path climbs out")
        .await;

    // An archive has only the digests of the uncompressed layers.
    home.sh("skopeo copy -q oci:oci:app docker-archive:saved.tar; printf XXXX | dd of=saved.tar bs=1 seek=200000 conv=notrunc");
    home.refuses("docker-archive:~/saved.tar", Corrupt, "layer 2 of 2: its digest is").await;
    let (path, sound) = (home.largest_blob(), fs::read(home.largest_blob()).unwrap());
    fs::write(&path, &sound[..1000]).unwrap();
    home.refuses("oci:~/oci:app", Corrupt, "layer 2 of 2: its digest is").await;
    fs::write(&path, sound).unwrap();
    home.assert_is_app(&home.import("oci:~/oci:app").await.unwrap());
}

/// A signed token that lets its bearer pull and push `app`, as the registry's token server gives.
const TOKEN: &str = r#"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem
    url() { basenc --base64url -w0 | tr -d =; }
    head=$(printf '{"typ":"JWT","alg":"RS256","x5c":["%s"]}' "$(openssl x509 -in cert.pem -outform DER | base64 -w0)" | url)
    body=$(printf '{"iss":"test","aud":"test","exp":%s,"access":[{"type":"repository","name":"app","actions":["pull","push"]}]}' $(($(date +%s) + 3600)) | url)
    printf %s "$head.$body.$(printf %s "$head.$body" | openssl dgst -sha256 -sign key.pem | url)""#;
/// `user:password`.
const LOGIN: &str = "dXNlcjpwYXNzd29yZA==";

fn serve(answer: impl Fn(TcpStream) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || listener.incoming().flatten().for_each(answer));
    address
}

struct Registry(Child, String);

impl Registry {
    fn start(home: &Home) -> Self {
        let token = home.sh(TOKEN);
        let realm = serve(move |mut client| {
            let head: String = BufReader::new(&client)
                .lines()
                .map_while(|line| line.ok().filter(|it| !it.is_empty()))
                .collect();
            let (status, body) = if head.contains(LOGIN) {
                (200, format!(r#"{{"token":"{token}"}}"#))
            } else {
                (401, "no".into())
            };
            let _ = write!(
                client,
                "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            );
        });
        let config = format!(
            "{{version: 0.1, storage: {{filesystem: {{rootdirectory: data}}}}, http: {{addr: '127.0.0.1:0'}},
              auth: {{token: {{realm: 'http://{realm}/', service: test, issuer: test, rootcertbundle: cert.pem}}}}}}"
        );
        fs::write(home.directory.path().join("config.yml"), config).unwrap();
        let mut command = Command::new("docker-registry");
        command
            .current_dir(&home.directory)
            .args(["serve", "config.yml"])
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        let mut registry = Self(command.spawn().unwrap(), String::new());
        let mut log =
            BufReader::new(registry.0.stderr.take().unwrap()).lines().map_while(Result::ok);
        registry.1 = log
            .find_map(|line| {
                Some(line.split_once("listening on ")?.1.split('"').next()?.to_owned())
            })
            .unwrap();
        thread::spawn(move || log.for_each(drop));
        registry
    }

    /// An address that leads here, and cuts the first connection that carries 100 kB.
    fn flaky(&self) -> (String, Arc<Mutex<bool>>) {
        let (upstream, cut) = (self.1.clone(), Arc::new(Mutex::new(false)));
        let flag = cut.clone();
        let address = serve(move |client| {
            let (server, cut) = (TcpStream::connect(&upstream).unwrap(), cut.clone());
            let (from, to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
            thread::spawn(move || std::io::copy(&mut &from, &mut &to));
            thread::spawn(move || {
                let limit = if *cut.lock().unwrap() { u64::MAX } else { 100_000 };
                if std::io::copy(&mut server.take(limit), &mut &client)
                    .is_ok_and(|count| count == limit)
                {
                    *cut.lock().unwrap() = true;
                }
                client.shutdown(Shutdown::Both)
            });
        });
        (address, flag)
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Docker's credential file is named by the environment, so the test runs itself again with one.
#[tokio::test]
async fn a_registry_is_pulled_from_with_a_token_through_a_broken_connection() {
    let Some(docker) = std::env::var_os("SPACE_TEST_DOCKER") else {
        let (docker, mut again) =
            (tempfile::tempdir().unwrap(), Command::new(std::env::current_exe().unwrap()));
        again
            .arg("a_registry_is_pulled")
            .envs(["SPACE_TEST_DOCKER", "DOCKER_CONFIG"].map(|name| (name, docker.path())));
        let printed = String::from_utf8(again.output().unwrap().stdout).unwrap();
        return assert!(printed.contains("ok. 1 passed"), "{printed}");
    };
    let home = Home::new();
    let registry = Registry::start(&home);
    let (direct, (flaky, was_cut)) = (&registry.1, registry.flaky());
    // One index for two platforms, the wrong one first.
    let index = fs::read(home.directory.path().join("oci/index.json")).unwrap();
    let index: serde_json::Value = serde_json::from_slice(&index).unwrap();
    let manifests = [("arm", "arm64"), ("app", "amd64")].map(|(tag, architecture)| {
        let tagged =
            |it: &&serde_json::Value| it["annotations"]["org.opencontainers.image.ref.name"] == tag;
        let mut entry = index["manifests"].as_array().unwrap().iter().find(tagged).unwrap().clone();
        entry["platform"] = serde_json::json!({ "os": "linux", "architecture": architecture });
        entry
    });
    let kind = "application/vnd.oci.image.index.v1+json";
    let both = serde_json::json!({ "schemaVersion": 2, "mediaType": kind, "manifests": manifests })
        .to_string();
    let push = "skopeo copy -q --all --dest-tls-verify=false --dest-creds user:password";
    home.sh(&format!(
        r#"{push} oci:oci:base docker://{direct}/app:moved; cp -r oci multi; printf %s '{both}' > both
        sum=$(sha256sum both | cut -c-64); cp both multi/blobs/sha256/$sum
        echo '{{"schemaVersion":2,"manifests":[{{"mediaType":"{kind}","size":{},"digest":"sha256:'$sum'"}}]}}' > multi/index.json
        {push} oci:multi docker://{direct}/app:both"#,
        both.len()
    ));

    home.refuses(&format!("{direct}/app:both"), PermissionDenied, "docker login").await;
    let logins =
        serde_json::json!({ "auths": { direct: { "auth": LOGIN }, &flaky: { "auth": LOGIN } } });
    fs::write(Path::new(&docker).join("config.json"), logins.to_string()).unwrap();
    home.refuses(&format!("{direct}/app:none"), NotFound, "does not have it").await;
    let app = home.import(&format!("{flaky}/app:both")).await.unwrap();
    assert!(*was_cut.lock().unwrap() && home.did("pulling"));
    home.assert_is_app(&app);

    assert_ne!(home.import(&format!("docker://{direct}/app:moved")).await.unwrap(), app);
    home.sh(&format!("{push} oci:oci:app docker://{direct}/app:moved"));
    assert_eq!(home.import(&format!("{direct}/app:moved")).await.unwrap(), app);
    assert!(!home.did("pulling"));
}
