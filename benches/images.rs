//! The disk that images on one base share, and a rebuild with no change.

use std::{fs, path::Path, process::Command, time::Instant};

use anyhow::{Result, ensure};
use space_store::Images;

use crate::{
    Bench,
    samples::{heading, row},
};

const IMAGES: usize = 20;

/// `$1` is the base. Each image adds a megabyte of its own to it.
const MAKE: &str = r#"set -e
umoci init --layout oci; umoci new --image oci:base; umoci raw add-layer --image oci:base "$1"
for n in $(seq "$2"); do
    head -c 1M /dev/urandom > file; tar -cf layer.tar file
    umoci raw add-layer --image oci:base --tag "$n" layer.tar
done"#;

pub(crate) async fn run(bench: &Bench, root: &Path) -> Result<()> {
    let mut make = Command::new("sh");
    make.current_dir(&bench.home)
        .args(["-c", MAKE, "sh"])
        .arg(root.canonicalize()?)
        .arg(IMAGES.to_string());
    ensure!(make.status()?.success(), "umoci could not make the images");
    let source = |tag: &str| format!("oci:{}/oci:{tag}", bench.home.display());
    let images = Images::new(bench.storage.clone(), bench.home.clone(), Default::default());
    let empty = bench.disk_used()?;
    images.import(&source("base")).await?;
    let base = bench.disk_used()? - empty;
    for n in 1..=IMAGES {
        images.import(&source(&n.to_string())).await?;
    }
    let all = bench.disk_used()? - empty;

    let project = bench.home.join("project");
    fs::create_dir(&project)?;
    (0..200).try_for_each(|n| fs::write(project.join(n.to_string()), [b'x'; 10_000]))?;
    let build = || {
        bench
            .runtime
            .templates()
            .build("rebuilt")
            .image(source("1"))
            .copy(&project, "/app")
            .run("ls /app > /list")
    };
    build().await?;
    let mut times = Vec::new();
    for _ in 0..bench.samples {
        let start = Instant::now();
        build().await?;
        times.push(start.elapsed());
    }
    heading();
    row("Rebuild with no change", times);
    let ratio = all as f64 / base as f64;
    println!(
        "\nThe base takes {} MiB. With {IMAGES} images on it, that is {ratio:.2} times as much.",
        base >> 20
    );
    Ok(())
}
