//! The HTTP API, as a client other than ours sees it, and servers that come and go.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};
use space_sandbox::{ErrorKind::*, Result, Runtime, Size};

use crate::{
    Adder, Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    process_of, serve, small_root, until,
};

#[apply(vm_test!)]
async fn plain_http_reaches_the_same_operations(fixture: Fixture) -> Result<()> {
    let socket = fixture.home.join("socket");
    let socket = socket.to_str().unwrap();
    assert_eq!(fs::metadata(socket)?.permissions().mode() & 0o777, 0o600);
    let curl = async |method: &str, path: &str, body: &str| {
        let mut curl = tokio::process::Command::new("curl");
        curl.args([
            "-s",
            "--noproxy",
            "*",
            "-w",
            "%{http_code}",
            "--unix-socket",
            socket,
            "-X",
            method,
            "-d",
            body,
        ]);
        let answer = String::from_utf8(
            curl.arg(format!("http://localhost/v1{path}")).output().await.unwrap().stdout,
        )
        .unwrap();
        let (body, status) = answer.split_once('\n').unwrap();
        (status.parse::<u16>().unwrap(), serde_json::from_str::<Value>(body).unwrap())
    };
    let (status, made) =
        curl("POST", "/sandboxes", r#"{"source": "debian", "idle": {"pause_after": "1h"}}"#).await;
    assert_eq!(
        (status, &made["durable"], &made["idle"]["pause_after"]),
        (200, &json!(true), &json!("1h"))
    );
    let path = format!("/sandboxes/{}", made["id"].as_str().unwrap());
    assert_eq!(curl("POST", &format!("{path}/pause"), "").await, (200, json!({})));
    assert_eq!(curl("GET", &path, "").await.1["state"], "paused");
    for (method, path, body, status, words) in [
        ("POST", "/sandboxes", r#"{"source": "debian", "nmae": "x"}"#, 400, "unknown field `nmae`"),
        ("PATCH", &path, r#"{"idle": {"nap_after": "1h"}}"#, 400, "unknown field `nap_after`"),
        ("POST", "/sandboxes", "[", 400, "no JSON object"),
        ("PATCH", &path, r#"{"resources": {"cpus": 2}}"#, 409, "only a stopped sandbox"),
        ("GET", "/sandboxes/..%2Fx", "", 400, "not a name"),
        ("GET", "/sandboxes/nobody", "", 404, "no sandbox nobody"),
        ("GET", "/nothing", "", 404, "no route GET /v1/nothing"),
    ] {
        let answer = curl(method, path, body).await;
        assert!(
            answer.0 == status && answer.1["error"]["message"].as_str().unwrap().contains(words),
            "{answer:?}"
        );
    }
    assert_eq!(curl("DELETE", &path, "").await.0, 200);
    Ok(())
}

#[apply(vm_test!)]
async fn handles_outlast_a_restart_of_the_server(_: Fixture) -> Result<()> {
    let outer = tempfile::tempdir()?;
    let home = outer.path().join("too long for the address of a socket ".repeat(4));
    assert_fails(builder(&home).connect().await, Unavailable, "no runtime answers");
    assert_fails(Runtime::connect("nonsense").await, InvalidInput, "unix:PATH");
    let url = serve(&builder(&home).open().await?)?;
    let client = Runtime::connect(&url).await?;
    let other = Runtime::connect(&url).await?;
    let sandbox =
        client.sandboxes().create(small_root()).memory(Size::mib(128)).name("box").await?;
    let mut adder = Adder::start(&sandbox).await?;
    // The input outlasts every handle.
    let input = vec![b'x'; 3_000_000];
    other
        .sandboxes()
        .get("box")
        .await?
        .shell("wc -c > /n; mv /n /count")
        .input(input)
        .detached(true)
        .spawn()
        .await?;
    assert_eq!(
        crate::sh(&sandbox, "until cat /count 2> /dev/null; do sleep 0.1; done").await?,
        "3000000"
    );
    let ephemeral = other.sandboxes().get("box").await?.fork().await?;
    let process = process_of(&ephemeral).await?;
    other.close().await?;
    assert!(!process.exists());
    assert_fails(ephemeral.pause().await, Interrupted, "closed");

    let mut events = client.events().await?;
    client.clone().shutdown().detach().await?;
    while futures::StreamExt::next(&mut events).await.is_some() {}
    let error = sandbox.pause().await.unwrap_err();
    assert!(matches!(error.kind(), Unavailable | Interrupted), "{error:?}");
    let server = builder(&home).open().await?;
    serve(&server)?;
    assert_eq!(adder.add(&sandbox, 42).await?, 42);
    let process = process_of(&sandbox.fork().await?).await?;
    until(|| !process.exists()).await;
    sandbox.remove().await?;
    server.close().await
}
