//! What runtimes and sandboxes leave on the host.

use futures::FutureExt;
use space_sandbox::{
    ErrorKind::*,
    Result, Size, State,
    backend::{Shelf, Volume},
};

use crate::{
    Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    process_of, sh, small_root, until,
};

#[apply(vm_test!)]
#[also(Connected, InLab)]
async fn a_sandbox_goes_with_its_last_handle(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let id = sandbox.id();
    let process = process_of(&sandbox).await?;
    let directory = crate::directory_of(&process).unwrap();
    let volume = Volume::new(Shelf::Scratch, directory.file_name().unwrap().to_str().unwrap())?;
    let child = sandbox.command("sleep").arg("600").spawn().await?;
    drop(sandbox);
    assert_eq!(sh(&fixture.runtime.sandboxes().get(id).await?, "echo alive").await?, "alive");
    assert!(fixture.storage.path(&volume).exists());

    drop(child);
    until(|| !process.exists() && !fixture.storage.path(&volume).exists()).await;
    assert_fails(fixture.runtime.sandboxes().get(id).await, NotFound, "no sandbox");
    Ok(())
}

#[apply(vm_test!)]
#[also(Connected, OnCluster, InLab)]
async fn dropped_futures_leave_nothing_half_done(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let checkpoints = fixture.runtime.checkpoints();
    assert!(sandbox.checkpoint().label("dropped").into_future().now_or_never().is_none());
    assert!(sandbox.fork().many(2).now_or_never().is_none());
    assert!(fixture.sandbox().now_or_never().is_none());
    assert_eq!(sh(&sandbox, "echo on | tee /after").await?, "on");
    let dropped = loop {
        if let Some(found) =
            checkpoints.list().await?.into_iter().find(|it| it.label() == Some("dropped"))
        {
            break found;
        }
        tokio::task::yield_now().await;
    };
    sandbox.rewind(&dropped).await?;
    assert_eq!(
        (sandbox.state().await?, &*sh(&sandbox, "echo whole").await?),
        (State::Running, "whole")
    );
    checkpoints.remove(dropped.id()).await
}

#[apply(vm_test!)]
async fn a_home_keeps_templates_and_checkpoints_for_one_runtime_at_a_time(
    _: Fixture,
) -> Result<()> {
    let outer = tempfile::tempdir()?;
    let home = outer.path().join("a home, with = odd 'signs' and a long name ".repeat(4));
    let runtime = builder(&home).open().await?;
    assert_fails(builder(&home).open().await, Busy, "another runtime");
    let build = runtime.templates().build("small").image(small_root());
    let template = build.memory(Size::mib(128)).disk(Size::mib(64)).await?;
    let sandbox = runtime.sandboxes().create(&template).await?;
    sh(&sandbox, "echo kept > /dev/shm/note").await?;
    let checkpoint = sandbox.checkpoint().await?;
    assert_fails(sandbox.fs().write("/large", vec![1; 64 << 20]).await, StorageFull, "/large");
    runtime.clone().close().await?;
    assert_eq!(sandbox.state().await?, State::Removed);
    assert_fails(runtime.sandboxes().create(&template).await, Interrupted, "closed");
    runtime.close().await?;
    drop(sandbox);

    let runtime = builder(&home).progress(|step| panic!("{} again", step.task)).open().await?;
    assert_eq!(runtime.templates().get("small").await?, template);
    assert_eq!(runtime.checkpoints().list().await?, std::slice::from_ref(&checkpoint));
    assert_eq!(sh(&runtime.sandboxes().create("small").await?, "ls /dev/shm").await?, "");
    assert_eq!(
        sh(&runtime.sandboxes().create(&checkpoint).await?, "cat /dev/shm/note").await?,
        "kept"
    );
    runtime.close().await
}
