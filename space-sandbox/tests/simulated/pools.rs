use std::sync::Arc;

use space_sandbox::{PoolInfo, Result, Runtime, Size, backend::ByDemand, conformance};

use crate::{HOUR, Host, TEMPLATE, backend::Call, pass, read, until};

async fn pool(runtime: &Runtime) -> Result<PoolInfo> {
    Ok(runtime.pools().list().await?.remove(0))
}

async fn until_ready(runtime: &Runtime, ready: u32) -> Result<()> {
    until(async || Ok(pool(runtime).await?.ready == ready)).await
}

#[tokio::test]
async fn the_default_planner_conforms() -> Result<()> {
    for case in conformance::POOL {
        case.run(Arc::new(ByDemand::default())).await?;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_create_claims_a_member_and_the_pool_fills_again_once_it_can() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    assert_eq!(runtime.pools().set(TEMPLATE, 2).await?.ready, 2);

    host.faults.fail_every(Call::StartVm);
    let sandbox = runtime.sandboxes().create(TEMPLATE).await?;
    assert_eq!(read(&sandbox, "/file").await?, None);
    until(async || Ok(pool(&runtime).await?.failure.is_some())).await?;
    tokio::time::sleep(crate::MINUTE).await;
    let attempts = host.faults.stop().len();
    assert!((1..30).contains(&attempts), "{attempts} attempts in a minute");

    until_ready(&runtime, 2).await?;
    let pool = pool(&runtime).await?;
    assert_eq!((pool.hits, pool.misses, pool.failure.is_none()), (1, 0, true));
    assert_eq!(host.vms.alive(), 3);
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn a_member_that_has_died_is_not_handed_out() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    runtime.pools().set(TEMPLATE, 2).await?;
    host.vms.kill_all();
    let sandbox = runtime.sandboxes().create(TEMPLATE).await?;
    sandbox.fs().write("/file", "alive").await?;
    until(async || Ok(host.vms.alive() == 3)).await?;
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn a_pool_grows_with_demand_and_shrinks_when_that_ends() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open_with(host.builder().pool_budget(Size::gib(1))).await?;
    runtime.pools().set(TEMPLATE, 1).max(4).await?;
    let burst = (0..8).map(|_| runtime.sandboxes().create(TEMPLATE).into_future());
    drop(futures::future::try_join_all(burst).await?);
    until_ready(&runtime, 4).await?;

    pass(HOUR).await;
    until_ready(&runtime, 1).await?;
    until(async || Ok(host.vms.alive() == 1)).await?;
    runtime.close().await
}

#[tokio::test(start_paused = true)]
async fn a_pool_has_only_the_memory_that_sandboxes_leave() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open_with(host.builder().memory_budget(Size::mib(384))).await?;
    runtime.pools().set(TEMPLATE, 3).await?;
    let first = runtime.sandboxes().create(TEMPLATE).await?;
    let _forks = first.fork().many(2).await?.into_iter().collect::<Result<Vec<_>>>()?;
    until_ready(&runtime, 0).await?;
    until(async || Ok(host.vms.alive() == 3)).await?;
    first.remove().await?;
    until_ready(&runtime, 1).await?;
    runtime.close().await
}
