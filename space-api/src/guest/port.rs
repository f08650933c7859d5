//! Connections to a guest's ports.

use space_core::Result;
use space_protocol::message::{Reply, Request};

use super::call::{Call, Guest, read_through, write_through};

/// A TCP connection to a port of a sandbox.
#[derive(Debug)]
pub struct PortStream(Call);

read_through!(PortStream.0);
write_through!(PortStream.0);

/// Connects to a TCP port on the guest's loopback.
pub async fn connect(guest: &Guest, port: u16) -> Result<PortStream> {
    let mut call = guest.call(&Request::Connect(port)).await?;
    call.expect(Reply::Ready).await.map(|()| PortStream(call))
}
