use std::net::Ipv4Addr;

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};

use super::{Dialogue, Subject, assert_fails, noise};
use crate::{ErrorKind, Result};

/// Answers once the client has finished, so it needs each direction to close on its own.
const SERVER: &str = r#"python3 -uSc '
import select, socket
servers = [socket.create_server(("127.0.0.1", 4000)), socket.create_server(("::1", 6000), family=socket.AF_INET6)]
print("up")
while True:
    with select.select(servers, [], [])[0][0].accept()[0] as client:
        client.sendall(client.makefile("rb").read()[::-1])
'"#;

async fn ask(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
    let question = noise(1 << 20);
    let mut answer = Vec::new();
    stream.write_all(&question).await?;
    stream.shutdown().await?;
    stream.read_to_end(&mut answer).await?;
    assert!(answer.iter().rev().eq(&question));
    Ok(())
}

pub(super) async fn a_port_is_reached_directly_and_through_a_forward(
    subject: Subject,
) -> Result<()> {
    let sandbox = subject.sandbox().await?;
    assert_fails(
        sandbox.connect(4000).await,
        ErrorKind::Unavailable,
        "port 4000: Connection refused",
    );
    assert_eq!(Dialogue::start(&sandbox, SERVER).await?.say("").await?, "up");
    ask(sandbox.connect(6000).await?).await?;

    let forward = sandbox.forward((Ipv4Addr::LOCALHOST, 0), 4000).await?;
    assert_fails(
        sandbox.forward(forward.local_addr(), 1).await,
        ErrorKind::AlreadyExists,
        "cannot listen",
    );
    sandbox.pause().await?;
    ask(TcpStream::connect(forward.local_addr()).await?).await
}
