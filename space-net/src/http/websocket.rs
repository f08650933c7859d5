//! WebSocket, the only allowed HTTP upgrade. Any other would hide later requests from the gateway.

use std::{io, sync::Arc};

use bytes::{BufMut, BytesMut};
use hyper::{HeaderMap, header, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, copy_buf, split};
use tokio_util::io::InspectReader;

use super::body::CHUNK;
use crate::{Gate, Masker, permit::Permit};

const FINAL: u8 = 0x80;
const CONTROL: u8 = 0x08;

/// Strips any `Upgrade` header other than WebSocket. Returns whether a WebSocket is requested.
pub(super) fn keep_only(headers: &mut HeaderMap) -> bool {
    let offers: Vec<_> = headers.get_all(header::UPGRADE).iter().collect();
    let is_offered =
        matches!(offers[..], [offer] if offer.as_bytes().eq_ignore_ascii_case(b"websocket"));
    if !is_offered {
        headers.remove(header::UPGRADE);
    }
    is_offered
}

pub(super) async fn bridge(
    client: OnUpgrade,
    server: OnUpgrade,
    masker: Option<Masker>,
    gate: Arc<Gate>,
    _permit: Arc<Permit>,
) {
    let Ok(ends) = tokio::try_join!(client, server) else { return };
    let [(from_client, mut to_client), (from_server, mut to_server)] =
        <[_; 2]>::from(ends).map(|end| {
            let (reader, writer) = split(TokioIo::new(end));
            (BufReader::with_capacity(CHUNK, InspectReader::new(reader, |_| gate.touch())), writer)
        });
    let out = async {
        copy_buf(&mut { from_client }, &mut to_server).await?;
        to_server.shutdown().await
    };
    let back = async {
        match masker {
            None => copy_buf(&mut { from_server }, &mut to_client).await.map(drop)?,
            Some(masker) => mask(from_server, &mut to_client, masker).await?,
        }
        to_client.shutdown().await
    };
    let _ = tokio::try_join!(out, back);
}

/// Passes a server's frames on. A message may be cut into other fragments, which RFC 6455 allows
/// where there is no extension.
async fn mask(
    mut server: impl AsyncRead + Unpin,
    mut client: impl AsyncWrite + Unpin,
    mut message: Masker,
) -> io::Result<()> {
    let mut first = [0];
    while server.read(&mut first).await? > 0 {
        let mut left = match server.read_u8().await? {
            length @ ..126 if first[0] & 0x70 == 0 => length.into(),
            126 if first[0] & 0x78 == 0 => server.read_u16().await?.into(),
            127 if first[0] & 0x78 == 0 => server.read_u64().await?,
            _ => {
                return Err(io::Error::other(
                    "a frame is compressed, masked, or too long for its kind",
                ));
            }
        };
        let mut opcode = first[0] & !FINAL;
        loop {
            let mut data =
                BytesMut::zeroed(usize::try_from(left).map_or(CHUNK, |left| left.min(CHUNK)));
            left -= server.read_exact(&mut data).await? as u64;
            let is_last = left == 0 && first[0] & FINAL != 0;
            let data = if opcode & CONTROL == 0 {
                message.push(data.freeze(), is_last)
            } else {
                message.whole(&data)
            };
            let mut frame = vec![opcode | if is_last { FINAL } else { 0 }];
            match (u8::try_from(data.len()), u16::try_from(data.len())) {
                (Ok(length @ ..126), _) => frame.put_u8(length),
                (_, Ok(length)) => frame.extend([126].into_iter().chain(length.to_be_bytes())),
                _ => frame.extend([127].into_iter().chain((data.len() as u64).to_be_bytes())),
            }
            frame.put(data);
            client.write_all(&frame).await?;
            opcode = 0;
            if left == 0 {
                break client.flush().await?;
            }
        }
    }
    Ok(())
}
