//! What a stream carries: `lane: u8, length: u32, body`.
//!
//! Lane 0 holds a message in CBOR, which names its fields, so that either side can gain optional
//! ones. The other lanes hold raw bytes. Nothing past a packet is read, so a call can go on as a
//! plain byte stream.

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::channel::Payload;

/// The most that one packet holds: twice what Linux allows for arguments and environment.
pub const MAX_PACKET: usize = 4 << 20;

/// How much data to put in a packet, so that it fits one frame.
pub const CHUNK: usize = 64 << 10;

const HEADER: usize = 5;

/// Which of a call's byte streams some data belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lane {
    /// Standard output, or a file's content.
    Main = 1,
    /// Standard error.
    Stderr = 2,
}

/// A message of type `M`, or raw bytes.
#[derive(Debug, PartialEq)]
pub enum Packet<M> {
    /// A request or a reply.
    Message(M),
    /// Raw bytes.
    Data(Lane, Bytes),
}

/// Sends a message.
pub async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    let mut packet = vec![0; HEADER];
    ciborium::into_writer(message, &mut packet).map_err(io::Error::other)?;
    let header = header(0, packet.len() - HEADER)?;
    packet[..HEADER].copy_from_slice(&header);
    stream.write_all(&packet).await
}

/// Sends raw bytes.
pub async fn send_data(
    stream: &mut (impl AsyncWrite + Unpin),
    lane: Lane,
    data: &[u8],
) -> io::Result<()> {
    stream.write_all(&header(lane as u8, data.len())?).await?;
    stream.write_all(data).await
}

/// Makes a packet of the raw bytes that `fill` adds, unless it adds none. Sending that copies nothing.
pub fn prepare_data(
    lane: Lane,
    fill: impl FnOnce(&mut dyn BufMut) -> io::Result<()>,
) -> io::Result<Option<Payload>> {
    let mut packet = Payload::default();
    packet.room().put_bytes(0, HEADER);
    fill(&mut packet.room())?;
    let (start, data) = packet.data().split_at_mut(HEADER);
    start.copy_from_slice(&header(lane as u8, data.len())?);
    Ok((!data.is_empty()).then_some(packet))
}

/// Receives a packet. Dropping the future may lose a part of one.
pub async fn receive<M: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<Packet<M>> {
    let lane = stream.read_u8().await?;
    let length = stream.read_u32_le().await? as usize;
    check_length(length, io::ErrorKind::InvalidData)?;
    let mut body = BytesMut::with_capacity(length).limit(length);
    while body.has_remaining_mut() {
        if stream.read_buf(&mut body).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let body = body.into_inner().freeze();
    let invalid = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
    match lane {
        0 => ciborium::from_reader(&body[..])
            .map(Packet::Message)
            .map_err(|error| invalid(format!("a message is not understood: {error}"))),
        1 => Ok(Packet::Data(Lane::Main, body)),
        2 => Ok(Packet::Data(Lane::Stderr, body)),
        _ => Err(invalid(format!("lane {lane} is unknown"))),
    }
}

fn header(lane: u8, length: usize) -> io::Result<[u8; HEADER]> {
    check_length(length, io::ErrorKind::InvalidInput)?;
    let [a, b, c, d, ..] = length.to_le_bytes();
    Ok([lane, a, b, c, d])
}

fn check_length(length: usize, kind: io::ErrorKind) -> io::Result<()> {
    if length > MAX_PACKET {
        let message = format!("a message of {length} bytes is over the limit of {MAX_PACKET}");
        return Err(io::Error::new(kind, message));
    }
    Ok(())
}
