//! The engine's logic with no VM: a simulated backend, injected faults, and Tokio's paused clock.
//!
//! The clock moves only when every task waits, so an hour passes at once and no test waits for one.
#![allow(clippy::unwrap_used)]

mod backend;
mod budgets;
mod custom_backend;
mod faults;
mod handoff;
mod lifecycle;
mod pools;
mod pressure;
mod recovery;
mod secrets;

use std::{fmt::Debug, sync::Arc, time::Duration};

use space_sandbox::{ErrorKind, Result, Runtime, RuntimeBuilder, Sandbox, Size, State};
use tempfile::TempDir;

use crate::backend::{Faults, FaultyState, FaultyStorage, SimulatedIsolation};

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
/// The template that [`Host::open`] builds, and the memory of each of its sandboxes.
const TEMPLATE: &str = "base";
const MEMORY: Size = Size::mib(128);

/// A home and its backends, which outlive the runtimes that are opened on them.
struct Host {
    directory: TempDir,
    faults: Arc<Faults>,
    vms: Arc<SimulatedIsolation>,
    storage: Arc<FaultyStorage>,
    state: Arc<FaultyState>,
}

impl Host {
    fn new() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let faults = Arc::<Faults>::default();
        Ok(Self {
            vms: SimulatedIsolation::new(faults.clone(), "json").into(),
            storage: FaultyStorage::open(&directory.path().join("storage"), faults.clone())?.into(),
            state: FaultyState::open(&directory.path().join("state"), faults.clone())?.into(),
            directory,
            faults,
        })
    }

    fn builder(&self) -> RuntimeBuilder {
        Runtime::builder()
            .home(self.directory.path().join("home"))
            .isolation(self.vms.clone())
            .storage(self.storage.clone())
            .state(self.state.clone())
    }

    async fn open(&self) -> Result<Runtime> {
        self.open_with(self.builder()).await
    }

    async fn open_with(&self, builder: RuntimeBuilder) -> Result<Runtime> {
        let root = self.directory.path().join("root.tar");
        let mut archive = tar::Builder::new(std::fs::File::create(&root)?);
        archive.append_path_with_name("Cargo.toml", "any-file")?;
        archive.finish()?;
        let runtime = builder.open().await?;
        let image = format!("tar:{}", root.display());
        runtime.templates().build(TEMPLATE).image(image).memory(MEMORY).await?;
        Ok(runtime)
    }
}

/// Lets `span` go by, and gives background work two seconds more to do what has become due.
async fn pass(span: Duration) {
    tokio::time::advance(span).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
}

/// Waits for a condition, for up to five simulated minutes.
async fn until(mut condition: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    for _ in 0..300 {
        if condition().await? {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    panic!("the condition never held");
}

async fn until_state(sandbox: &Sandbox, state: State) -> Result<()> {
    until(async || Ok(sandbox.state().await? == state)).await
}

async fn read(sandbox: &Sandbox, path: &str) -> Result<Option<String>> {
    match sandbox.fs().read(path).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        content => Ok(Some(String::from_utf8(content?).unwrap())),
    }
}

async fn write_and_sync(sandbox: &Sandbox, path: &str, content: &str) -> Result<()> {
    sandbox.fs().write(path, content).await?;
    assert!(sandbox.shell("sync").status().await?.success());
    Ok(())
}

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{words}: {error:?}");
}
