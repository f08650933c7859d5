//! What is carried arrives as it was sent, as it comes, and within limits.

use futures::{SinkExt, StreamExt, future::join_all};
use http_body_util::BodyExt;
use space_net::MAX_CONNECTIONS;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{self, Message, client::IntoClientRequest},
};

use crate::*;

pub(crate) async fn websocket(
    rig: &Rig,
) -> tungstenite::Result<WebSocketStream<impl space_core::Transport + use<>>> {
    let mut request = format!("wss://{API}/socket").into_client_request()?;
    request.headers_mut().insert("authorization", BEARER.parse().unwrap());
    let stream = secure(rig.connect(API, 443), API, &rig.roots(), "http/1.1").await.unwrap();
    Ok(tokio_tungstenite::client_async(request, stream).await?.0)
}

pub(crate) async fn websocket_is_forbidden(rig: &Rig) -> bool {
    matches!(websocket(rig).await, Err(tungstenite::Error::Http(refusal)) if refusal.status() == 403)
}

#[tokio::test]
async fn but_for_the_credential_the_bytes_are_the_same_both_ways() {
    let rig = Rig::new(Policy::new().allow(opened().port(81).secret("TOKEN").plain_http())).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    rig.internet.ports.lock().unwrap().push((81, listener.local_addr().unwrap()));
    rig.gate.bind("TOKEN", TOKEN.into()).unwrap();
    let sent = format!(
        "PATCH /a//b/../%7e?q=%2f&r HTTP/1.1\r\nzZ-First: é\r\nHOST: {API}:81\r\nAuthorization: {BEARER}\r\nX-Two: 1\r\nx-two: 2\r\n\
         Connection: keep-alive\r\nContent-Length: {}\r\n\r\n{BEARER}",
        BEARER.len()
    );
    let answer =
        "HTTP/1.1 299 Quite Fine\r\nsEt-Cookie: a\r\nSet-Cookie: b\r\nContent-Length: 2\r\n\r\nok";
    let mut client = rig.connect(API, 81);
    let mut server = None;
    for _ in 0..2 {
        client.write_all(sent.as_bytes()).await.unwrap();
        if server.is_none() {
            server = Some(listener.accept().await.unwrap().0);
        }
        let server = server.as_mut().unwrap();
        let expected = sent.replacen(BEARER, &format!("Bearer {TOKEN}"), 1);
        let mut got = vec![0; expected.len()];
        let mut back = vec![0; answer.len()];
        server.read_exact(&mut got).await.unwrap();
        server.write_all(answer.as_bytes()).await.unwrap();
        client.read_exact(&mut back).await.unwrap();
        assert_eq!(
            [got, back].map(|text| String::from_utf8(text).unwrap()),
            [expected, answer.into()]
        );
    }
}

#[tokio::test]
async fn each_version_of_http_reaches_each_kind_of_server() {
    let rig = Rig::new(Policy::new().allow(opened().ports(1..=9999))).await;
    for (port, is_h2, version) in [
        (443, true, "2.0"),
        (443, false, "1.1"),
        (8443, true, "1.1"),
        (80, true, "2.0"),
        (8080, false, "1.1"),
    ] {
        let mut client = rig.client(API, port, is_h2).await;
        for _ in 0..2 {
            let (status, text) = client
                .text(request("POST /echo?q", &["cookie: a=1", "cookie: b=2"], "body"))
                .await
                .unwrap();
            assert!(
                status == 200
                    && text.contains(&format!("/echo?q HTTP/{version}\n"))
                    && text.ends_with("\n\nbody"),
                "{text}"
            );
            assert_eq!(
                text.contains("host: api.example.test\ncookie: a=1; b=2\n"),
                port == 8443,
                "{text}"
            );
        }
    }
    // A stream that is open holds up no other request, even where the server has only HTTP/1.
    let mut client = rig.client(API, 8443, true).await;
    let _events = client.send(get("/events")).await.unwrap();
    expect(client.text(get("/echo")).await.unwrap(), 200, "GET");
    let upgrade = request("GET /echo", &["connection: upgrade", "upgrade: h2c"], "");
    let (status, text) = rig.fetch(upgrade).await;
    assert!(status == 200 && text.starts_with("GET ") && !text.contains("h2c"), "{text}");
}

#[tokio::test(flavor = "multi_thread")]
async fn events_websockets_and_large_bodies_stream() {
    let rig = Rig::new(Policy::new().allow(opened().secret("TOKEN"))).await;
    rig.gate.bind("TOKEN", TOKEN.into()).unwrap();
    let mut socket = websocket(&rig).await.unwrap();
    assert_eq!(
        socket.next().await.unwrap().unwrap(),
        format!("Bearer {}", "*".repeat(TOKEN.len())).into()
    );
    for message in
        [Message::from("ends as the token begins: sk"), "".into(), vec![b's'; 200_000].into()]
    {
        socket.send(message.clone()).await.unwrap();
        assert!(socket.next().await.unwrap().unwrap() == message);
    }
    for is_h2 in [false, true] {
        let mut client = rig.client(API, 443, is_h2).await;
        let upload = with_token("/private/sink").map(|_| space_origin::zeros(64 << 20));
        let (mut head, body) = upload.into_parts();
        head.method = hyper::Method::PUT;
        expect(client.text(Request::from_parts(head, body)).await.unwrap(), 200, "67108864");
        assert_eq!(client.text(with_token("/bytes/9000000")).await.unwrap().1.len(), 9_000_000);
    }
    let mut events = rig
        .client(API, 443, true)
        .await
        .send(with_token("/events"))
        .await
        .unwrap()
        .into_data_stream();
    for n in 0..3 {
        assert_eq!(events.next().await.unwrap().unwrap(), format!("data: {n}\n\n"));
        rig.origin.step();
    }
}

#[tokio::test]
async fn a_change_cuts_what_it_no_longer_permits_and_nothing_else() {
    for (rule, is_h2) in [(Rule::host(API), false), (opened(), false), (opened(), true)] {
        let rig = Rig::new(Policy::new().allow(rule.clone())).await;
        let mut idle = rig.client(API, 443, is_h2).await;
        let mut client = rig.client(API, 443, is_h2).await;
        expect(idle.text(get("/echo")).await.unwrap(), 200, "GET");
        let mut events = client.send(get("/events")).await.unwrap().into_data_stream();
        events.next().await.unwrap().unwrap();
        rig.set(Policy::new().allow(rule).allow("other.test"));
        rig.origin.step();
        assert_eq!(events.next().await.unwrap().unwrap(), "data: 1\n\n");
        rig.configure(|network| network.ceiling(Policy::new())).await;
        assert!(events.next().await.unwrap().is_err());
        assert_eq!(rig.last().await.0, Outcome::Cut);
        assert!(idle.text(get("/echo")).await.ok().is_none_or(|(status, _)| status == 403));
    }
    let rig = Rig::new(Policy::new().allow(opened())).await;
    let mut socket = websocket(&rig).await.unwrap();
    socket.next().await.unwrap().unwrap();
    rig.set(Policy::read_only());
    assert!(socket.next().await.unwrap().is_err());
    assert_eq!(rig.last().await.0, Outcome::Cut);
    assert!(websocket_is_forbidden(&rig).await);
}

#[tokio::test]
async fn connections_and_heads_are_limited() {
    let rig = Rig::new(Policy::new().allow(opened())).await;
    let header = |size| format!("x-large: {}", "x".repeat(size));
    assert_eq!(rig.fetch(request("GET /sink", &[&header(60_000)], "")).await.0, 200);
    assert_eq!(rig.fetch(request("GET /sink", &[&header(140_000)], "")).await.0, 431);
    expect(rig.fetch(get(&"/a".repeat(300))).await, 414, "256 segments");

    let rig = Rig::new(Policy::new().allow(opened())).await;
    let mut open = join_all((0..MAX_CONNECTIONS).map(|_| rig.client(API, 80, false))).await;
    assert_eq!(rig.connect(API, 80).read(&mut [0]).await.unwrap(), 0);
    assert_eq!(
        rig.last().await,
        (Outcome::Refused, "the sandbox is at its limit of 512 connections".into())
    );
    expect(open[0].text(get("/echo")).await.unwrap(), 200, "GET");
    drop(open);
    while rig.client(API, 80, false).await.text(get("/echo")).await.is_err() {}
}

#[tokio::test]
async fn what_cannot_be_logged_does_not_go_out() {
    let rig = Rig::new(Policy::new().allow(opened())).await;
    std::fs::write(rig.logs.path().join("default"), "a file in the way").unwrap();
    expect(rig.fetch(get("/echo")).await, 502, "the audit log cannot be written");
    assert_eq!(rig.origin.seen(), [""; 0]);
}
