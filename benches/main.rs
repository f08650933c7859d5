//! Measures SPACE on real, confined VMs, in a new home. docs/performance.md has the method.

mod ageing;
mod gateway;
mod images;
mod lifecycle;
mod raw;
mod samples;
mod transfer;

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use clap::Parser;
use space_sandbox::{
    Backend, Runtime, Size, Template,
    backend::{Shelf, Storage, Volume},
};

#[derive(Parser)]
struct Arguments {
    /// A root filesystem, as a tar archive
    #[arg(long, env = "SPACE_TEST_ROOT")]
    root: PathBuf,
    #[arg(long, env = "SPACE_TEST_BACKEND", default_value_t)]
    backend: Backend,
    #[arg(long, default_value = "512M")]
    memory: Size,
    /// How many times each operation is timed
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// The size of the file that is moved
    #[arg(long, default_value = "2G")]
    file: Size,
    /// Which benchmarks to run
    #[arg(value_parser = ["lifecycle", "ageing", "transfer", "gateway", "images"], default_values = ["lifecycle", "ageing", "transfer", "gateway", "images"])]
    parts: Vec<String>,
}

struct Bench {
    home: PathBuf,
    backend: Backend,
    runtime: Runtime,
    storage: Arc<dyn Storage>,
    template: Template,
    samples: u32,
}

impl Bench {
    /// The bytes in use on the storage's filesystem, once all is written.
    fn disk_used(&self) -> Result<u64> {
        let path = self.storage.path(&Volume::new(Shelf::Scratch, "any")?).with_file_name(".");
        rustix::fs::syncfs(std::fs::File::open(&path)?)?;
        let stat = rustix::fs::statvfs(&path)?;
        Ok((stat.f_blocks - stat.f_bfree) * stat.f_frsize)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let Arguments { root, backend, memory, samples, file, parts } = Arguments::parse();
    let home = tempfile::tempdir()?;
    let storage = space_store::open(home.path())?;
    let builder = Runtime::builder().home(home.path()).backend(backend).storage(storage.clone());
    let runtime = builder.setup().await?.open().await?;
    let image = format!("tar:{}", root.display());
    let template = runtime.templates().build("bench").image(image).memory(memory).await?;
    println!("{}, {}, {memory}, {samples} samples\n", runtime.isolation(), runtime.storage().name);

    let bench = Bench { home: home.path().into(), backend, runtime, storage, template, samples };
    for part in parts {
        match &*part {
            "lifecycle" => lifecycle::run(&bench).await?,
            "ageing" => ageing::run(&bench).await?,
            "transfer" => transfer::run(&bench, file).await?,
            "gateway" => gateway::run(&bench, file).await?,
            _ => images::run(&bench, &root).await?,
        }
        println!();
    }
    Ok(bench.runtime.close().await?)
}
