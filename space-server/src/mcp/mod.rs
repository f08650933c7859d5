//! Sandboxes as tools for a model, over standard streams or streamable HTTP.

mod excerpt;
mod tools;

use std::sync::Arc;

use axum::{body::Body, extract::Request};
use rmcp::{
    ServiceExt,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use space_sandbox::{Error, ErrorKind, Result, Role, Runtime};
use tokio::io::{AsyncRead, AsyncWrite};

use self::tools::Tools;
use crate::{
    call::{Answer, Call},
    route::{Need, Route},
};

/// The MCP server of one agent.
///
/// A model gets what its agent's ceiling permits. No tool sets a policy, grants a secret or answers an
/// approval, and none reaches a sandbox that the agent does not hold.
#[derive(Clone, Debug)]
pub struct Mcp(Runtime);

impl Mcp {
    /// For an embedded or connected runtime that acts as an [agent](Runtime::agent).
    pub fn new(runtime: &Runtime) -> Result<Self> {
        runtime.agent_name().map(|_| Self(runtime.clone())).ok_or_else(|| {
            Error::new(
                ErrorKind::PermissionDenied,
                "a model acts as an agent, and never as the operator",
            )
            .with_remedy("use an agent's key, or name an agent")
        })
    }

    /// Serves one client, such as on the standard streams, until it hangs up.
    pub async fn serve(
        self,
        input: impl AsyncRead + Send + Unpin + 'static,
        output: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Result<()> {
        let failed =
            |error| Error::new(ErrorKind::InvalidInput, "no MCP session began").caused_by(error);
        let session = Tools(self.0).serve((input, output)).await.map_err(failed)?;
        Ok(session.waiting().await.map(drop).map_err(std::io::Error::from)?)
    }
}

pub(crate) fn routes() -> Vec<Route> {
    vec![Route::new("POST", "/mcp", Need::Key(Role::Agent), answer)]
}

/// There is no session, so each request stands on its own key.
async fn answer(call: Call) -> Answer {
    let Mcp(runtime) = Mcp::new(&call.runtime())?;
    let body = call.bytes().await?;
    // No `Host` check is needed: a DNS rebinding attack has no API key.
    let config = StreamableHttpServerConfig::default().disable_allowed_hosts();
    let config = config.with_legacy_session_mode(false).with_json_response(true);
    let service = StreamableHttpService::new(
        move || Ok(Tools(runtime.clone())),
        Arc::new(NeverSessionManager::default()),
        config.with_max_request_body_bytes(call.server.max_body),
    );
    Ok(service.handle(Request::from_parts(call.head, Body::from(body))).await.map(Body::new))
}
