//! Where a secret goes, for how long, and that it does not come back.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use base64::prelude::*;
use futures::StreamExt;
use http_body_util::BodyExt;
use space_core::{Credentials, Error, ErrorKind, Secret, SecretRequest};
use space_net::{Grant, SecretSource};

use crate::*;

async fn rig(rule: Rule) -> Rig {
    let rig = Rig::new(Policy::new().allow("*.example.test").allow(rule)).await;
    rig.gate.bind("TOKEN", TOKEN.into()).unwrap();
    rig
}

#[tokio::test]
async fn it_is_swapped_in_headers_on_what_its_rule_matches_and_nowhere_else() {
    let rig = rig(Rule::host(API).paths(["/echo/v1/**"]).secret("TOKEN")).await;
    let sent = async |request| {
        assert_eq!(rig.fetch(request).await.0, 200);
        rig.origin.seen().pop().unwrap()
    };
    let placeholder = &BEARER[7..];
    let both = sent(request(
        &format!("POST /echo/v1/{placeholder}?{placeholder}"),
        &[&format!("x-key: <{placeholder}{placeholder}>")],
        placeholder,
    ))
    .await;
    assert!(
        both.contains(&format!("x-key: <{TOKEN}{TOKEN}>"))
            && both.matches(placeholder).count() == 3,
        "{both}"
    );
    assert_eq!(rig.audit().await[0].secrets, ["TOKEN"]);
    let basic = |password| BASE64_STANDARD.encode(format!("me:{password}"));
    assert!(
        sent(request(
            "GET /echo/v1",
            &[&format!("authorization: basic {}", basic(placeholder))],
            ""
        ))
        .await
        .contains(&basic(TOKEN))
    );
    for url in [
        "/echo/v2",
        "/echo/v1/../v2",
        "http://api.example.test/echo/v1",
        "https://b.example.test/echo/v1",
    ] {
        assert!(sent(with_token(url)).await.contains(BEARER), "{url}");
    }
    assert!(
        sent(request("GET /echo/v1", &[&format!("user-agent: {BEARER}")], ""))
            .await
            .contains(BEARER)
    );
    assert!(!sent(get("/echo/v1")).await.contains("authorization"));
    rig.set(Policy::new().allow(opened().secret("TOKEN").always("Authorization: Bearer {secret}")));
    assert!(sent(get("/private/echo")).await.contains(TOKEN));
    expect(rig.fetch(get("http://api.example.test/private/echo")).await, 401, "who?");
    let shown = format!("{:?} {:?}", rig.audit().await, rig.gate);
    assert!(shown.contains("\"TOKEN\"") && !shown.contains(TOKEN));
}

#[tokio::test]
async fn an_echo_is_masked_however_it_is_compressed() {
    let rig = rig(opened().secret("TOKEN")).await;
    let masked = format!("Bearer {}", "*".repeat(TOKEN.len()));
    for is_h2 in [false, true] {
        let mut client = rig.client(API, 443, is_h2).await;
        assert_eq!(client.send(with_token("/echo")).await.unwrap().headers()["x-echo"], masked);
        let mut client = rig.client(API, 443, is_h2).await;
        for path in ["echo", "packed/gzip", "packed/deflate", "packed/br", "packed/zstd"] {
            expect(
                client.text(with_token(&format!("/private/{path}"))).await.unwrap(),
                200,
                &masked,
            );
        }
        expect(
            client.text(with_token("/packed/unheard-of")).await.unwrap(),
            502,
            "could hold a secret",
        );
    }
    // A server may keep it, and show it to a later request.
    std::fs::write(rig.origin.directory().join("log"), format!("Bearer {TOKEN}")).unwrap();
    expect(rig.fetch(get("/files/log")).await, 200, &masked);
    let basic = BASE64_STANDARD.encode(format!("me:{}", &BEARER[7..]));
    expect(
        rig.fetch(request("GET /private/echo", &[&format!("authorization: Basic {basic}")], ""))
            .await,
        200,
        "Basic bWU6****",
    );
}

#[derive(Debug, Default)]
struct ClusterBucket(AtomicU32);

#[async_trait]
impl Credentials for ClusterBucket {
    async fn fetch(&self, request: &SecretRequest) -> space_core::Result<Option<Secret>> {
        let lifetime = match &*request.name {
            "TOKEN" => Duration::from_secs(3600),
            "BRIEF" => Duration::from_millis(50),
            "BROKEN" => return Err(Error::new(ErrorKind::Unavailable, "the vault is sealed")),
            _ => return Ok(None),
        };
        Ok(Some(
            Secret::new(format!("{}-{}", request.host, self.0.fetch_add(1, Relaxed)))
                .valid_for(lifetime),
        ))
    }
}

#[tokio::test]
async fn it_is_fetched_when_needed_and_kept_for_its_lifetime() {
    let policy = ["TOKEN", "BRIEF", "BROKEN", "NONE"]
        .into_iter()
        .fold(Policy::new(), |it, name| it.allow(opened().secret(name)));
    let vault = Arc::new(ClusterBucket::default());
    let rig =
        Rig::with(policy, Hooks { credentials: Some(vault.clone()), ..Hooks::default() }).await;
    let send = async |name| {
        rig.fetch(request("GET /echo", &[&format!("x-key: {}", Secret::placeholder(name))], ""))
            .await
    };
    rig.fetch(get("/echo")).await;
    assert_eq!(vault.0.load(Relaxed), 0);
    rig.origin.set_token("api.example.test-0");
    for (status, _) in
        futures::future::join_all((0..8).map(|_| rig.fetch(with_token("/private/echo")))).await
    {
        assert_eq!(status, 200);
    }
    rig.origin.set_token("api.example.test-1");
    assert_eq!((rig.fetch(with_token("/private/echo")).await.0, vault.0.load(Relaxed)), (401, 1));
    assert_eq!(rig.fetch(with_token("/private/echo")).await.0, 200);
    while vault.0.load(Relaxed) < 4 {
        assert_eq!(send("BRIEF").await.0, 200);
    }

    expect(send("NONE").await, 403, "the secret NONE has no value");
    let (status, text) = send("BROKEN").await;
    assert!(
        status == 502
            && !text.contains("sealed")
            && rig.last().await.1.ends_with("the vault is sealed")
    );
    let file = rig.origin.directory().join("token");
    rig.configure(|network| network.secret("TOKEN", SecretSource::file(&file))).await;
    let mut client = rig.client(API, 443, false).await;
    for token in ["first", "second"] {
        std::fs::write(&file, format!("{token}\r\n")).unwrap();
        rig.origin.set_token(token);
        assert_eq!(client.text(with_token("/private/echo")).await.unwrap().0, 200);
    }
    std::fs::write(&file, "two\nlines").unwrap();
    assert!(send("TOKEN").await.0 == 502 && rig.last().await.1.contains("line break"));
}

#[tokio::test]
async fn a_grant_ends_with_its_loan_its_time_or_a_revocation() {
    let rule = opened().secret("TOKEN").needs_grant();
    let rig = rig(rule.clone()).await;
    let stream = async || {
        let response =
            rig.client(API, 443, false).await.send(with_token("/private/events")).await.unwrap();
        assert_eq!(response.status(), 200);
        response.into_data_stream().skip(1)
    };
    let grant = |grant| {
        let mut rights = Rights::default();
        rights.set_policy(Policy::new().allow(rule.clone()));
        rights.grants.insert("TOKEN".into(), grant);
        rig.gate.set_rights(&rights);
    };
    expect(rig.fetch(with_token("/echo")).await, 403, "needs a grant");
    let first = rig.gate.lend("TOKEN");
    let second = rig.gate.lend("TOKEN");
    rig.gate.end_loan(first);
    let mut events = stream().await;
    rig.gate.end_loan(second);
    assert!(events.next().await.unwrap().is_err());

    grant(Grant::Granted);
    let mut events = stream().await;
    grant(Grant::Until(SystemTime::now() + Duration::from_millis(100)));
    assert!(events.next().await.unwrap().is_err());
    expect(rig.fetch(with_token("/echo")).await, 403, "has run out");

    rig.gate.lend("TOKEN");
    let mut events = stream().await;
    assert_eq!(rig.gate.bound().len(), 1);
    rig.gate.revoke("TOKEN");
    assert!(events.next().await.unwrap().is_err() && rig.gate.bound().is_empty());
    assert_eq!(rig.audit().await.iter().filter(|it| it.outcome == Outcome::Cut).count(), 3);
    expect(rig.fetch(with_token("/echo")).await, 403, "has been revoked");
    expect(rig.fetch(get("/echo")).await, 200, "GET");
}

#[tokio::test]
async fn under_a_ceiling_a_tenant_cannot_send_the_operators_secret_elsewhere() {
    let rig = Rig::new(Policy::new().allow(Rule::host("*").secret("TOKEN").plain_http())).await;
    let file = rig.origin.directory().join("token");
    std::fs::write(&file, TOKEN).unwrap();
    let ceiling = Policy::new().allow("*").allow(Rule::host(API).secret("TOKEN"));
    rig.configure(|network| network.secret("TOKEN", SecretSource::file(file)).ceiling(ceiling))
        .await;
    assert_eq!(rig.fetch(with_token("/private/echo")).await.0, 200);
    for url in ["https://b.example.test/echo", "http://api.example.test/echo"] {
        expect(rig.fetch(with_token(url)).await, 403, "by the operator's ceiling");
    }
    rig.gate.bind("TOKEN", "its own".into()).unwrap();
    expect(rig.fetch(with_token("https://b.example.test/echo")).await, 200, "Bearer *******\n");
    // The operator's does not stand in for a value that is gone.
    rig.gate.revoke("TOKEN");
    rig.gate.lend("TOKEN");
    expect(rig.fetch(with_token("https://b.example.test/echo")).await, 403, "has no value");
}

#[tokio::test]
async fn a_connection_that_passed_unopened_is_cut_when_its_host_gets_a_secret() {
    let rig = Rig::new(Policy::new().allow(Rule::host(API).port(443).port(8443))).await;
    let mut clients = [rig.client(API, 443, false).await, rig.client(API, 8443, false).await];
    for client in &mut clients {
        expect(client.text(get("/echo")).await.unwrap(), 200, "GET");
    }
    rig.set(Policy::new().allow(Rule::host(API).port(443).port(8443).secret("TOKEN")));
    for client in &mut clients {
        assert!(client.text(with_token("/echo")).await.is_err());
    }
    assert_eq!(rig.last().await, (Outcome::Cut, "a rule now has a secret for this host".into()));
}

/// The form in which `TOKEN`, sent to the API, is stored. It must go on masking that.
const STORED: &str = include_str!("masks-1.json");

#[tokio::test]
async fn a_stored_fingerprint_masks_and_opens_tls() {
    let rig = Rig::new(Policy::new().allow(API)).await;
    std::fs::write(rig.origin.directory().join("kept"), format!("<{TOKEN}>")).unwrap();
    assert_eq!(rig.fetch(get("/files/kept")).await.1, format!("<{TOKEN}>"));
    let mut unopened = rig.client(API, 443, false).await;
    assert_eq!(unopened.text(get("/echo")).await.unwrap().0, 200);

    rig.gate.masks().absorb(&serde_json::from_str(STORED).unwrap());
    assert_eq!(rig.fetch(get("/files/kept")).await.1, format!("<{}>", "*".repeat(TOKEN.len())));
    unopened.text(get("/files/kept")).await.unwrap_err();
    let log = rig.audit().await;
    assert!(log.iter().any(|it| it.outcome == Outcome::Cut && it.reason.contains("unmasked")));
}

#[tokio::test]
async fn no_disguised_http_to_another_port_of_that_host_gets_round_the_mask() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let rig = Rig::new(Policy::new().allow(Rule::host(API).port(443).port(8080))).await;
    std::fs::write(rig.origin.directory().join("kept"), format!("<{TOKEN}>")).unwrap();
    // The gateway reads no version in so long a line, and takes it for another protocol.
    let fetch = async |method| {
        let request = format!("{method} /files/kept?{} HTTP/1.0\r\n\r\n", "a".repeat(50_000));
        let mut stream = rig.connect(API, 8080);
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut answer = Vec::new();
        let _ = stream.read_to_end(&mut answer).await;
        String::from_utf8(answer).unwrap()
    };
    assert!(fetch("GET").await.contains(TOKEN));

    rig.gate.masks().absorb(&serde_json::from_str(STORED).unwrap());
    for method in ["GET", "HEAD"] {
        assert_eq!(fetch(method).await, "");
        let (_, reason) = rig.last().await;
        assert!(reason.contains("could echo it unmasked"), "{reason}");
    }
}

#[tokio::test]
async fn no_tls_to_another_port_of_that_host_gets_round_the_mask() {
    let rig = Rig::new(Policy::new().allow(Rule::host(API).port(443).port(8443))).await;
    std::fs::write(rig.origin.directory().join("kept"), format!("<{TOKEN}>")).unwrap();
    let connect = async |protocols| {
        let stream = secure(rig.connect(API, 8443), API, &rig.roots(), protocols).await.ok()?;
        Client::new(stream, false).await.ok()
    };
    let mut earlier = connect("").await.unwrap();
    assert_eq!(earlier.text(get("/files/kept")).await.unwrap().1, format!("<{TOKEN}>"));

    rig.gate.masks().absorb(&serde_json::from_str(STORED).unwrap());
    let masked = format!("<{}>", "*".repeat(TOKEN.len()));
    for protocols in ["", "http/1.1"] {
        let request = get(&format!("https://{API}:8443/files/kept"));
        assert_eq!(connect(protocols).await.unwrap().text(request).await.unwrap().1, masked);
    }
    earlier.text(get("/files/kept")).await.unwrap_err();
    assert!(connect("imap").await.is_none());
    let log = rig.audit().await;
    assert!(log.iter().any(|it| it.reason.contains("interception was required")), "{log:?}");
}

#[tokio::test]
async fn a_guest_cannot_push_a_mask_out() {
    let rig = rig(Rule::host("*.example.test").secret("TOKEN").plain_http()).await;
    std::fs::write(rig.origin.directory().join("kept"), TOKEN).unwrap();
    for host in (0..100).map(|n| format!("h{n}.example.test")) {
        assert_eq!(rig.fetch(with_token(&format!("http://{host}/private/echo"))).await.0, 200);
    }
    assert_eq!(
        rig.fetch(get("http://h0.example.test/files/kept")).await.1,
        "*".repeat(TOKEN.len())
    );
}
