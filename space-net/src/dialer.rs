//! The resolver and the sockets that the gateway uses.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
};

use async_trait::async_trait;
use tokio::net::TcpStream;

/// The resolver and the sockets, which a test can replace.
#[async_trait]
pub trait Dialer: fmt::Debug + Send + Sync {
    /// The addresses of a name.
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>>;

    /// A connection.
    async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream>;
}

#[derive(Debug)]
pub(crate) struct System;

#[async_trait]
impl Dialer for System {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        Ok(tokio::net::lookup_host((name, 0)).await?.map(|address| address.ip()).collect())
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        TcpStream::connect(address).await
    }
}
