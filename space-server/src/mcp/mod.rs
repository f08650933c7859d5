//! Sandboxes as tools for a model, over standard streams or streamable HTTP.

mod excerpt;
mod failure;
mod files;
mod processes;
mod sandboxes;
mod search;

use std::sync::Arc;

use axum::{body::Body, extract::Request};
use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt,
    handler::server::{router::tool::ToolRouter, tool::ToolCallContext},
    model::{CallToolRequestParams, CallToolResponse, ContentBlock},
    service::RequestContext,
    tool_handler,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use space_sandbox::{Error, ErrorKind, Result, Role, Runtime, Sandbox};
use tokio::io::{AsyncRead, AsyncWrite};

use self::{failure::Failure, files::WriteLocks};
use crate::{
    call::{Answer, Call},
    route::{Need, Route, with_state},
};

/// What a sandbox starts from when the model names nothing.
const DEFAULT_TEMPLATE: &str = "default";
/// The label of that template, if it was built for [`Mcp::default_image`].
const IMAGE_LABEL: &str = "space.mcp.image";

macro_rules! arguments {
    ($($item:item)*) => {
        $(#[derive(Deserialize, JsonSchema)] #[serde(deny_unknown_fields)] $item)*
    };
}
use arguments;

/// The MCP server of one agent.
///
/// A model gets what its agent's ceiling permits. No tool sets a policy, grants a secret or answers an
/// approval, and none reaches a sandbox that the agent does not hold.
#[derive(Clone, Debug)]
pub struct Mcp(Tools);

impl Mcp {
    /// For an embedded or connected runtime that acts as an [agent](Runtime::agent).
    pub fn new(runtime: &Runtime) -> Result<Self> {
        let tools =
            Tools { runtime: runtime.clone(), default_image: None, writes: WriteLocks::default() };
        runtime.agent_name().map(|_| Self(tools)).ok_or_else(|| {
            Error::new(
                ErrorKind::PermissionDenied,
                "a model acts as an agent, and never as the operator",
            )
            .with_remedy("use an agent's key, or name an agent")
        })
    }

    /// Has `operator` build the template `default` from `image` when the model first needs that.
    ///
    /// A template of that name which the operator has built in another way is left as it is.
    #[must_use]
    pub fn default_image(self, operator: &Runtime, image: impl Into<String>) -> Self {
        let image = DefaultImage { operator: operator.clone(), image: image.into() };
        Self(Tools { default_image: Some(image), ..self.0 })
    }

    /// Serves one client, such as on the standard streams, until it hangs up.
    pub async fn serve(
        self,
        input: impl AsyncRead + Send + Unpin + 'static,
        output: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Result<()> {
        let failed =
            |error| Error::new(ErrorKind::InvalidInput, "no MCP session began").caused_by(error);
        let session = self.0.serve((input, output)).await.map_err(failed)?;
        Ok(session.waiting().await.map(drop).map_err(std::io::Error::from)?)
    }
}

#[derive(Clone, Debug)]
struct DefaultImage {
    operator: Runtime,
    image: String,
}

impl DefaultImage {
    async fn build(&self) -> Result<()> {
        let templates = self.operator.templates();
        let is_current = match templates.get(DEFAULT_TEMPLATE).await {
            Err(error) if error.kind() == ErrorKind::NotFound => false,
            found => found?.labels().get(IMAGE_LABEL).is_none_or(|image| *image == self.image),
        };
        if !is_current {
            templates
                .build(DEFAULT_TEMPLATE)
                .image(&self.image)
                .label(IMAGE_LABEL, &self.image)
                .await?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug)]
struct Tools {
    runtime: Runtime,
    default_image: Option<DefaultImage>,
    writes: WriteLocks,
}

impl Tools {
    fn tool_router() -> ToolRouter<Self> {
        Self::sandbox_tools() + Self::file_tools() + Self::search_tools() + Self::process_tools()
    }

    async fn find(&self, name: &str) -> Result<Sandbox, Failure> {
        let found = self.runtime.sandboxes().get(name).await;
        found.map_err(|error| Failure::new(error.message(), "`list_sandboxes` shows yours"))
    }
}

#[tool_handler(
    name = "space",
    instructions = "Each sandbox is a Linux machine of your own. Begin with `list_sandboxes`. \
                    You cannot change what it may reach: if a request is refused or held, tell the user."
)]
impl ServerHandler for Tools {
    /// A result also tells what has happened to its sandbox, such as a restart after a crash.
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let arguments = request.arguments.as_ref();
        let name = arguments.and_then(|it| Some(it.get("sandbox")?.as_str()?.to_owned()));
        let call = ToolCallContext::new(self, request, context);
        let mut response = Self::tool_router().call(call).await?;
        if let (Some(name), CallToolResponse::Complete(result)) = (name, &mut response) {
            let notices = async { self.runtime.sandboxes().get(&name).await?.take_notices().await };
            let notices = notices.await.unwrap_or_default().into_iter();
            result
                .content
                .extend(notices.map(|it| ContentBlock::text(format!("Note on {name}: {it}"))));
        }
        Ok(response)
    }
}

pub(crate) fn routes() -> Vec<Route> {
    vec![Route::new(
        "POST",
        "/mcp",
        Need::Key(Role::Agent),
        with_state(&WriteLocks::default(), answer),
    )]
}

/// There is no MCP session, so each request stands on its own key.
async fn answer(call: Call, writes: WriteLocks) -> Answer {
    let (runtime, _session) = call.runtime_with_session().await?;
    let tools = Tools { writes, ..Mcp::new(&runtime)?.0 };
    let body = call.bytes().await?;
    // No `Host` check is needed: a DNS rebinding attack has no API key.
    let config = StreamableHttpServerConfig::default().disable_allowed_hosts();
    let config = config.with_legacy_session_mode(false).with_json_response(true);
    let service = StreamableHttpService::new(
        move || Ok(tools.clone()),
        Arc::new(NeverSessionManager::default()),
        config.with_max_request_body_bytes(call.server.max_body),
    );
    Ok(service.handle(Request::from_parts(call.head, Body::from(body))).await.map(Body::new))
}
