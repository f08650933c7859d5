//! Answers a registry's challenge, with the credentials that `docker login` has stored.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::{Method, RequestBuilder, Response, Url, header::WWW_AUTHENTICATE};
use serde::Deserialize;
use space_core::Result;

use super::{
    client::{body, failure, refused, wrong},
    http::Http,
};

/// The credentials for the `Authorization` header.
#[derive(Clone)]
pub(super) enum Authorization {
    Basic(String, String),
    Bearer(String),
}

impl Authorization {
    pub(super) fn add_to(&self, request: RequestBuilder) -> RequestBuilder {
        match self {
            Self::Basic(user, password) => request.basic_auth(user, Some(password)),
            Self::Bearer(token) => request.bearer_auth(token),
        }
    }

    /// Whether `text` has the start of the secret, plain or as it was sent.
    pub(super) fn is_quoted_in(&self, text: &str) -> bool {
        let has = |secret: &str| text.contains(&secret[..secret.floor_char_boundary(8)]);
        match self {
            Self::Basic(user, password) => {
                has(password) || has(&BASE64_STANDARD.encode(format!("{user}:{password}")))
            }
            Self::Bearer(token) => has(token),
        }
    }
}

/// A token server may give either field, or both.
#[derive(Deserialize)]
struct Granted {
    token: Option<String>,
    access_token: Option<String>,
}

/// Answers the authentication challenge in `refusal`. `None` if there are no suitable credentials.
pub(super) async fn answer(
    http: &Http,
    credential: Option<DockerCredential>,
    repository: &str,
    refusal: &Response,
) -> Result<Option<Authorization>> {
    let headers = refusal.headers().get_all(WWW_AUTHENTICATE).iter();
    let bearer = headers
        .flat_map(|header| ChallengeParser::new(header.to_str().unwrap_or_default()).flatten())
        .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
    let Some(challenge) = bearer else {
        return Ok(match credential {
            Some(DockerCredential::UsernamePassword(user, password)) => {
                Some(Authorization::Basic(user, password))
            }
            _ => None,
        });
    };

    let realm = parameter(&challenge, "realm").and_then(|realm| Url::parse(&realm).ok());
    let realm = realm.ok_or_else(|| wrong("its challenge names no token server"))?;
    if credential.is_some() && realm.scheme() != "https" && refusal.url().scheme() == "https" {
        return Err(wrong("its token server has no TLS, and would get the login in the clear"));
    }
    let scope = parameter(&challenge, "scope").unwrap_or(format!("repository:{repository}:pull"));
    let mut fields = vec![("scope", scope)];
    fields.extend(parameter(&challenge, "service").map(|service| ("service", service)));
    let response = match credential {
        None => http.send(Method::GET, &realm, |it| it.query(&fields)).await,
        Some(DockerCredential::UsernamePassword(user, password)) => {
            let complete =
                |it: RequestBuilder| it.query(&fields).basic_auth(&user, Some(&password));
            http.send(Method::GET, &realm, complete).await
        }
        // An identity token is a refresh token of OAuth 2.
        Some(DockerCredential::IdentityToken(token)) => {
            fields.push(("grant_type", "refresh_token".into()));
            fields.push(("client_id", "space".into()));
            fields.push(("refresh_token", token));
            http.send(Method::POST, &realm, |it| it.form(&fields)).await
        }
    };
    let token = async { read_token(response?).await }.await;
    Ok(Some(Authorization::Bearer(token.map_err(|error| error.during("at its token server"))?)))
}

/// The words of a refusal are left out, as they may quote the login.
async fn read_token(response: Response) -> Result<String> {
    match response.status() {
        // That is how OAuth 2 refuses a token that has expired.
        status if status == 400 => return Err(refused(&status.to_string())),
        status if !status.is_success() => return Err(failure(status, status.to_string())),
        _ => {}
    }
    let granted = serde_json::from_slice::<Granted>(&body(response).await?).ok();
    let tokens = granted.into_iter().flat_map(|it| [it.access_token, it.token]);
    tokens.flatten().find(|token| !token.is_empty()).ok_or_else(|| wrong("it has no token"))
}

fn parameter(challenge: &ChallengeRef<'_>, name: &str) -> Option<String> {
    let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
    found.map(|(_, value)| value.to_unescaped())
}

/// Docker's credentials for `host`, and error context that says whether any were found. This blocks.
pub(super) fn stored(host: &str) -> (Option<DockerCredential>, String) {
    use CredentialRetrievalError::{
        ConfigNotFound, ConfigReadError, HelperCommunicationError, HelperFailure,
        MalformedHelperResponse, NoCredentialConfigured,
    };
    let key = if host == "docker.io" { "https://index.docker.io/v1/" } else { host };
    // Public images need none, so none of these is a failure yet.
    let why = match docker_credential::get_credential(key) {
        Ok(credential) => return (Some(credential), format!("with Docker's login for {host}")),
        Err(ConfigNotFound | ConfigReadError) => "config.json is missing, or is not plain JSON",
        Err(NoCredentialConfigured) => "config.json has none",
        // A helper says on its standard output that it has no credential.
        Err(HelperFailure { stdout, .. }) if stdout.contains("not found") => "helper has none",
        Err(HelperCommunicationError | HelperFailure { .. } | MalformedHelperResponse) => {
            "credential helper is not on PATH, or has failed"
        }
        Err(_) => "config.json has one that cannot be decoded",
    };
    (None, format!("with no login for {host}, as Docker's {why}"))
}
