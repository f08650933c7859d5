//! What is asked of a server by whatever runs it: health, readiness and Prometheus metrics.

use std::sync::Mutex;

use axum::{http::header, response::IntoResponse};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};
use space_core::lock;
use space_sandbox::{Error, ErrorKind, Role, State};

use crate::{
    call::{Answer, Call},
    route::{About, Need, Route},
};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

pub(crate) fn routes() -> Vec<Route> {
    let about = |name, about| About::other(name, about, "text/plain");
    vec![
        Route::new("GET", "/healthz", Need::Nothing, async |_| Ok("ok\n".into_response()))
            .about(about("Health", "Whether the server answers.")),
        Route::new("GET", "/readyz", Need::Nothing, ready).about(about(
            "Readiness",
            "Whether it takes requests. It does not once it is shutting down.",
        )),
        Route::new("GET", "/metrics", Need::Key(Role::Viewer), scrape).about(About::other(
            "Metrics",
            "The metrics of the key's namespace, or for an admin those of all.",
            "application/openmetrics-text",
        )),
    ]
}

async fn ready(call: Call) -> Answer {
    let is_away = |error: Error| Error::new(ErrorKind::Unavailable, error.message());
    call.served.check_ready().map_err(is_away)?;
    match call.server.state.draining.is_cancelled() {
        true => Err(Error::new(ErrorKind::Unavailable, "the server is shutting down").into()),
        false => Ok("ok\n".into_response()),
    }
}

async fn scrape(Call { server, served, .. }: Call) -> Answer {
    let [sandboxes, memory, cpus] = [(); 3].map(|()| Family::<Labels, Gauge>::default());
    for some in served.count_sandboxes().await? {
        let labels = vec![("namespace", some.namespace)];
        sandboxes
            .get_or_create(&[&labels[..], &[("state", some.state.to_string())]].concat())
            .inc_by(some.count.cast_signed());
        if matches!(some.state, State::Running | State::Paused) {
            memory.get_or_create(&labels).inc_by(some.memory.as_bytes().cast_signed());
            cpus.get_or_create(&labels).inc_by(some.cpus.cast_signed());
        }
    }
    let requests = Family::<Labels, Counter>::default();
    let mut registry = Registry::with_prefix("space");
    // A family makes its own histograms, so this one is handed each that exists, in turn.
    let next = std::sync::Arc::new(Mutex::new(Histogram::new([])));
    let seconds = Family::<Labels, _, _>::new_with_constructor(Next(next.clone()));
    let is_seen = |name: &str| name == served.namespace() || served.require(Role::Admin).is_ok();
    for (namespace, routes) in
        lock(&server.state.counters.0).iter().filter(|(name, _)| is_seen(name))
    {
        for (route, tally) in routes {
            let labels = vec![("namespace", namespace.clone()), ("route", route.clone())];
            *lock(&next) = tally.seconds.clone();
            drop(seconds.get_or_create(&labels));
            for (status, count) in &tally.statuses {
                let labels = [&labels[..], &[("status", status.to_string())]].concat();
                requests.get_or_create(&labels).inc_by(*count);
            }
        }
    }
    registry.register("sandboxes", "Sandboxes in each state", sandboxes);
    registry.register("memory_bytes", "The memory sizes of those that have a VM", memory);
    registry.register("cpus", "The processors of those that have a VM", cpus);
    registry.register("requests", "Requests that were answered", requests);
    registry.register("request_seconds", "The time until a response begins", seconds);
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .map_err(std::io::Error::other)?;
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], text).into_response())
}

struct Next(std::sync::Arc<Mutex<Histogram>>);

impl prometheus_client::metrics::family::MetricConstructor<Histogram> for Next {
    fn new_metric(&self) -> Histogram {
        lock(&self.0).clone()
    }
}
