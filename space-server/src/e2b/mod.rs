//! What the E2B SDKs call: their REST API, and the daemon that they expect in each sandbox.
//!
//! Both are answered on the host, through the public handles and with the caller's own role.

mod account;
mod files;
pub(crate) mod interpreter;
mod monitoring;
mod network;
mod processes;
mod public;
mod recipe;
mod rpc;
mod sandboxes;
mod signatures;
mod snapshots;
mod tags;
mod templates;
mod terms;
mod watch;

use std::{str::FromStr, time::SystemTime};

use axum::{
    http::{HeaderValue, StatusCode},
    response::IntoResponse,
};
use serde_json::{Map, Value};
use space_sandbox::{Error, ErrorKind, Result, Role};

use self::{account::Guest, terms::E2bState};
use crate::{
    call::{Answer, Call, invalid, ok},
    refusal::{ErrorFormat, Refusal},
    route::{Need, Route},
};

/// The port of E2B's daemon.
pub(crate) const ENVD: &str = "49983";
pub(crate) const ACCESS_TOKEN: &str = "x-access-token";
pub(crate) const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
/// The SDKs refuse by themselves what came after this version of the daemon.
const ENVD_VERSION: &str = "0.6.4";
const PAGE: usize = 100;

pub(crate) fn routes() -> Vec<Route> {
    let health = async |call| guest(&call).await.map(|_| StatusCode::NO_CONTENT.into_response());
    let parts =
        [sandboxes::routes, monitoring::routes, snapshots::routes, templates::routes, tags::routes];
    let parts = parts.into_iter().chain([processes::routes, files::routes, watch::routes]);
    let health =
        Route::new("GET", "/health", Need::Guest, health).with_error_format(ErrorFormat::E2b);
    parts.flat_map(|part| part()).chain([health]).collect()
}

/// A call of the REST API. It may take several steps, so it goes on when its client hangs up.
fn rest<F: Future<Output = Answer> + Send + 'static>(
    method: &'static str,
    path: &'static str,
    role: Role,
    handler: impl Fn(Call) -> F + Send + Sync + 'static,
) -> Route {
    let whole = move |call: Call| {
        let work = call.server.state.work.clone();
        space_core::uninterrupted(work.track_future(handler(call)))
    };
    Route::new(method, path, Need::Key(role), whole).with_error_format(ErrorFormat::E2b)
}

fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{what} is not supported"))
}

/// Rejects unknown request fields, unless they are null, false, or an empty list or object.
fn refuse_rest(rest: &Map<String, Value>) -> Result<()> {
    let is_idle = |value: &Value| match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        other => other.is_null() || *other == false,
    };
    rest.iter()
        .find(|(_, value)| !is_idle(value))
        .map_or(Ok(()), |(name, _)| Err(unsupported(name)))
}

fn number<T: FromStr>(call: &Call, name: &str) -> Result<Option<T>> {
    let wrong = |_| invalid(format!("{name} is not a number"));
    call.query(name).map(|text| text.parse().map_err(wrong)).transpose()
}

fn date(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// One page of `items`, which are in the order of their times, the newest first unless `ascending`.
fn page(call: &Call, mut items: Vec<(SystemTime, Value)>, ascending: bool) -> Answer {
    let mark = |time: &SystemTime| {
        let nanos = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos();
        usize::try_from(nanos).unwrap_or(usize::MAX)
    };
    if !ascending {
        items.reverse();
    }
    if let Some(last) = number::<usize>(call, "nextToken")? {
        items.retain(|(time, _)| if ascending { mark(time) > last } else { mark(time) < last });
    }
    let limit = number(call, "limit")?.unwrap_or(PAGE).max(1);
    let next = items.get(limit).map(|_| HeaderValue::from(mark(&items[limit - 1].0)));
    let mut response = ok(Vec::from_iter(items.into_iter().take(limit).map(|(_, item)| item)))?;
    next.map(|next| response.headers_mut().insert("x-next-token", next));
    Ok(response)
}

/// The sandbox of a request. If E2B has it paused, it runs until it pauses again.
pub(crate) async fn resume_for_traffic(call: &Call) -> Result<Guest, Refusal> {
    Ok(awake(call, |_| true).await?.expect("it is always wanted"))
}

async fn awake(call: &Call, is_wanted: fn(&E2bState) -> bool) -> Result<Option<Guest>> {
    let sandbox = call.sandbox().await?;
    let info = sandbox.inspect().await?;
    let terms = E2bState::of(&info);
    let home = terms.as_ref().and_then(|terms| terms.home.clone());
    match terms.filter(|terms| terms.is_paused(&info)) {
        Some(terms) if is_wanted(&terms) => terms.wake_for_traffic(&sandbox).await?,
        Some(_) => return Ok(None),
        None => {}
    }
    Ok(Some(Guest { sandbox, home }))
}

/// The sandbox for an envd call. The SDKs match these error messages to detect that it is not running.
pub(crate) async fn guest(call: &Call) -> Result<Guest, Refusal> {
    let why = match awake(call, |terms| terms.auto_resume).await {
        Ok(Some(guest)) => return Ok(guest),
        Ok(None) => "The sandbox was not found running: it is paused, so connect to it first",
        Err(error) if error.kind() == ErrorKind::NotFound => "The sandbox was not found",
        Err(error) => return Err(error.into()),
    };
    Err(Refusal::from(Error::new(ErrorKind::Unavailable, why)).with_status(StatusCode::BAD_GATEWAY))
}
