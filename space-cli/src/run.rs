//! `space run`, which keeps the work in a checkout however its command ends.

use std::pin::pin;

use space_sandbox::{ErrorKind, Result, Runtime};

use crate::{
    arguments::{Create, Exec},
    output::{Output, remark},
    process,
    signals::Signals,
};

pub(crate) async fn run(
    runtime: &Runtime,
    source: String,
    options: Create,
    exec: Exec,
    output: &Output,
    signals: &mut Signals,
) -> Result<u8> {
    let is_named = options.name.is_some();
    let detach = exec.detach;
    let checkout = options.checkout.clone();
    let mut create = options.configure(runtime.sandboxes().create(source), is_named || detach)?;
    // The runtime then makes the branch, even if this process is killed.
    let owns_workspace = checkout.is_directory() && !is_named && !detach;
    if owns_workspace {
        create = create.owns_workspace();
    }
    let workspace = match signals.interrupt(checkout.workspace(runtime)).await {
        Ok(workspace) => workspace?,
        Err(code) => return Ok(code),
    };
    let workspace = workspace.as_deref();
    let mut creating = pin!(checkout.create(runtime, create, workspace));
    let (sandbox, interruption) = match signals.interrupt(&mut creating).await {
        Ok(sandbox) => (sandbox?, None),
        Err(code) if checkout.discard(runtime, workspace).await.is_ok() => return Ok(code),
        // The sandbox has the workspace already, so it is about to start.
        Err(code) => (creating.await?, Some(code)),
    };
    output.notices(&sandbox).await;
    let branch = sandbox.id().work_branch();
    if owns_workspace {
        remark(format!("any changes will be on the branch {branch}"));
    }
    let execute = process::execute(runtime, &sandbox, Default::default(), exec, output, true);
    let code = match interruption {
        Some(code) => Ok(code),
        None => signals.interrupt(execute).await.unwrap_or_else(Ok),
    };
    // Nobody has been told the id of a detached one whose command did not start.
    let stays = is_named || detach && matches!(code, Ok(0));
    match workspace {
        _ if stays => output.notices(&sandbox).await,
        None if detach => sandbox.remove().await?,
        None => {}
        Some(workspace) => {
            let mut saved =
                format!("refs/space/{}/saved of the workspace {workspace}", sandbox.id());
            if owns_workspace {
                saved = format!("the branch {branch}, or else {saved}");
            }
            match signals.interrupt(checkout.finish(runtime, &sandbox, workspace, output)).await {
                Ok(Err(error)) if error.kind() == ErrorKind::Unavailable => {
                    return Err(error.with_remedy(format!(
                        "the work is on {saved}, or on a disk that `space timeline` lists as unsaved work"
                    )));
                }
                Ok(finished) => finished?,
                Err(code) => {
                    remark(format!("the work goes to {saved}"));
                    return Ok(code);
                }
            }
        }
    }
    code
}
