//! A TCP connection to a port of a sandbox, in any protocol.

use axum::{http::StatusCode, response::IntoResponse};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::route;
use crate::{
    call::{Answer, Call, invalid},
    route::{About, Route},
};

pub(super) fn routes() -> Vec<Route> {
    let about = "With `Upgrade: tcp`, becomes a connection to a port of a sandbox.";
    let about = About::other("ConnectToPort", about, "application/octet-stream");
    vec![route("GET", "/tcp/{port}", connect, about).endless()]
}

async fn connect(mut call: Call) -> Answer {
    let sandbox = call.sandbox().await?;
    let port = call.part("port").parse().map_err(|_| invalid("a port is a number up to 65535"))?;
    let upgrade = call.head.extensions.remove::<OnUpgrade>();
    let upgrade = upgrade.filter(|_| call.header("upgrade") == Some("tcp"));
    let upgrade = upgrade.ok_or_else(|| invalid("the request needs `Upgrade: tcp`"))?;
    let mut guest = sandbox.connect(port).await?;
    let relay = async move {
        let mut client = TokioIo::new(upgrade.await.ok()?);
        tokio::io::copy_bidirectional(&mut client, &mut guest).await.ok()
    };
    tokio::spawn(async move {
        tokio::select! {
            _ = relay => {}
            () = call.served.lapsed() => {}
        }
    });
    let headers = [("connection", "upgrade"), ("upgrade", "tcp")];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}
