//! Masks the secrets in an HTTP response.

use std::io;

use futures::{StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::{
    HeaderMap, Response,
    body::{Body as _, Frame, Incoming},
    ext::ReasonPhrase,
    header::{self, HeaderValue},
};
use tokio_util::io::{ReaderStream, StreamReader};

use super::{Body, body};
use crate::{
    masks::{Masker, Messages},
    refusal::Refusal,
};

/// Keeps a server from compressing messages inside a body, where they could not be masked.
pub(super) fn prepare(request: &mut HeaderMap) {
    request.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    if let Some(accepted) = request.get_mut("grpc-accept-encoding") {
        *accepted = HeaderValue::from_static("identity");
    }
}

/// Masks a response's headers and body. A compressed body is forwarded decompressed.
pub(super) fn response(
    response: Response<Incoming>,
    masker: Option<Masker>,
) -> Result<Response<Body>, Refusal> {
    let (mut head, body) = response.into_parts();
    let body = body.map_err(io::Error::other).boxed_unsync();
    let Some(mut masker) = masker else { return Ok(Response::from_parts(head, body)) };
    let codings = body::codings(&head.headers);
    masker.headers(&mut head.headers);
    if let Some(Ok(phrase)) = head
        .extensions
        .remove::<ReasonPhrase>()
        .map(|it| ReasonPhrase::try_from(masker.whole(it.as_bytes())))
    {
        head.extensions.insert(phrase);
    }
    let is_grpc = head
        .headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
    let mut grpc = is_grpc.then(Messages::default);
    let frames = if body.is_end_stream() {
        return Ok(Response::from_parts(head, body));
    } else if head.headers.get("grpc-encoding").is_some_and(|it| it != "identity")
        || head.status == 206 && !codings.is_empty()
    {
        return Err(Refusal::failed(
            "the response could hold a secret, and is compressed gRPC, or a range of something compressed",
        ));
    } else if codings.is_empty() {
        StreamExt::boxed(BodyStream::new(body))
    } else {
        let plain =
            body::decompress(Box::pin(StreamReader::new(body.into_data_stream())), &codings);
        let plain = plain.ok_or_else(|| {
            Refusal::failed(
                "the response could hold a secret, and is not in gzip, deflate, br or zstd",
            )
        })?;
        let is_outdated = |name: &str| {
            matches!(
                name,
                "content-encoding"
                    | "content-length"
                    | "transfer-encoding"
                    | "content-md5"
                    | "x-goog-hash"
            ) || name.ends_with("digest")
                || name.starts_with("x-amz-checksum-")
        };
        for name in head
            .headers
            .keys()
            .filter(|name| is_outdated(name.as_str()))
            .cloned()
            .collect::<Vec<_>>()
        {
            head.headers.remove(name);
        }
        ReaderStream::with_capacity(plain, body::CHUNK).map_ok(Frame::data).boxed()
    };
    let frames = frames.map_ok(Some).chain(stream::iter([Ok(None)]));
    let frames = frames
        .map_ok(move |frame| stream::iter(masker.frames(frame, &mut grpc).map(Ok)))
        .try_flatten();
    Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
}
