//! Sends requests so that a login reaches only the server that it is for.

use std::{fmt, net::IpAddr, time::Duration};

use reqwest::{
    Method, RequestBuilder, Response, Url,
    header::{AUTHORIZATION, LOCATION},
    redirect::Policy,
};
use space_core::{Error, ErrorKind, Result, blocking, root_cause};
use tokio::sync::OnceCell;

use super::client::{broken, wrong};

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;

/// The connections to all registries.
#[derive(Default)]
pub(super) struct Http {
    /// It obeys `HTTPS_PROXY` and its kin.
    outward: OnceCell<reqwest::Client>,
    /// What goes to this machine has no TLS, and is not for a proxy to read.
    loopback: OnceCell<reqwest::Client>,
}

/// As with Docker, a registry on this machine needs no TLS.
pub(super) fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

impl Http {
    async fn client(&self, url: &Url) -> Result<&reqwest::Client> {
        let is_local = url.host_str().is_some_and(is_loopback);
        let build = move || {
            let builder = reqwest::Client::builder().connect_timeout(TIMEOUT).read_timeout(TIMEOUT);
            let builder = if is_local { builder.no_proxy() } else { builder };
            let agent = concat!("space/", env!("CARGO_PKG_VERSION"));
            builder.redirect(Policy::none()).user_agent(agent).build()
        };
        let client = if is_local { &self.loopback } else { &self.outward };
        client.get_or_try_init(|| blocking(build)).await.map_err(|error| {
            Error::new(ErrorKind::HostSetup, format!("cannot set up TLS: {}", root_cause(&error)))
        })
    }

    /// Sends what `complete` makes of the request, and follows redirects. reqwest's own policy
    /// would send the login again when another server redirects to itself.
    pub(super) async fn send(
        &self,
        method: Method,
        first: &Url,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let begin = self.client(first).await?.request(method, first.clone());
        let original = complete(begin).build().map_err(broken)?;
        let mut url = original.url().clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = original.try_clone().expect("no body is a stream");
            if url.origin() != first.origin() {
                if request.body().is_some() || first.scheme() == "https" && url.scheme() != "https"
                {
                    return Err(wrong(
                        "it redirects to a server that cannot be trusted with the request",
                    ));
                }
                request.headers_mut().remove(AUTHORIZATION);
            }
            *request.url_mut() = url.clone();
            let response = self.client(&url).await?.execute(request).await.map_err(broken)?;
            let location = response.headers().get(LOCATION).and_then(|it| it.to_str().ok());
            match location.filter(|_| response.status().is_redirection()) {
                Some(next) => url = url.join(next).map_err(|_| wrong("it redirects nowhere"))?,
                None => return Ok(response),
            }
        }
        Err(wrong("it redirects without end"))
    }
}

impl fmt::Debug for Http {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Http").finish_non_exhaustive()
    }
}
