//! Images made by umoci and copied by skopeo: from layouts, archives and a real registry.
#![allow(clippy::unwrap_used)]

mod registry;

use std::{
    fs,
    path::PathBuf,
    process::Command,
    sync::{Arc, Mutex},
};

use space_core::{ErrorKind, ErrorKind::*, Progress, Registries, Result, Shelf, Storage};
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
    registries: Registries,
    tasks: Arc<Mutex<Vec<String>>>,
}

impl Home {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let tasks = Arc::<Mutex<Vec<_>>>::default();
        let storage = space_store::open(directory.path()).unwrap();
        let seen = tasks.clone();
        let progress = Progress::new(move |step| seen.lock().unwrap().push(step.task.to_owned()));
        let images = Images::new(storage.clone(), directory.path().join("cache"), progress);
        let home = Self { directory, storage, images, registries: Registries::default(), tasks };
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
    fn expand(&self, source: &str) -> String {
        source.replace('~', self.directory.path().to_str().unwrap())
    }

    /// As after a restart of the runtime.
    fn reopen(&mut self) {
        let cache = self.directory.path().join("cache");
        self.images = Images::new(self.storage.clone(), cache, Progress::default());
    }

    async fn evict_all(&self) {
        for volume in self.storage.list(Shelf::Images).await.unwrap() {
            self.storage.remove(&volume).await.unwrap();
        }
    }

    async fn import(&self, source: &str) -> Result<Image> {
        self.tasks.lock().unwrap().clear();
        let imported = self.images.import_with(&self.expand(source), &self.registries).await;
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
        home.evict_all().await;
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
    let path = home.largest_blob();
    let sound = fs::read(home.largest_blob()).unwrap();
    fs::write(&path, &sound[..1000]).unwrap();
    home.refuses("oci:~/oci:app", Corrupt, "layer 2 of 2: its digest is").await;
    fs::write(&path, sound).unwrap();
    home.assert_is_app(&home.import("oci:~/oci:app").await.unwrap());
}
