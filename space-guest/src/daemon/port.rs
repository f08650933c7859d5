//! Connections from the host to the guest's TCP ports.

use std::net::{Ipv4Addr, Ipv6Addr};

use space_protocol::{message::Reply, packet::CHUNK};
use tokio::net::TcpStream;

use crate::call::Call;

pub(crate) async fn connect(mut call: Call, port: u16) {
    let connected = match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        Err(error) => TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.or(Err(error)),
        connected => connected,
    };
    let mut socket = match connected {
        Ok(socket) => socket,
        Err(error) => return call.conclude(Err(error.into())).await,
    };
    if socket.set_nodelay(true).is_ok() && call.reply(Reply::Ready).await.is_ok() {
        let _ =
            tokio::io::copy_bidirectional_with_sizes(&mut call.0, &mut socket, CHUNK, CHUNK).await;
    }
}
