//! A server on TCP with TLS: its keys, its limits, the way to ports, and hooks in another process.

use std::{
    fs,
    num::NonZeroU32,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{SinkExt, StreamExt};
use serde_json::{Value, json};
use space_sandbox::{
    Answer, Approval, Approver, Bucket, Connect, Credentials, ErrorKind::*, Network, Permissions,
    Policy, Result, Role, Runtime, Secret, SecretRequest, SecretSource, Size, State, async_trait,
};
use space_server::{Api, Listen, Server};
use tokio::{io::AsyncReadExt, sync::mpsc};
use tokio_tungstenite::{WebSocketStream, tungstenite};

use crate::{
    Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    sh, small_root,
    web::{TOKEN, Web},
};

const HOUR: Duration = Duration::from_secs(3600);

/// Serves on loopback with a new certificate, and gives the URL.
pub(crate) fn serve(api: Api, home: &Path) -> Result<String> {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    // As an editor on Windows would save them.
    for (name, pem) in [("tls.pem", made.cert.pem()), ("tls.key", made.signing_key.serialize_pem())]
    {
        fs::write(home.join(name), format!("\u{feff}{}", pem.replace('\n', "\r\n")))?;
    }
    let listen = Listen::on(([127, 0, 0, 1], 0)).tls(home.join("tls.pem"), home.join("tls.key"));
    let server = Server::of(api)?.listen(listen)?;
    let url = server.url();
    tokio::spawn(server.run());
    Ok(url)
}

impl Fixture {
    pub(crate) fn connect(&self, key: &str) -> Connect {
        Runtime::connect(&self.url).key(key).authority(self.home.join("tls.pem"))
    }
}

/// A client that knows nothing of SPACE.
pub(crate) struct Http(reqwest::Client, String);

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) text: String,
}

impl Http {
    pub(crate) fn of(fixture: &Fixture) -> Self {
        let pem = fs::read_to_string(fixture.home.join("tls.pem")).unwrap();
        let root = reqwest::Certificate::from_pem(pem.trim_start_matches('\u{feff}').as_bytes());
        let client = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .http1_only()
            .tls_certs_only([root.unwrap()]);
        Self(client.build().unwrap(), fixture.url.clone())
    }

    async fn begin(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> reqwest::Response {
        let request = self
            .0
            .request(method.replace('*', "POST").parse().unwrap(), format!("{}{path}", self.1));
        let request = headers.iter().fold(request, |it, (name, value)| it.header(*name, *value));
        request.body(body.to_owned()).send().await.unwrap()
    }

    /// A stream of lines has no end, so it gives no text.
    pub(crate) async fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> Reply {
        let response = self.begin(method, path, headers, body).await;
        let is_endless =
            response.headers().get("content-type").is_some_and(|it| it == "application/x-ndjson");
        let status = response.status().as_u16();
        Reply {
            status,
            text: if is_endless { String::new() } else { response.text().await.unwrap() },
        }
    }
}

impl Reply {
    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        assert!(self.status < 300, "{self:?}");
        serde_json::from_str(&self.text).unwrap()
    }

    /// A stream of Connect RPC has its error at its end.
    pub(crate) fn verdict(&self) -> &'static str {
        match self.status {
            401 => "unauthenticated",
            200 if self.text.contains(r#""code":"unauthenticated""#) => "unauthenticated",
            403 => "forbidden",
            500 => "failed",
            _ => "let in",
        }
    }
}

#[apply(vm_test!)]
async fn a_key_carries_its_tenant_role_and_ceiling_until_it_lapses(fixture: Fixture) -> Result<()> {
    assert_fails(Runtime::connect(&fixture.url).key("k").await, Unavailable, "certificate");
    assert_fails(fixture.connect("wrong").await, Unauthenticated, "wrong, expired or revoked");
    let web = Web::start(&fixture).await?;
    let tenant = fixture.tenant().await?;
    let made = tenant.keys().create(Role::Operator).lifetime(HOUR).await?;
    let operator = fixture.connect(&made.secret).await?;
    // The log comes first, as a row may move from it to the database meanwhile.
    let read = |name: &str| fs::read(fixture.home.join(name));
    let stored = [read("state.sqlite-wal")?, read("state.sqlite")?].concat();
    let has = |text: &str| memchr::memmem::find(&stored, text.as_bytes()).is_some();
    assert_eq!((has(&made.key.id.to_string()), has(&made.secret[4..])), (true, false));

    // An operator has nothing of the host.
    let templates = operator.templates();
    let sandboxes = operator.sandboxes();
    for refused in [
        sandboxes.create(small_root()).await.map(drop),
        sandboxes.import("/etc/passwd").await.map(drop),
        sandboxes.pull(&Bucket::new("/tmp"), "x").await.map(drop),
        templates.build("x").image(small_root()).await.map(drop),
        templates.build("x").image("debian").copy("/etc/passwd", "/").await.map(drop),
        templates.build("x").dockerfile("/etc/passwd").await.map(drop),
        operator.workspaces().create("x").upstream("/etc").await.map(drop),
        operator.workspaces().create("x").directory("/etc").await.map(drop),
        operator.keys().create(Role::Operator).await.map(drop),
        operator.namespace("default")?.sandboxes().list().await.map(drop),
    ] {
        assert_fails(refused, PermissionDenied, "an admin");
    }

    operator.agents().set("bob", Permissions::new()).await?;
    let key = operator.keys().create(Role::Agent).agent("bob").await?;
    assert!(made.key.expires.is_some());
    assert_eq!(
        (key.key.expires, operator.keys().list().await?),
        (made.key.expires, vec![key.key.clone()])
    );
    let bob = fixture.connect(&key.secret).await?;
    let sandbox = bob
        .sandboxes()
        .create("debian")
        .policy(Policy::new().allow(web.rule()))
        .name("box")
        .await?;
    let said = sh(&sandbox, &format!("curl -s http://{}/echo", web.host)).await?;
    assert!(said.contains("ceiling of bob") && web.seen().is_empty(), "{said}");
    let posing = [("x-api-key", &*key.secret), ("space-agent", "alice")];
    assert_eq!(Http::of(&fixture).send("GET", "/v1/sandboxes", &posing, "").await.status, 403);

    // A revocation ends what is open.
    let mut child = sandbox.shell("sleep 6000").spawn().await?;
    let mut events = bob.events().await?;
    operator.keys().revoke(key.key.id).await?;
    let error = child.wait().await.unwrap_err();
    assert!(matches!(error.kind(), Unauthenticated | Unavailable), "{error:?}");
    while events.next().await.is_some_and(|event| event.is_ok()) {}
    assert_fails(sandbox.inspect().await, Unauthenticated, "revoked");
    let brief = operator.keys().create(Role::Viewer).lifetime(Duration::from_secs(1)).await?;
    while fixture.connect(&brief.secret).await.is_ok() {}
    assert_fails(fixture.connect(&brief.secret).await, Unauthenticated, "expired");
    let second = operator.keys().create(Role::Agent).agent("bob").await?;
    operator.agents().remove("bob").await?;
    assert_fails(fixture.connect(&second.secret).await, Unauthenticated, "revoked");
    sandboxes.get("box").await?.remove().await
}

#[apply(vm_test!)]
async fn a_mounted_router_limits_bodies_and_rates_and_counts_them(fixture: Fixture) -> Result<()> {
    let api =
        Api::new(&fixture.runtime)?.max_body(Size::bytes(1000)).rate(NonZeroU32::new(20).unwrap());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/space", listener.local_addr()?);
    let server = axum::serve(listener, axum::Router::new().nest("/space", api.router()));
    let _server = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(server.into_future()));
    let http = Http(Http::of(&fixture).0, url.clone());
    let tenant = fixture.tenant().await?;
    let [first, second] = [(); 2].map(|()| tenant.keys().create(Role::Operator));
    let first = first.await?.secret;
    let second = second.await?.secret;
    let key = [("x-api-key", &*first)];

    let sandbox = Runtime::connect(&url).key(&*first).await?.sandboxes().create("debian").await?;
    let path = format!("/v1/sandboxes/{}", sandbox.id());
    let large = "é".repeat(100_000);
    assert_eq!(http.send("PATCH", &path, &key, &" ".repeat(1001)).await.status, 413);
    let file = format!("{path}/file?path=/a%20b");
    assert_eq!(http.send("PUT", &file, &key, &large).await.status, 200);
    assert_eq!(http.send("GET", &file, &key, "").await.text, large);
    let run =
        json!({ "command": ["wc", "-c", "a b", "-"], "workdir": "/", "input": "four" }).to_string();
    let ran = http.send("POST", &format!("{path}/commands"), &key, &run).await.json();
    assert!(
        ran["code"] == 0 && ran["stdout"].as_str().unwrap().ends_with("200004 total\n"),
        "{ran}"
    );
    tenant.notes().put("book", "7", "text").tag("a").await?;
    let found = http.send("GET", "/v1/notes?tags=a&limit=1&text=text", &key, "").await.json();
    assert_eq!(
        found["items"][0],
        http.send("GET", "/v1/notebooks/book/note?key=7", &key, "").await.json()
    );

    let flood = async || {
        futures::future::join_all([(); 20].map(|()| http.send("GET", "/v1/quota", &key, ""))).await
    };
    while flood().await.iter().all(|reply| reply.status != 429) {}
    let metrics = http.send("GET", "/metrics", &[("x-api-key", &second)], "").await.text;
    for words in [
        r#"route="GET /v1/quota",status="429"}"#,
        r#"state="running"} 1"#,
        "space_request_seconds_bucket{",
    ] {
        assert!(metrics.contains(words), "{words}: {metrics}");
    }
    Ok(())
}

/// Shows the head of each request, and echoes one short WebSocket message. It never hangs up.
const APP: &str = r#"
import base64, hashlib, re, socket
server = socket.create_server(("127.0.0.1", 8000))
print(flush=True)
clients = []
while True:
    clients.append(client := server.accept()[0])
    head = client.recv(9999)
    if key := re.search(rb"(?i)websocket-key: (\S+)", head):
        accept = base64.b64encode(hashlib.sha1(key[1] + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
        client.send(b"HTTP/1.1 101 \r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %s\r\n\r\n" % accept)
        frame = client.recv(99)
        client.send(bytes([0x81, len(frame) - 6, *(byte ^ frame[2 + n % 4] for n, byte in enumerate(frame[6:]))]))
    else:
        client.send(b"HTTP/1.1 200 \r\nContent-Length: %d\r\n\r\n%s" % (len(head) + (b"unfinished" in head), head))
"#;

#[apply(vm_test!)]
#[also(OnCluster)]
async fn a_token_leads_to_one_port_and_wakes_the_sandbox(fixture: Fixture) -> Result<()> {
    let http = Http::of(&fixture);
    let tenant = fixture.tenant().await?;
    let key = tenant.keys().create(Role::Operator).await?;
    let sandbox =
        fixture.connect(&key.secret).await?.sandboxes().create("debian").name("app").await?;
    let mut app = sandbox.command("python3").args(["-c", APP]).spawn().await?;
    app.stdout.take().unwrap().read_u8().await?;
    let token = sandbox.port_token(8000, HOUR).await?;
    let id = sandbox.id();
    let port = format!("/v1/sandboxes/{id}/ports/8000");
    let carried = [("space-token", &*token)];
    sandbox.suspend().await?;

    let expired = sandbox.port_token(8000, Duration::ZERO).await?;
    let forged = token.replacen('e', "f", 1);
    for (path, token) in [
        (format!("{port}/"), &expired),
        (format!("{port}/"), &forged),
        (format!("{port}1/"), &token),
        (format!("/v1/sandboxes/{id}/file?path=/etc/passwd"), &token),
    ] {
        let headers = [("space-token", &**token), ("x-api-key", token)];
        assert_eq!(http.send("GET", &path, &headers, "").await.status, 401, "{path}");
    }
    assert_eq!(sandbox.state().await?, State::Suspended);
    let own = [("authorization", "Bearer app"), ("x-api-key", &*key.secret)];
    let seen =
        http.send("GET", &format!("{port}/a%2Fb/c?x=1&space-token={token}"), &own, "").await.text;
    assert!(seen.starts_with("GET /a%2Fb/c?x=1 HTTP/1.1") && seen.contains("Bearer app"), "{seen}");
    assert!(!seen.contains(&key.secret) && !seen.contains(&token), "{seen}");
    let closed = http.send("GET", "/v1/sandboxes/app/ports/8001/", &own, "").await;
    assert!(closed.status == 502 && closed.text.contains("port 8001"), "{closed:?}");

    // Under a host name of its own, a browser keeps the token.
    let host = format!("8000-{id}.example.test");
    let first = http.begin("GET", &format!("/?space-token={token}"), &[("host", &host)], "").await;
    assert_eq!((first.status().as_u16(), first.headers()["location"].as_bytes()), (303, &b"/"[..]));
    let cookie = format!(
        "a=b; {}",
        first.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap()
    );
    let seen = http.send("GET", "/v1/keys", &[("host", &host), ("cookie", &cookie)], "").await.text;
    assert!(seen.starts_with("GET /v1/keys ") && seen.contains("cookie: a=b\r\n"), "{seen}");
    assert_eq!(http.send("GET", &format!("{port}/"), &[("cookie", &cookie)], "").await.status, 401);

    let neighbour =
        [("host", &*host), ("cookie", &cookie), ("origin", "https://80-other.example.test")];
    assert_eq!(http.send("POST", "/", &neighbour, "").await.status, 401);

    let upgrade = [
        carried[0],
        ("connection", "upgrade"),
        ("upgrade", "websocket"),
        ("sec-websocket-key", "a2V5"),
    ];
    let stream =
        http.begin("GET", &format!("{port}/socket"), &upgrade, "").await.upgrade().await.unwrap();
    let mut socket =
        WebSocketStream::from_raw_socket(stream, tungstenite::protocol::Role::Client, None).await;
    socket.send("ping".into()).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), "ping".into());
    let download = http.begin("GET", &format!("{port}/unfinished"), &carried, "").await;
    assert_eq!(download.status().as_u16(), 200);
    tenant.keys().revoke(key.key.id).await?;
    assert!(download.text().await.is_err());
    assert!(socket.next().await.is_none_or(|message| message.is_err()));
    assert_eq!(http.send("GET", &format!("{port}/"), &carried, "").await.status, 401);
    tenant.sandboxes().get("app").await?.remove().await
}

/// Tells of each question, and gives its answer if it has one.
#[derive(Debug)]
struct Embedder {
    asked: mpsc::UnboundedSender<String>,
    answer: Option<Answer>,
    fetched: Mutex<Vec<SecretRequest>>,
}

#[async_trait]
impl Approver for Embedder {
    async fn decide(&self, approval: &Approval) -> Answer {
        self.asked.send(approval.attempt.path.clone().unwrap()).unwrap();
        if let Some(answer) = self.answer.clone() { answer } else { std::future::pending().await }
    }
}

#[async_trait]
impl Credentials for Embedder {
    async fn fetch(&self, request: &SecretRequest) -> Result<Option<Secret>> {
        self.fetched.lock().unwrap().push(request.clone());
        Ok(Some(Secret::new(TOKEN).valid_for(HOUR)))
    }
}

#[apply(vm_test!)]
async fn a_sidecar_asks_its_embedder_across_a_redeploy(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    let home = tempfile::tempdir()?;
    let rule = web.rule().secret("T").plain_http();
    // The host has a secret of the same name, which is not for this tenant.
    let network: Network = web.network().route(format!("{}:80", web.host), web.http);
    let network = network.secret("T", SecretSource::command(["echo", "the-hosts-own"]));
    let ceiling = Policy::new().allow(rule.clone()).ask(web.rule().paths(["/echo/host"]));
    let sidecar = builder(home.path()).network(network.ceiling(ceiling)).open().await?;
    let api = Api::new(&sidecar)?;
    let url = serve(api.clone(), home.path())?;
    let tenant = sidecar.namespace("shop")?;
    let fixture = Fixture { url, home: home.path().into(), ..fixture };
    let key = tenant.keys().create(Role::Operator).await?.secret;
    let policy = Policy::new().allow(rule).ask(web.rule().paths(["/private/**"]));
    tenant.agents().set("coder", space_sandbox::Permissions::all()).await?;
    let create = tenant.sandboxes().create(small_root()).memory(Size::mib(128));
    let sandbox = create.name("task").label("team", "web").policy(policy).await?;
    sandbox.hand_off("coder").await?;
    let fetch = |path| {
        format!(r#"wget -qO- --header "Authorization: Bearer $T" http://{}{path}"#, web.host)
    };

    let (asked, mut questions) = mpsc::unbounded_channel();
    let deploy = async |key: &str, answer| {
        let embedder =
            Arc::new(Embedder { asked: asked.clone(), answer, fetched: Mutex::default() });
        let runtime =
            fixture.connect(key).approver(embedder.clone()).credentials(embedder.clone()).await;
        runtime.map(|runtime| (runtime, embedder))
    };
    let viewer = tenant.keys().create(Role::Viewer).await?.secret;
    assert_fails(deploy(&viewer, None).await, PermissionDenied, "the operator");
    let first = deploy(&key, None).await?;
    let request = sandbox.shell(fetch("/private/echo")).spawn().await?;
    assert_eq!(questions.recv().await.unwrap(), "/private/echo");
    drop(first);
    let (second, embedder) = deploy(&key, Some(Answer::Approve)).await?;
    assert_eq!(questions.recv().await.unwrap(), "/private/echo");
    assert!(request.wait_with_output().await?.status.success());
    sh(&sandbox, &fetch("/echo")).await?;
    assert_eq!(web.seen().iter().filter(|head| head.contains(TOKEN)).count(), 2);
    let mut expected = SecretRequest::new("T", "shop", sandbox.id(), &*web.host);
    expected.agent = Some("coder".into());
    expected.labels.insert("team".into(), "web".into());
    assert_eq!(*embedder.fetched.lock().unwrap(), [expected]);

    // What the host's ceiling holds is not the tenant's to approve.
    let request = sandbox.shell(fetch("/echo/host")).spawn().await?;
    let approvals = second.approvals();
    while approvals.list().await?.is_empty() {}
    assert!(web.seen().is_empty());
    assert_fails(
        approvals.answer(approvals.list().await?[0].id, Answer::Approve).await,
        PermissionDenied,
        "an admin",
    );
    let _admin =
        deploy(&sidecar.keys().create(Role::Admin).await?.secret, Some(Answer::Approve)).await?;
    assert!(request.wait_with_output().await?.status.success());

    // A server that drains still takes the answers that its work needs.
    api.drain(Duration::ZERO).await;
    assert_fails(second.sandboxes().list().await, Unavailable, "shutting down");
    sh(&sandbox, &fetch("/private/echo")).await?;
    sidecar.close().await
}
