//! Serves a [`Runtime`](space_sandbox::Runtime) over HTTP: to `Runtime::connect`, to any client of
//! its OpenAPI document, to the E2B SDKs, and to models through MCP.
//!
//! ```no_run
//! # async fn demo() -> space_sandbox::Result<()> {
//! use space_sandbox::{Role, Runtime};
//! use space_server::{Api, Listen, Server};
//!
//! let runtime = Runtime::builder().open().await?;
//! println!("{}", runtime.keys().create(Role::Operator).await?.secret);
//!
//! // Mount it in a server of your own,
//! let api = Api::new(&runtime)?;
//! let app: axum::Router = axum::Router::new().nest("/space", api.router());
//! // or let it listen.
//! Server::of(api)?.listen(Listen::on(([127, 0, 0, 1], 7700)))?.run().await
//! # }
//! ```

mod admission;
mod api;
mod build_context;
mod call;
mod connect_rpc;
mod counters;
mod direct;
mod e2b;
mod guard;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod lines;
mod listen;
mod lists;
mod mcp;
mod metrics;
mod native;
mod openapi;
mod ports;
mod query;
mod refusal;
mod route;
mod server;
mod sessions;
mod shared;
mod shell;

pub use api::Api;
#[cfg(feature = "kubernetes")]
pub use kubernetes::Controller;
pub use listen::Listen;
pub use mcp::Mcp;
pub use server::Server;
