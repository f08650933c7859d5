//! Answers a registry's challenge, with the credentials that `docker login` has stored.

use docker_credential::{CredentialRetrievalError, DockerCredential};
use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::{RequestBuilder, Response, Url, header::WWW_AUTHENTICATE};
use serde::Deserialize;
use space_core::{Error, ErrorKind, Result, blocking};

use super::client::{body, checked, refused, send};

/// What a request carries to prove its right.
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
}

/// A token server may give either field, or both.
#[derive(Deserialize)]
struct Granted {
    token: Option<String>,
    access_token: Option<String>,
}

/// What the server `host` asks for in its `refusal`, or `None` if there is nothing to offer it.
pub(super) async fn answer(
    http: &reqwest::Client,
    host: &str,
    repository: &str,
    refusal: &Response,
) -> Result<Option<Authorization>> {
    let headers = refusal.headers().get_all(WWW_AUTHENTICATE).iter();
    let bearer = headers
        .flat_map(|header| ChallengeParser::new(header.to_str().unwrap_or_default()).flatten())
        .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
    let host = host.to_owned();
    let credential = blocking(move || stored_credential(&host)).await;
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
    let request = match credential {
        None => http.get(realm).query(&fields),
        Some(DockerCredential::UsernamePassword(user, password)) => {
            http.get(realm).query(&fields).basic_auth(user, Some(password))
        }
        // An identity token is a refresh token of OAuth 2.
        Some(DockerCredential::IdentityToken(token)) => {
            fields.push(("grant_type", "refresh_token".into()));
            fields.push(("client_id", "space".into()));
            fields.push(("refresh_token", token));
            http.post(realm).form(&fields)
        }
    };
    let token = fetch_token(request).await.map_err(|error| error.during("at its token server"))?;
    Ok(Some(Authorization::Bearer(token)))
}

async fn fetch_token(request: RequestBuilder) -> Result<String> {
    let response = send(request).await?;
    // That is how OAuth 2 refuses a token that has expired.
    if response.status() == 400 {
        return Err(refused("400 Bad Request"));
    }
    let granted = serde_json::from_slice::<Granted>(&body(checked(response).await?).await?).ok();
    let tokens = granted.into_iter().flat_map(|it| [it.access_token, it.token]);
    tokens.flatten().find(|token| !token.is_empty()).ok_or_else(|| wrong("it has no token"))
}

fn parameter(challenge: &ChallengeRef<'_>, name: &str) -> Option<String> {
    let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
    found.map(|(_, value)| value.to_unescaped())
}

fn wrong(why: &str) -> Error {
    Error::new(ErrorKind::Corrupt, format!("the registry's answer is wrong: {why}"))
}

fn stored_credential(host: &str) -> Option<DockerCredential> {
    use CredentialRetrievalError::{
        ConfigNotFound, ConfigReadError, HelperFailure, NoCredentialConfigured,
    };
    let key = if host == "docker.io" { "https://index.docker.io/v1/" } else { host };
    match docker_credential::get_credential(key) {
        Ok(credential) => Some(credential),
        // Public images need none.
        Err(ConfigNotFound | ConfigReadError | NoCredentialConfigured) => None,
        // A helper says on its standard output that it has no credential.
        Err(HelperFailure { stdout, .. }) if stdout.contains("not found") => None,
        Err(error) => {
            tracing::warn!(%error, "going on without Docker's credential for {host}");
            None
        }
    }
}
