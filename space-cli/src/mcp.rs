//! `space mcp`.

use space_sandbox::{Permissions, Result, Runtime};
use space_server::Mcp;

/// The agent that a model acts as, if none is named. It is also the name of its notebook.
const AGENT: &str = "mcp";

pub(crate) async fn serve(runtime: &Runtime) -> Result<()> {
    let mut runtime = runtime.clone();
    if runtime.agent_name().is_none() {
        if !runtime.agents().list().await?.contains_key(AGENT) {
            runtime.agents().set(AGENT, Permissions::new().notebooks([AGENT])).await?;
        }
        runtime = runtime.agent(AGENT)?;
    }
    Mcp::new(&runtime)?.serve(tokio::io::stdin(), tokio::io::stdout()).await
}
