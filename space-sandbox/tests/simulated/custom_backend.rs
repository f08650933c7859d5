//! What the builder does differently for backends that it did not make.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use space_sandbox::{
    ErrorKind::{Incompatible, Unsupported},
    Result, Severity, Size,
};

use crate::{Host, TEMPLATE, assert_fails, backend::SimulatedIsolation, read, write_and_sync};

#[tokio::test]
async fn setup_gets_no_tools_and_doctor_asks_for_none() -> Result<()> {
    let host = Host::new()?;
    let tools = host.directory.path().join("tools");
    let builder = host.builder().tools(&tools).kernel("/no/such/kernel").setup().await?;
    assert!(builder.home_path()?.exists() && !tools.exists());

    let findings = builder.doctor().await?;
    assert!(findings.iter().any(|it| it.detail.contains("simulated 1")), "{findings:#?}");
    assert!(findings.iter().all(|it| it.severity != Severity::Error), "{findings:#?}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_storage_that_cannot_measure_itself_is_refused_a_budget() -> Result<()> {
    let host = Host::new()?;
    host.builder().disk_budget(Size::gib(1)).open().await?.close().await?;
    host.storage.can_measure.store(false, Relaxed);
    assert_fails(host.builder().open().await, Unsupported, "cannot have a disk budget");
    host.open_with(host.builder().disk_budget(None)).await?.close().await
}

#[tokio::test(start_paused = true)]
async fn a_disk_in_another_format_is_refused_and_kept() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let sandbox = runtime.sandboxes().create(TEMPLATE).name("box").await?;
    write_and_sync(&sandbox, "/file", "kept").await?;
    sandbox.stop().await?;
    runtime.close().await?;

    let other = Arc::new(SimulatedIsolation::new(host.faults.clone(), "other"));
    let runtime = host.builder().isolation(other).open().await?;
    let resumed = runtime.sandboxes().get("box").await?.resume().await;
    assert_fails(resumed, Incompatible, "its disk is in the format json");
    runtime.close().await?;

    let runtime = host.open().await?;
    assert_eq!(read(&runtime.sandboxes().get("box").await?, "/file").await?.unwrap(), "kept");
    runtime.close().await
}
