//! Approvals, rules on tools, and inspectors.

use std::{io::Write, time::Duration};

use futures::{StreamExt, future::join_all};
use space_core::{Inspection, Inspector};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    traffic::{websocket, websocket_is_forbidden},
    *,
};

fn asking() -> Policy {
    Policy::new().allow(API).ask(Rule::host(API).methods(["DELETE", "PUT"]))
}

#[tokio::test]
async fn a_request_is_held_shown_and_then_goes_on_or_not() {
    let rig = Rig::new(asking()).await;
    let answered = async |line, answer| {
        let answer = async {
            let (approval, sender) = rig.question().await;
            assert!(rig.origin.seen().is_empty() && rig.gate.is_busy());
            sender.send(answer).unwrap();
            approval
        };
        let outcome = tokio::join!(rig.fetch(request(line, &[], "why")), answer);
        rig.origin.seen();
        outcome
    };
    let (response, approval) = answered("DELETE /echo/1?force", Answer::Deny).await;
    expect(response, 403, "approval was denied");
    assert_eq!(
        (approval.attempt.to_string(), approval.body),
        ("DELETE https://api.example.test/echo/1?force".into(), Some("why".into()))
    );
    assert!(approval.rule.starts_with("ask rule 1") && rig.notes().is_empty());
    expect(answered("DELETE /echo/1", Answer::Approve).await.0, 200, "\n\nwhy");
    assert_eq!(rig.last().await.0, Outcome::Approved);
    expect(answered("DELETE /echo/1", Answer::Always).await.0, 200, "DELETE");
    expect(rig.fetch(request("DELETE /echo/2", &[], "")).await, 200, "DELETE");
    rig.origin.seen();
    expect(answered("PUT /echo/1", Answer::Deny).await.0, 403, "denied");
    expect(answered("DELETE /echo/1?_method=put", Answer::Deny).await.0, 403, "DELETE as PUT");
    rig.set(asking());
    expect(answered("DELETE /echo/2", Answer::Deny).await.0, 403, "denied");
}

#[tokio::test]
async fn a_wait_ends_with_its_time_its_client_or_its_rule() {
    let rig = Rig::new(asking()).await;
    let mut client = rig.connect(API, 80);
    client.write_all(b"PUT /echo HTTP/1.1\r\nHost: api.example.test\r\n\r\n").await.unwrap();
    let (_, mut sender) = rig.question().await;
    drop(client);
    sender.closed().await;

    for (policy, status) in [(Policy::new().allow(API), 200), (Policy::new(), 403)] {
        rig.set(asking());
        let change = async { (rig.question().await, rig.set(policy)) };
        assert_eq!(tokio::join!(rig.fetch(request("PUT /echo", &[], "")), change).0.0, status);
    }
    rig.set(asking());
    let one_more = async {
        let waiting = join_all((0..32).map(|_| rig.question())).await;
        expect(rig.fetch(request("PUT /echo", &[], "")).await, 429, "limit of 32");
        waiting.into_iter().for_each(|(_, sender)| sender.send(Answer::Approve).unwrap());
    };
    let (held, ()) =
        tokio::join!(join_all((0..32).map(|_| rig.fetch(request("PUT /echo", &[], "")))), one_more);
    assert!(held.iter().all(|(status, _)| *status == 200));
    rig.configure(|network| network.approval_timeout(Duration::from_millis(10))).await;
    expect(rig.fetch(request("PUT /echo", &[], "")).await, 403, "nobody approved it in 10ms");
}

#[tokio::test]
async fn another_protocol_is_asked_about_as_a_whole() {
    let rig = Rig::new(Policy::new().ask_unmatched()).await;
    let mut client = rig.connect(API, 8080);
    let mut heard = [0; 8];
    client.write_all(b"\x01\r\n").await.unwrap();
    let (approval, sender) = rig.question().await;
    assert_eq!(
        (approval.attempt.to_string(), rig.notes()),
        ("a connection to api.example.test:8080".into(), vec![])
    );
    sender.send(Answer::Approve).unwrap();
    client.read_exact(&mut heard).await.unwrap();
    assert_eq!(&heard, b"HTTP/1.1");
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn a_rule_can_name_the_tool_that_is_called() {
    let rig = Rig::new(
        Policy::new().allow(API).deny(Rule::host(API).paths(["/echo/mcp"]).tools(["delete_*"])),
    )
    .await;
    let call = |tool| {
        format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"{tool}"}}}}"#)
    };
    let post = async |headers: &[&str], body: Vec<u8>| {
        rig.fetch(request("POST /echo/mcp", headers, body)).await
    };
    expect(post(&[], call("list").into()).await, 200, &call("list"));
    assert_eq!(rig.audit().await[0].attempt.tools, ["list"]);
    expect(post(&[], call("delete_all").into()).await, 403, "tool \"delete_all\": deny rule 1");
    expect(
        post(&[], format!("[{},{}]", call("list"), call("delete_all")).into()).await,
        403,
        "deny rule 1",
    );
    expect(post(&["content-encoding: gzip"], gzip(&call("delete_all"))).await, 403, "deny rule 1");
    expect(
        post(&["content-encoding: lzw"], call("list").into()).await,
        400,
        "compression is unknown",
    );
    expect(post(&["content-encoding: gzip"], gzip(&" ".repeat(5 << 20))).await, 413, "over 4 MiB");
    expect(
        post(&[], format!("\u{feff}{}", call("delete_all")).into()).await,
        403,
        "not plain JSON",
    );
    expect(
        post(&["content-type: application/json; charset=utf-7"], call("+AGQ-elete_all").into())
            .await,
        400,
        "charset",
    );
    expect(post(&["content-encoding: gzip, gzip"], gzip("")).await, 400, "compression is unknown");
    assert_eq!(rig.origin.seen().len(), 1);
    let mut socket = websocket(&rig).await.unwrap();
    socket.next().await.unwrap().unwrap();
    expect(rig.fetch(request("POST /sink", &[], vec![b'{'; 5 << 20])).await, 200, "5242880");

    rig.set(Policy::new().allow(API).deny(Rule::host(API).tools(["delete_*"])));
    assert!(socket.next().await.unwrap().is_err());
    assert_eq!(rig.last().await.0, Outcome::Cut);
    rig.set(Policy::new().allow(Rule::host(API).tools(["list"])));
    expect(post(&[], br#"{"method":"initialize"}"#.into()).await, 200, "initialize");
    expect(post(&[], call("list").into()).await, 200, "list");
    expect(post(&[], call("other").into()).await, 403, "no rule");
    assert!(websocket_is_forbidden(&rig).await);
}

#[derive(Debug)]
struct OnlySelect;

#[async_trait]
impl Inspector for OnlySelect {
    async fn inspect(&self, request: &Inspection<'_>) -> space_core::Result<space_core::Ruling> {
        assert!(
            request.headers.contains(&("host", API.as_bytes())) && request.namespace == "default"
        );
        match request.body {
            b"" => Err(std::io::Error::other("the parser is away").into()),
            body if body.starts_with(b"SELECT") => Ok(space_core::Ruling::Allow),
            _ => Ok(space_core::Ruling::Refuse("only SELECT is permitted".into())),
        }
    }
}

#[tokio::test]
async fn an_inspector_sees_every_body_whatever_the_policy() {
    let hooks =
        Hooks { inspectors: vec![(Rule::host(API), Arc::new(OnlySelect))], ..Hooks::default() };
    let rig = Rig::with(Policy::new().allow(Rule::host("*").ports(1..=9999)), hooks).await;
    expect(rig.fetch(request("POST /echo", &[], "SELECT 1")).await, 200, "SELECT 1");
    expect(
        rig.fetch(request("POST /echo", &["content-encoding: gzip"], gzip("SELECT 1"))).await,
        200,
        "gzip",
    );
    expect(
        rig.fetch(request("POST /echo", &[], "DROP TABLE t")).await,
        403,
        "inspector refused it: only SELECT",
    );
    expect(rig.fetch(request("POST /echo", &[], "")).await, 403, "it failed");
    assert!(rig.last().await.1.contains("the parser is away"));
    expect(rig.fetch(request("POST https://b.example.test/echo", &[], "DROP")).await, 200, "DROP");
    assert!(websocket_is_forbidden(&rig).await);
    let mut other = rig.connect(API, 8080);
    other.write_all(b"\x01DROP\r\n").await.unwrap();
    assert_eq!(other.read(&mut [0]).await.unwrap(), 0);
    assert!(rig.last().await.1.contains("only HTTP passes"));

    let hooks = Hooks {
        inspectors: vec![(Rule::host("192.0.2.0/24"), Arc::new(OnlySelect))],
        ..Hooks::default()
    };
    let rig = Rig::with(Policy::new().allow(API), hooks).await;
    for url in ["http://api.example.test/echo", "/echo"] {
        expect(rig.fetch(request(&format!("POST {url}"), &[], "DROP")).await, 403, "only SELECT");
    }
}
