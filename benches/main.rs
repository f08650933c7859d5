//! Measures SPACE on real, confined VMs, in a new home. docs/performance.md has the method.

mod lifecycle;
mod samples;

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
}

struct Bench {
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
    let Arguments { root, backend, memory, samples } = Arguments::parse();
    let home = tempfile::tempdir()?;
    let storage = space_store::open(home.path())?;
    let builder = Runtime::builder().home(home.path()).backend(backend).storage(storage.clone());
    let runtime = builder.setup().await?.open().await?;
    let image = format!("tar:{}", root.display());
    let template = runtime.templates().build("bench").image(image).memory(memory).await?;
    println!("{}, {}, {memory}, {samples} samples\n", runtime.isolation(), runtime.storage().name);

    let bench = Bench { runtime, storage, template, samples };
    lifecycle::run(&bench).await?;
    Ok(bench.runtime.close().await?)
}
