//! Bodies that have to be read or decompressed.

use std::{io, pin::Pin};

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::{HeaderMap, StatusCode, body::Incoming, header};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncReadExt, BufReader};

use super::Body;
use crate::{Gate, refusal::Refusal};

/// The largest body that can be inspected, both before and after decompression.
pub(super) const MAX_INSPECTED_BODY: usize = 4 << 20;

pub(super) const CHUNK: usize = 64 << 10;

pub(super) type Reader = Pin<Box<dyn AsyncBufRead + Send>>;

/// A body that keeps `guard` for as long as it lasts.
pub(super) fn holding(body: Body, guard: impl Send + 'static) -> Body {
    body.map_err(move |error| (error, &guard).0).boxed_unsync()
}

/// The compressions of a body, in the order in which they were applied.
pub(super) fn codings(headers: &HeaderMap) -> Vec<String> {
    let values =
        [header::CONTENT_ENCODING, header::TRANSFER_ENCODING].map(|name| headers.get_all(name));
    let codings =
        values.iter().flatten().flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    let codings = codings.map(|coding| String::from_utf8_lossy(coding.trim_ascii()).to_lowercase());
    codings
        .filter(|coding| {
            !["", "identity", "chunked", "none", "utf-8", "aws-chunked"].contains(&&**coding)
        })
        .collect()
}

/// `None` for an unknown encoding, or for stacked ones, whose intermediate output could be unbounded.
pub(super) fn decompress(body: Reader, codings: &[String]) -> Option<Reader> {
    fn buffered(reader: impl AsyncRead + Send + 'static) -> Option<Reader> {
        Some(Box::pin(BufReader::with_capacity(CHUNK, reader)))
    }
    match &*codings.join(",") {
        "gzip" | "x-gzip" => {
            let mut decoder = GzipDecoder::new(body);
            decoder.multiple_members(true);
            buffered(decoder)
        }
        "zstd" => {
            let mut decoder = ZstdDecoder::new(body);
            decoder.multiple_members(true);
            buffered(decoder)
        }
        "deflate" => buffered(ZlibDecoder::new(body)),
        "br" => buffered(BrotliDecoder::new(body)),
        _ => None,
    }
}

/// Other charsets are rejected, because the server could decode the body differently from the gateway.
fn is_utf8(headers: &HeaderMap) -> bool {
    let kinds = headers
        .get_all(header::CONTENT_TYPE)
        .iter()
        .map(|it| String::from_utf8_lossy(it.as_bytes()).to_lowercase());
    kinds
        .collect::<Vec<_>>()
        .join(";")
        .split(';')
        .filter_map(|part| part.trim().strip_prefix("charset"))
        .all(|value| {
            ["utf-8", "utf8", "us-ascii", "iso-8859-1"]
                .contains(&value.trim_matches(['=', '"', ' ']))
        })
}

/// Buffers a request body. Returns the body to forward, and its decoded content or why decoding failed.
pub(super) async fn read(
    gate: &Gate,
    headers: &HeaderMap,
    body: Incoming,
) -> Result<(Body, Result<Bytes, Refusal>), Refusal> {
    let too_large = || {
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "its body must be inspected, but is over 4 MiB")
    };
    let unreadable = |cause: &dyn std::fmt::Display| {
        Refusal::new(StatusCode::BAD_REQUEST, format!("its body must be inspected, but {cause}"))
    };
    let room = gate.bodies.clone().acquire_owned().await;
    let collected = Limited::new(body, MAX_INSPECTED_BODY).collect().await;
    let sent = collected
        .map_err(|error| {
            if error.is::<LengthLimitError>() { too_large() } else { unreadable(&"is cut short") }
        })?
        .to_bytes();
    let codings = codings(headers);
    let body = sent.clone();
    let content = async {
        if !is_utf8(headers) {
            return Err(unreadable(&"its charset is not UTF-8"));
        } else if codings.is_empty() {
            return Ok(body);
        }
        let reader = decompress(Box::pin(io::Cursor::new(body)), &codings);
        let reader = reader.ok_or_else(|| unreadable(&"its compression is unknown"))?;
        let mut content = Vec::new();
        match reader.take(MAX_INSPECTED_BODY as u64 + 1).read_to_end(&mut content).await {
            Ok(..=MAX_INSPECTED_BODY) => Ok(content.into()),
            Ok(_) => Err(too_large()),
            Err(_) => Err(unreadable(&"cannot be decompressed")),
        }
    };
    let content = content.await;
    Ok((holding(Full::new(sent).map_err(io::Error::other).boxed_unsync(), room), content))
}
