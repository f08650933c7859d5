//! Commands, processes, files and ports, for clients that do not speak the guest's protocol.

mod commands;
mod files;
mod linger;
mod processes;
mod tunnel;

use axum::response::Response;
use space_sandbox::Role;

pub(crate) use self::files::{download, upload};
use crate::{
    call::{Answer, Call, ok},
    refusal::Refusal,
    route::{About, Need, Route},
};

pub(crate) fn routes() -> Vec<Route> {
    [commands::routes, processes::routes, files::routes, tunnel::routes]
        .into_iter()
        .flat_map(|it| it())
        .collect()
}

/// `path` is below that of the sandbox.
fn route<F: Future<Output = Answer> + Send + 'static>(
    method: &'static str,
    path: &str,
    handler: impl Fn(Call) -> F + Send + Sync + 'static,
    about: About,
) -> Route {
    let path = format!("/v1/sandboxes/{{sandbox}}{path}");
    let handler = move |call: Call| {
        handler(Call { body: linger::lingering(call.take_body()).into(), ..call })
    };
    Route::new(method, path, Need::Key(Role::Agent), handler).about(about)
}

fn done() -> Result<Response, Refusal> {
    ok(serde_json::json!({}))
}
