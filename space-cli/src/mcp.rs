//! `space mcp`.

use space_sandbox::{Permissions, Result, Runtime};
use space_server::Mcp;

/// The agent that a model acts as, if none is named. It is also the name of its notebook.
const AGENT: &str = "mcp";

/// `operator` is `runtime` without `--agent`. With an agent's key it is no operator, and builds nothing.
pub(crate) async fn serve(operator: &Runtime, runtime: &Runtime, image: String) -> Result<()> {
    let mut runtime = runtime.clone();
    if runtime.agent_name().is_none() {
        if !runtime.agents().list().await?.contains_key(AGENT) {
            runtime.agents().set(AGENT, Permissions::new().notebooks([AGENT])).await?;
        }
        runtime = runtime.agent(AGENT)?;
    }
    let mcp = Mcp::new(&runtime)?;
    let mcp =
        if operator.agent_name().is_none() { mcp.default_image(operator, image) } else { mcp };
    mcp.serve(tokio::io::stdin(), tokio::io::stdout()).await
}
