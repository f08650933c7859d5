//! The ways in which a server may read the path of a request.

use percent_encoding::percent_decode;

/// Decoded, and with no empty one.
pub(super) type Segments = Vec<Vec<u8>>;

#[derive(Clone, Debug)]
pub(super) struct Path {
    pub(super) normal: Segments,
    /// As a lenient server reads it: decoded twice before it is split, with `\` for `/`, and with
    /// what follows `;` dropped.
    pub(super) lenient: Segments,
    /// As a server reads it that gives `..` no meaning.
    pub(super) literal: Segments,
    /// Whether it has a `..` beside something that servers split differently, and so may lead anywhere.
    pub(super) is_ambiguous: bool,
}

fn decode(text: &[u8]) -> Vec<u8> {
    percent_decode(text).collect()
}

fn resolve(segments: impl IntoIterator<Item = Vec<u8>>) -> Segments {
    let mut path = Vec::new();
    for segment in segments {
        match &segment[..] {
            b"." => {}
            b".." => _ = path.pop(),
            _ => path.push(segment),
        }
    }
    path.retain(|segment| !segment.is_empty());
    path
}

pub(super) fn normal(path: &str) -> Segments {
    resolve(path.split('/').map(|segment| decode(segment.as_bytes())))
}

impl Path {
    pub(super) fn new(path: &str) -> Self {
        let decoded = decode(&decode(path.as_bytes()));
        let parts = decoded.split(|byte| b"/\\".contains(byte));
        let parts = parts.filter_map(|part| part.split(|byte| b";\0".contains(byte)).next());
        let literal: Segments = parts.filter(|part| !part.is_empty()).map(Vec::from).collect();
        let lower = path.to_ascii_lowercase();
        let is_disputed = ["//", "\\", ";", "%2e", "%2f", "%5c", "%3b", "%25", "%00"]
            .iter()
            .any(|it| lower.contains(it));
        let is_ambiguous = is_disputed && literal.iter().any(|segment| segment == b"..");
        Self { normal: normal(path), lenient: resolve(literal.clone()), literal, is_ambiguous }
    }
}
