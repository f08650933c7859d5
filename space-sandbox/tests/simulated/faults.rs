//! Runs one script many times, with a fault or a power cut at each of its backend calls in turn.

use space_sandbox::{
    CheckpointId, ErrorKind, Result, Runtime,
    backend::{Shelf, Storage},
};

use crate::{Host, TEMPLATE, assert_fails, backend::Call, read, write_and_sync};

/// What the runtime has acknowledged, and so may not lose.
#[derive(Debug, Default)]
struct Acknowledged {
    /// What `/file` may hold in the sandbox `box`. During a change, it is the old or the new value.
    file: Vec<&'static str>,
    checkpoint: Option<CheckpointId>,
    has_fork: bool,
}

/// Ends at the first call that fails.
async fn script(runtime: &Runtime, acknowledged: &mut Acknowledged) -> Result<()> {
    let sandbox = runtime.sandboxes().create(TEMPLATE).name("box").await?;
    write_and_sync(&sandbox, "/file", "one").await?;
    acknowledged.file = vec!["one"];
    let checkpoint = sandbox.checkpoint().await?;
    acknowledged.checkpoint = Some(checkpoint.id());
    sandbox.fork().name("fork").await?;
    acknowledged.has_fork = true;

    sandbox.suspend().await?;
    acknowledged.file.push("two");
    write_and_sync(&sandbox, "/file", "two").await?;
    acknowledged.file = vec!["two"];
    sandbox.stop().await?;
    acknowledged.file.push("one");
    sandbox.rewind(&checkpoint).await?;
    acknowledged.file = vec!["one"];

    acknowledged.has_fork = false;
    runtime.sandboxes().get("fork").await?.remove().await
}

/// Checks that nothing was lost, and that nothing is left once all is removed.
async fn check_and_remove_all(
    host: &Host,
    runtime: Runtime,
    acknowledged: &Acknowledged,
) -> Result<()> {
    if !acknowledged.file.is_empty() {
        let file = read(&runtime.sandboxes().get("box").await?, "/file").await?.unwrap();
        assert!(acknowledged.file.contains(&&*file), "{file} is not in {acknowledged:?}");
    }
    if acknowledged.has_fork {
        assert_eq!(read(&runtime.sandboxes().get("fork").await?, "/file").await?.unwrap(), "one");
    }
    if let Some(checkpoint) = acknowledged.checkpoint {
        let restored = runtime.sandboxes().create(checkpoint).await?;
        assert_eq!(read(&restored, "/file").await?.unwrap(), "one");
        restored.remove().await?;
    }

    for sandbox in runtime.sandboxes().list().await? {
        runtime.sandboxes().get(sandbox.id).await?.remove().await?;
    }
    for checkpoint in runtime.checkpoints().list().await? {
        runtime.checkpoints().remove(checkpoint.id()).await?;
    }
    runtime.close().await?;
    assert_eq!(host.vms.alive(), 0);
    // A volume that could not be removed goes when the next runtime opens.
    host.builder().open().await?.close().await?;
    for shelf in [Shelf::Scratch, Shelf::Checkpoints] {
        assert_eq!(host.storage.list(shelf).await?, []);
    }
    Ok(())
}

/// Runs `work` as a process of its own would: its tasks end with it, wherever they are.
fn in_a_process<T>(work: impl Future<Output = Result<T>>) -> T {
    let mut tokio = tokio::runtime::Builder::new_current_thread();
    tokio.enable_all().start_paused(true).build().unwrap().block_on(work).unwrap()
}

/// Tries 0, 1, 2 and so on, until the script ends before the fault.
fn at_each_call(run: impl Fn(usize) -> Option<Call>) {
    let hit: Vec<Call> = (0..).map_while(run).collect();
    for call in [Call::StartVm, Call::SaveMemory, Call::PublishVolume, Call::RemoveState] {
        assert!(hit.contains(&call), "the script never reached {call:?}");
    }
}

#[test]
fn a_fault_at_any_call_loses_nothing_and_leaves_nothing() {
    at_each_call(|calls| {
        in_a_process(async {
            let host = Host::new()?;
            let runtime = host.open().await?;
            let mut acknowledged = Acknowledged::default();
            host.faults.fail_after(calls);
            let outcome = script(&runtime, &mut acknowledged).await;
            let hit = host.faults.stop().pop();
            println!("call {calls}, {hit:?}: {outcome:?}");
            if let Err(error) = outcome {
                assert!(error.to_string().contains("an injected fault"), "the cause is named");
            }
            check_and_remove_all(&host, runtime, &acknowledged).await.map(|()| hit)
        })
    });
}

#[test]
fn a_power_cut_at_any_call_loses_nothing_and_leaves_nothing() {
    at_each_call(|calls| {
        let host = Host::new().unwrap();
        let mut acknowledged = Acknowledged::default();
        in_a_process(async {
            let runtime = host.open().await?;
            host.faults.cut_power_after(calls);
            tokio::select! {
                outcome = script(&runtime, &mut acknowledged) => outcome,
                () = host.faults.until_power_is_cut() => Ok(()),
            }
        });
        host.vms.kill_all();
        let hit = host.faults.stop().first().copied();
        println!("call {calls}, {hit:?}");
        in_a_process(async {
            check_and_remove_all(&host, host.open().await?, &acknowledged).await
        });
        hit
    });
}

#[tokio::test(start_paused = true)]
async fn a_rewind_keeps_a_vm_that_lives_and_cannot_be_saved() -> Result<()> {
    let host = Host::new()?;
    let runtime = host.open().await?;
    let sandbox = runtime.sandboxes().create(TEMPLATE).await?;
    let checkpoint = sandbox.checkpoint().await?;
    sandbox.fs().write("/file", "later").await?;
    host.faults.fail_every(Call::CaptureMemory);
    assert_fails(sandbox.rewind(&checkpoint).await, ErrorKind::VmFailed, "`discard`");
    assert_eq!(read(&sandbox, "/file").await?.unwrap(), "later");
    runtime.close().await
}
