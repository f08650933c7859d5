//! Files that people type.

use serde::de::DeserializeOwned;

use crate::{Error, ErrorKind, Result};

const MAX_FILE: usize = 4 << 20;

/// Reads TOML. An error has the line and the cause, and never the line's text, which may be secret.
pub fn from_toml<T: DeserializeOwned>(content: &[u8]) -> Result<T> {
    let invalid = |message: String| Error::new(ErrorKind::InvalidInput, message);
    let line = |at: usize| content.iter().take(at).filter(|byte| **byte == b'\n').count() + 1;
    if content.len() > MAX_FILE {
        return Err(invalid("it is over the limit of 4 MiB".into()));
    } else if content.iter().take(4).any(|byte| *byte == 0) {
        return Err(invalid("it is UTF-16, or no text".into()).with_remedy("save it as UTF-8"));
    }
    let text = str::from_utf8(content).map_err(|error| {
        invalid(format!("line {}: it is not UTF-8", line(error.valid_up_to())))
            .with_remedy("save it as UTF-8")
    })?;
    toml::from_str(text).map_err(|error| {
        let line = line(error.span().map_or(0, |span| span.start));
        invalid(format!("line {line}: {}", error.message().trim_end()))
    })
}
