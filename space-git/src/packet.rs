//! Git's framing: four hexadecimal digits that give the length, themselves included.

use space_core::{Error, ErrorKind, Result};
use tokio::io::{AsyncRead, AsyncReadExt};

pub(crate) const FLUSH: &[u8] = b"0000";
const MAX_DATA: usize = 65_515;

/// The bands that share a stream.
#[derive(Clone, Copy)]
pub(crate) enum Band {
    Data = 1,
    /// The client prints this.
    Progress = 2,
}

/// The next packet, without its line break. `None` is a flush.
pub(crate) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> Result<Option<String>> {
    let mut digits = [0; 4];
    stream.read_exact(&mut digits).await?;
    let length = str::from_utf8(&digits).ok().and_then(|it| usize::from_str_radix(it, 16).ok());
    let mut data = match length {
        Some(0) => return Ok(None),
        Some(length @ 4..) => vec![0; length - 4],
        _ => return Err(malformed()),
    };
    stream.read_exact(&mut data).await?;
    data.pop_if(|last| *last == b'\n');
    String::from_utf8(data).map(Some).map_err(|_| malformed())
}

pub(crate) fn malformed() -> Error {
    Error::new(ErrorKind::InvalidInput, "that is not Git's protocol")
}

/// Adds one line, cut to what a packet holds.
pub(crate) fn line(to: &mut Vec<u8>, text: &str) {
    let text = text[..text.floor_char_boundary(MAX_DATA)].replace('\n', " ");
    to.extend(format!("{:04x}{text}\n", text.len() + 5).bytes());
}

pub(crate) fn band(to: &mut Vec<u8>, band: Band, data: &[u8]) {
    for chunk in data.chunks(MAX_DATA) {
        to.extend(format!("{:04x}", chunk.len() + 5).bytes().chain([band as u8]));
        to.extend(chunk);
    }
}
