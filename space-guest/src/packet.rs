//! What a stream carries: `lane: u8, length: u32, body`.
//!
//! Lane 0 holds a message in CBOR, which names its fields, so that either side can gain optional
//! ones. The other lanes hold raw bytes.

use std::{io, marker::PhantomData};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio_util::codec::{Decoder, Encoder, Framed};

/// The most that one packet holds: twice what Linux allows for arguments and environment.
pub const MAX_PACKET: usize = 4 << 20;

/// How much data to put in a packet, so that it fits one frame.
pub const CHUNK: usize = (64 << 10) - HEADER;

const HEADER: usize = 5;

/// Which of a call's byte streams some data belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lane {
    /// Standard input or output, or a file's content.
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

/// A stream on which messages of type `S` are sent and those of type `R` are received.
pub type Packets<T, S, R> = Framed<T, Codec<S, R>>;

/// Frames `stream`.
pub fn packets<T, S, R>(stream: T) -> Packets<T, S, R> {
    Framed::with_capacity(stream, Codec(PhantomData), 1024)
}

/// Encodes `Packet<S>` and decodes `Packet<R>`.
#[derive(Debug)]
pub struct Codec<S, R>(PhantomData<fn(S) -> R>);

impl<S: Serialize, R> Encoder<Packet<S>> for Codec<S, R> {
    type Error = io::Error;

    fn encode(&mut self, packet: Packet<S>, out: &mut BytesMut) -> io::Result<()> {
        let (lane, body) = match packet {
            Packet::Data(lane, data) => (lane as u8, data),
            Packet::Message(message) => {
                let mut body = Vec::new();
                ciborium::into_writer(&message, &mut body).map_err(io::Error::other)?;
                (0, body.into())
            }
        };
        check_length(body.len(), io::ErrorKind::InvalidInput)?;
        out.reserve(HEADER + body.len());
        out.put_u8(lane);
        out.put_uint_le(body.len() as u64, 4);
        out.put_slice(&body);
        Ok(())
    }
}

impl<S, R: DeserializeOwned> Decoder for Codec<S, R> {
    type Item = Packet<R>;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Packet<R>>> {
        let Some(mut header) = input.get(..HEADER) else { return Ok(None) };
        let (lane, length) = (header.get_u8(), header.get_u32_le() as usize);
        check_length(length, io::ErrorKind::InvalidData)?;
        if input.len() < HEADER + length {
            input.reserve(HEADER + length - input.len());
            return Ok(None);
        }
        input.advance(HEADER);
        let body = input.split_to(length).freeze();
        let invalid = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
        Ok(Some(match lane {
            0 => Packet::Message(
                ciborium::from_reader(&body[..])
                    .map_err(|error| invalid(format!("a message is not understood: {error}")))?,
            ),
            1 => Packet::Data(Lane::Main, body),
            2 => Packet::Data(Lane::Stderr, body),
            _ => return Err(invalid(format!("lane {lane} is unknown"))),
        }))
    }
}

fn check_length(length: usize, kind: io::ErrorKind) -> io::Result<()> {
    if length > MAX_PACKET {
        let message = format!("a message of {length} bytes is over the limit of {MAX_PACKET}");
        return Err(io::Error::new(kind, message));
    }
    Ok(())
}
