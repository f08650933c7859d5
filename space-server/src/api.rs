use std::{fmt, num::NonZeroU32, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{RawPathParams, Request, rejection::RawPathParamsRejection},
    http::StatusCode,
    middleware::{self, Next},
    routing::{self, MethodFilter},
};
use governor::{DefaultKeyedRateLimiter, Quota};
use space_sandbox::{Error, ErrorKind, Result, Runtime, Size, serve::Served};

use crate::{
    build_context, direct, e2b,
    guard::{self, Keyless},
    mcp, metrics, native, openapi, ports,
    refusal::{ErrorFormat, Refusal},
    route::Route,
    shared::Shared,
};

const RATE: NonZeroU32 = NonZeroU32::new(2000).expect("it is not zero");

/// Every route of a runtime, each behind a key or a token. Clones share their state.
#[derive(Clone)]
#[must_use]
pub struct Api {
    pub(crate) shared: Shared,
    /// Some have state of their own, which each router of this API shares.
    routes: Arc<[Arc<Route>]>,
}

fn routes() -> Vec<Route> {
    let parts = [
        native::routes,
        build_context::routes,
        direct::routes,
        ports::routes,
        metrics::routes,
        mcp::routes,
        e2b::routes,
    ];
    let document = openapi::route(|| openapi::document(&routes()));
    parts.into_iter().flat_map(|part| part()).chain([document]).collect()
}

impl Api {
    /// The API of an embedded runtime.
    pub fn new(runtime: &Runtime) -> Result<Self> {
        let shared = Shared {
            served: Served::new(runtime)?,
            max_body: 16 << 20,
            rate: DefaultKeyedRateLimiter::keyed(Quota::per_second(RATE)).into(),
            public_ports: None,
            state: Arc::default(),
        };
        Ok(Self { shared, routes: routes().into_iter().map(Arc::new).collect() })
    }

    /// The largest request that is read into memory, by default 16 MiB. Files and the traffic of
    /// ports are streamed, and have no limit but the sandbox's disk.
    pub fn max_body(mut self, size: Size) -> Self {
        self.shared.max_body = size.as_bytes().try_into().unwrap_or(usize::MAX);
        self
    }

    /// How many requests a key, with its tokens, may make in a second. By default 2000.
    pub fn rate(mut self, per_second: NonZeroU32) -> Self {
        self.shared.rate = DefaultKeyedRateLimiter::keyed(Quota::per_second(per_second)).into();
        self
    }

    /// Lets E2B's clients make sandboxes with `allow_public_traffic`. Anyone who can reach the server
    /// and knows the id of such a sandbox can then use its ports, and wake it.
    pub fn allow_public_ports(mut self) -> Self {
        self.shared.public_ports = Some(Arc::default());
        self
    }

    /// The routes, as a router of axum 0.8, and so as a Tower service for any other framework. Its
    /// server must allow upgrades, and must provide TLS to protect the keys in transit.
    pub fn router(&self) -> Router {
        self.router_for(Keyless::Nobody)
    }

    pub(crate) fn router_for(&self, keyless: Keyless) -> Router {
        let mut router = Router::new();
        for route in self.routes.iter().cloned() {
            let method = route.method.parse::<axum::http::Method>().ok();
            let method = method.and_then(|method| MethodFilter::try_from(method).ok());
            let shared = self.shared.clone();
            let path = route.path.clone();
            let handler = async move |path: Result<RawPathParams, RawPathParamsRejection>,
                                      request| {
                let path = path.iter().flatten().map(|(name, value)| (name.into(), value.into()));
                guard::serve(shared, keyless, &route, path.collect(), request).await
            };
            router = match method {
                Some(method) => router.route(&path, routing::on(method, handler)),
                None => router.route(&path, routing::any(handler)),
            };
        }
        let shared = self.shared.clone();
        let port = Arc::new(ports::by_name());
        let divert = move |request: Request, next: Next| {
            let shared = shared.clone();
            let port = port.clone();
            async move {
                match ports::named(&request) {
                    Some(target) => guard::serve(shared, keyless, &port, target, request).await,
                    None => next.run(request).await,
                }
            }
        };
        router
            .fallback(async |request| unknown(&request, StatusCode::NOT_FOUND))
            .method_not_allowed_fallback(async |it| unknown(&it, StatusCode::METHOD_NOT_ALLOWED))
            .layer(middleware::from_fn(divert))
    }

    /// Refuses new requests, reports that it is not ready, and waits up to `patience` for the calls,
    /// commands and transfers that are under way. Close or detach the runtime afterwards.
    pub async fn drain(&self, patience: Duration) {
        self.shared.state.draining.cancel();
        self.shared.state.work.close();
        let _ = tokio::time::timeout(patience, self.shared.state.work.wait()).await;
    }

    /// The OpenAPI 3.1 document of the native API, as JSON. It is served at `/openapi.json`.
    pub fn openapi() -> String {
        format!("{:#}", openapi::document(&routes()))
    }

    /// The method and path of every route, for a test of their rules.
    #[doc(hidden)]
    pub fn routes() -> Vec<(&'static str, String)> {
        routes().into_iter().map(|route| (route.method, route.path)).collect()
    }
}

fn unknown(request: &Request, status: StatusCode) -> axum::response::Response {
    let method = request.method();
    let path = request.uri().path();
    let unsupported = |message| Refusal::from(Error::new(ErrorKind::Unsupported, message));
    let is_own = ["/healthz", "/readyz", "/metrics", "/openapi.json", "/mcp"].contains(&path);
    match is_own || path.starts_with("/v1/") {
        true => unsupported(format!("there is no route {method} {path}"))
            .with_status(status)
            .render(ErrorFormat::Native),
        false => unsupported(format!("{method} {path} is not supported")).render(ErrorFormat::E2b),
    }
}

impl fmt::Debug for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Api").field("served", &self.shared.served).finish_non_exhaustive()
    }
}
