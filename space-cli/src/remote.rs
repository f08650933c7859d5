//! Connects to a runtime that is running, and ends one.

use space_sandbox::{Connect, Result, Runtime};

use crate::output::Output;

/// Connects to a server by its URL.
pub(crate) async fn connect(url: &str, output: &Output) -> Result<Runtime> {
    let connect = std::env::var("SPACE_KEY").into_iter().fold(Runtime::connect(url), Connect::key);
    connect.progress(output.reporter.listener()).await
}

pub(crate) async fn end(runtime: Runtime, detach: bool) -> Result<()> {
    if detach { runtime.shutdown().detach().await } else { runtime.shutdown().await }
}
