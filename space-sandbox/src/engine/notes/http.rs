//! Notes for a guest, over HTTP.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request, Response, StatusCode, body::Incoming, header, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use space_core::{ErrorKind, NoteStore, Result, Transport};
use space_net::Outcome;

use super::{MAX_TEXT, Reader, VERSIONS, invalid};
use crate::{
    api::requests::{OnNote, PutNote, SearchNotes},
    engine::cell::Cell,
};

const USAGE: &str = "use GET /notes?q=WORDS&notebook=N&tag=T&limit=20, or GET, PUT or DELETE \
                     /notes/NOTEBOOK/KEY. GET takes ?versions, and PUT ?tag=T&if_version=V";

pub(in crate::engine) async fn serve(
    memory: Arc<dyn NoteStore>,
    cell: Arc<Cell>,
    stream: impl Transport,
) {
    let service = service_fn(|request| {
        let (memory, cell) = (memory.clone(), cell.clone());
        async move { Ok::<_, Infallible>(respond(memory, &cell, request).await) }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    // An idle connection would take the room of the guest's Git.
    let _ = server
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

async fn respond(
    memory: Arc<dyn NoteStore>,
    cell: &Cell,
    request: Request<Incoming>,
) -> Response<Full<Bytes>> {
    let action = format!("{} {}", request.method(), request.uri().path());
    let (status, body, outcome, reason) = match perform(memory, cell, request).await {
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
    let _ = cell.gate.log(action, outcome, reason);
    let mut response = Response::new(Full::from(format!("{body}\n")));
    *response.status_mut() = status;
    let json = header::HeaderValue::from_static("application/json");
    response.headers_mut().insert(header::CONTENT_TYPE, json);
    response
}

async fn perform(
    memory: Arc<dyn NoteStore>,
    cell: &Cell,
    request: Request<Incoming>,
) -> Result<Value> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_TEXT).collect().await;
    let body = body.map_err(|_| invalid("a note has at most 1 MiB, and must arrive whole"))?;
    let path = percent_encoding::percent_decode_str(head.uri.path()).decode_utf8();
    let path = path.map_err(|_| invalid("the path is not UTF-8"))?;
    let (mut search, mut if_version, mut versions) = (SearchNotes::default(), None, false);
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

    // Only now, as a body can take any time to come.
    let author = cell.live().record.holder().map_or(cell.id.to_string(), String::from);
    let (namespace, rights) = (cell.namespace.clone(), Some(cell.gate.rights()));
    let reader = Reader { memory, namespace, author: Some(author), rights };
    let (notebook, key) = match path.splitn(4, '/').collect::<Vec<_>>()[..] {
        ["", "notes"] | ["", "notes", ""] if head.method == Method::GET => {
            return Ok(json!(reader.search(search).await?));
        }
        ["", "notes", notebook, key] => (notebook, key.to_owned()),
        _ => return Err(invalid(USAGE)),
    };
    let note = OnNote { notebook: notebook.parse()?, key: key.clone() };
    Ok(match head.method {
        Method::GET if versions => json!(reader.read(note, VERSIONS).await?),
        Method::GET => json!(reader.get(note).await?),
        Method::DELETE => reader.remove(note).await.map(|()| json!({}))?,
        Method::PUT | Method::POST => {
            let text = String::from_utf8(body.to_bytes().into());
            let text = text.map_err(|_| invalid("a note is UTF-8"))?;
            let request =
                PutNote { notebook: notebook.into(), key, text, tags: search.tags, if_version };
            json!({ "version": reader.put(request).await? })
        }
        _ => return Err(invalid(USAGE)),
    })
}
