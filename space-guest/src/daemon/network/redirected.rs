//! Takes the connections that gVisor's NAT has redirected to one port.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, UdpSocket},
};

use socket2::{Domain, Protocol, SockRef, Socket, Type};
use space_guest::prepared::{OUTBOUND_PORT, RESOLVER};
use tokio::net::TcpStream;

/// The listener, and the resolver's socket.
pub(super) fn set_up() -> io::Result<(TcpListener, UdpSocket)> {
    let socket = |kind: Type, address: SocketAddr| {
        let socket = Socket::new(Domain::IPV4, kind.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into()).map(|()| socket)
    };
    let listener = socket(Type::STREAM, (Ipv4Addr::LOCALHOST, OUTBOUND_PORT).into())?;
    listener.listen(1024)?;
    Ok((listener.into(), socket(Type::DGRAM, (RESOLVER, 53).into())?.into()))
}

/// Where a connection was meant to go.
pub(super) fn destination(socket: &TcpStream) -> Option<SocketAddrV4> {
    SockRef::from(socket).original_dst_v4().ok()?.as_socket_ipv4()
}

/// Has a client learn that its connection has been reset, even if a restore has lost the state of NAT.
///
/// It is sent a segment out of sequence from `server`. Its answer to that is redirected, and finds no socket.
pub(super) fn prompt(client: SocketAddrV4, server: SocketAddrV4) -> io::Result<()> {
    const SYN_ACK: u8 = 0x12;
    let addresses = [server.ip().octets(), client.ip().octets()].concat();
    let mut segment = [server.port(), client.port()].map(u16::to_be_bytes).concat();
    segment.extend([0, 0, 0, 0, 0, 0, 0, 0, 5 << 4, SYN_ACK, 0xff, 0xff, 0, 0, 0, 0]);
    let summed = [&addresses[..], &[0, 6, 0, 20], &segment].concat();
    let sum: u32 = summed.as_chunks().0.iter().map(|it| u32::from(u16::from_be_bytes(*it))).sum();
    let sum = u16::try_from(0xffff - sum % 0xffff).map_err(io::Error::other)?;
    segment[16..18].copy_from_slice(&sum.to_be_bytes());
    let packet = [&[0x45, 0, 0, 40, 0, 0, 0, 0, 64, 6, 0, 0][..], &addresses, &segment].concat();
    let raw = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)))?;
    raw.send_to(&packet, &client.into()).map(drop)
}
