//! Bodies that have to be read or decompressed.

use std::{io, pin::Pin};

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::{HeaderMap, StatusCode, body::Incoming, header};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncReadExt, BufReader};

use super::Body;
use crate::{Gate, refusal::Refusal};

/// The largest body that can be judged, before and after it is decompressed.
pub(super) const MAX_JUDGED: usize = 4 << 20;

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

/// `None` if a compression is unknown. So are two, as what lies between them could be endless.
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

/// A server that honours another charset would read other words than we do.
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

/// Reads a request's body whole. Gives it to be sent, and its content if that can be had.
pub(super) async fn read(
    gate: &Gate,
    headers: &HeaderMap,
    body: Incoming,
) -> Result<(Body, Result<Bytes, Refusal>), Refusal> {
    let too_large = || {
        Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "its body has to be read to be judged, and is over 4 MiB",
        )
    };
    let unreadable = |cause: &dyn std::fmt::Display| {
        Refusal::new(
            StatusCode::BAD_REQUEST,
            format!("its body has to be read to be judged, and {cause}"),
        )
    };
    let room = gate.bodies.clone().acquire_owned().await;
    let collected = Limited::new(body, MAX_JUDGED).collect().await;
    let sent = collected
        .map_err(|error| {
            if error.is::<LengthLimitError>() { too_large() } else { unreadable(&"is cut short") }
        })?
        .to_bytes();
    let (codings, body) = (codings(headers), sent.clone());
    let content = async {
        if !is_utf8(headers) {
            return Err(unreadable(&"its charset is not UTF-8"));
        } else if codings.is_empty() {
            return Ok(body);
        }
        let reader = decompress(Box::pin(io::Cursor::new(body)), &codings);
        let (reader, mut content) =
            (reader.ok_or_else(|| unreadable(&"its compression is unknown"))?, Vec::new());
        match reader.take(MAX_JUDGED as u64 + 1).read_to_end(&mut content).await {
            Ok(..=MAX_JUDGED) => Ok(content.into()),
            Ok(_) => Err(too_large()),
            Err(_) => Err(unreadable(&"cannot be decompressed")),
        }
    };
    let content = content.await;
    Ok((holding(Full::new(sent).map_err(io::Error::other).boxed_unsync(), room), content))
}
