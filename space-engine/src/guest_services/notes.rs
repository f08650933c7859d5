//! Notes for a guest, over HTTP.

use std::convert::Infallible;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request, Response, StatusCode, body::Incoming, header, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use space_api::requests::{OnNote, PutNote, SearchNotes};
use space_core::{ErrorKind, Result, Transport};
use space_net::Outcome;

use crate::{
    notes::{MAX_TEXT, Notes, invalid},
    sandboxes::SandboxEntry,
};

const USAGE: &str = "use GET /notes?q=WORDS&notebook=N&tag=T&limit=20, or GET, PUT or DELETE \
                     /notes/NOTEBOOK/KEY. GET takes ?versions, and PUT ?tag=T&if_version=V";

pub(super) async fn serve(notes: &Notes, entry: &SandboxEntry, stream: impl Transport) {
    let service =
        service_fn(|request| async { Ok::<_, Infallible>(respond(notes, entry, request).await) });
    let mut server = hyper::server::conn::http1::Builder::new();
    // No keep-alive: an idle connection would use up one of the slots shared with the guest's Git.
    let _ = server
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

async fn respond(
    notes: &Notes,
    entry: &SandboxEntry,
    request: Request<Incoming>,
) -> Response<Full<Bytes>> {
    let action = format!("{} {}", request.method(), request.uri().path());
    let (status, body, outcome, reason) = match perform(notes, entry, request).await {
        Ok(body) => (StatusCode::OK, body, Outcome::Allowed, "its permissions allow it".into()),
        Err(error) => {
            let (status, outcome) = match error.kind() {
                ErrorKind::PermissionDenied => (StatusCode::FORBIDDEN, Outcome::Refused),
                ErrorKind::InvalidInput => (StatusCode::BAD_REQUEST, Outcome::Refused),
                ErrorKind::NotFound => (StatusCode::NOT_FOUND, Outcome::Failed),
                ErrorKind::Conflict => (StatusCode::CONFLICT, Outcome::Failed),
                _ => (StatusCode::INSUFFICIENT_STORAGE, Outcome::Failed),
            };
            (status, json!({ "error": error.message() }), outcome, error.message().to_owned())
        }
    };
    let _ = entry.gate.log(action, outcome, reason);
    let mut response = Response::new(Full::from(format!("{body}\n")));
    *response.status_mut() = status;
    let json = header::HeaderValue::from_static("application/json");
    response.headers_mut().insert(header::CONTENT_TYPE, json);
    response
}

async fn perform(notes: &Notes, entry: &SandboxEntry, request: Request<Incoming>) -> Result<Value> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_TEXT).collect().await;
    let body = body.map_err(|_| invalid("a note has at most 1 MiB, and must arrive whole"))?;
    let path = percent_encoding::percent_decode_str(head.uri.path()).decode_utf8();
    let path = path.map_err(|_| invalid("the path is not UTF-8"))?;
    let mut search = SearchNotes::default();
    let mut if_version = None;
    let mut versions = false;
    for (name, value) in form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()) {
        let no_number = |_| invalid(format!("{name} is not a number"));
        match &*name {
            "q" => search.text = value.into(),
            "tag" => search.tags.push(value.into()),
            "notebook" => search.notebooks.push(value.into()),
            "limit" => search.limit = Some(value.parse().map_err(no_number)?),
            "if_version" => if_version = Some(value.parse().map_err(no_number)?),
            "versions" => versions = true,
            _ => return Err(invalid(USAGE)),
        }
    }

    // The rights are read only now, because a body can take any time to arrive.
    let author = entry.state().record.holder().map_or(entry.id.to_string(), String::from);
    let client = notes.for_guest(entry.namespace.clone(), author, entry.gate.rights());
    let (notebook, key) = match path.splitn(4, '/').collect::<Vec<_>>()[..] {
        ["", "notes"] | ["", "notes", ""] if head.method == Method::GET => {
            return Ok(json!(client.search(search).await?));
        }
        ["", "notes", notebook, key] => (notebook, key.to_owned()),
        _ => return Err(invalid(USAGE)),
    };
    let note = OnNote { notebook: notebook.parse()?, key: key.clone() };
    Ok(match head.method {
        Method::GET if versions => json!(client.versions(note).await?),
        Method::GET => json!(client.get(note).await?),
        Method::DELETE => client.remove(note).await.map(|()| json!({}))?,
        Method::PUT | Method::POST => {
            let text = String::from_utf8(body.to_bytes().into());
            let text = text.map_err(|_| invalid("a note is UTF-8"))?;
            let request =
                PutNote { notebook: notebook.into(), key, text, tags: search.tags, if_version };
            json!({ "version": client.put(request).await? })
        }
        _ => return Err(invalid(USAGE)),
    })
}
