//! The gateway between real clients and servers, with no VM. Names are resolved by a table, and each
//! address that is dialled is noted and leads to loopback.
#![allow(clippy::unwrap_used)]

mod oversight;
mod reach;
mod secrets;
mod traffic;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use hyper::Request;
use space_core::{Answer, Approval, Approver, Name, Policy, Rule, SandboxId};
use space_net::{
    Authority, Decision, Dialer, Gate, Gateway, Hooks, Network, Outcome, Rights, Subject,
};
use space_origin::{Body, Client, Origin, secure, whole};
use tokio::{
    io::DuplexStream,
    net::TcpStream,
    sync::{mpsc, oneshot},
};

const API: &str = "api.example.test";
const TOKEN: &str = "sk-live/0123456789";
const BEARER: &str = "Bearer space-secret-TOKEN-placeholder";

#[derive(Debug, Default)]
struct Internet {
    /// Where each port of every address leads.
    ports: Mutex<Vec<(u16, SocketAddr)>>,
    notes: Mutex<Vec<String>>,
}

#[async_trait]
impl Dialer for Internet {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        self.notes.lock().unwrap().push(name.into());
        let addresses = match name.split('.').next().unwrap() {
            "missing" => return Err(io::ErrorKind::NotFound.into()),
            "inner" => "10.1.2.3",
            "mixed" => "192.0.2.1 ::ffff:169.254.169.254",
            _ => "192.0.2.1",
        };
        Ok(addresses.split(' ').map(|address| address.parse().unwrap()).collect())
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        self.notes.lock().unwrap().push(address.to_string());
        let server =
            self.ports.lock().unwrap().iter().find(|(port, _)| *port == address.port()).copied();
        TcpStream::connect(server.ok_or(io::ErrorKind::ConnectionRefused)?.1).await
    }
}

type Question = (Approval, oneshot::Sender<Answer>);

#[derive(Debug)]
struct Desk(mpsc::UnboundedSender<Question>);

#[async_trait]
impl Approver for Desk {
    async fn decide(&self, approval: &Approval) -> Answer {
        let (sender, answer) = oneshot::channel();
        self.0.send((approval.clone(), sender)).unwrap();
        answer.await.unwrap()
    }
}

struct Rig {
    origin: Origin,
    internet: Arc<Internet>,
    gateway: Arc<Gateway>,
    gate: Arc<Gate>,
    authority: Authority,
    questions: tokio::sync::Mutex<mpsc::UnboundedReceiver<Question>>,
    logs: tempfile::TempDir,
}

impl Rig {
    async fn new(policy: Policy) -> Self {
        Self::with(policy, Hooks::default()).await
    }

    async fn with(policy: Policy, hooks: Hooks) -> Self {
        let origin = Origin::start(TOKEN).await.unwrap();
        let logs = tempfile::tempdir().unwrap();
        let ports = vec![
            (443, origin.https),
            (80, origin.http),
            (8443, origin.old_https),
            (8080, origin.http),
        ];
        let internet = Arc::new(Internet { ports: ports.into(), ..Internet::default() });
        let hooks = Hooks { dialer: Some(internet.clone()), ..hooks };
        let gateway = Gateway::new(Network::new(), hooks, logs.path().into()).await.unwrap();
        let subject = Subject {
            namespace: Name::default(),
            sandbox: SandboxId::from_bytes([1; 16]),
            log: "log".into(),
        };
        let (desk, questions) = mpsc::unbounded_channel();
        let gate = Gate::new(gateway.clone(), subject, Arc::new(Desk(desk)));
        let authority = Authority::generate().unwrap();
        let rig =
            Self { origin, internet, gateway, gate, authority, questions: questions.into(), logs };
        rig.configure(|network| network).await;
        rig.set(policy);
        rig
    }

    /// The proxy of the environment, if there is one, is kept out of it.
    async fn configure(&self, change: impl FnOnce(Network) -> Network) {
        let network = Network::new()
            .extra_ca(self.origin.authority())
            .proxy("http://unused.test:1")
            .no_proxy("*")
            .no_proxy("0.0.0.0/0");
        self.gateway.configure(change(network)).await.unwrap();
    }

    fn set(&self, policy: Policy) {
        let mut rights = Rights::default();
        policy.check().unwrap();
        rights.set_policy(policy);
        self.gate.set_rights(&rights);
    }

    fn connect(&self, host: &str, port: u16) -> DuplexStream {
        let (ours, theirs) = tokio::io::duplex(256 << 10);
        let host = host.to_owned();
        let gate = self.gate.clone();
        let authority = self.authority.clone();
        tokio::spawn(async move { gate.carry(&authority, &host, port, theirs).await });
        ours
    }

    /// What a guest trusts.
    fn roots(&self) -> String {
        format!("{}{}", self.authority.certificate(), self.gateway.extra_roots())
    }

    async fn client(&self, host: &str, port: u16, is_h2: bool) -> Client {
        let stream = self.connect(host, port);
        let protocol = if is_h2 { "h2" } else { "http/1.1" };
        match port {
            80 | 8080 => Client::new(stream, is_h2).await.unwrap(),
            _ => Client::new(secure(stream, host, &self.roots(), protocol).await.unwrap(), is_h2)
                .await
                .unwrap(),
        }
    }

    /// One request, on a connection of its own.
    async fn fetch(&self, request: Request<Body>) -> (u16, String) {
        let uri = request.uri().clone();
        let port =
            uri.port_u16().unwrap_or(if uri.scheme_str() == Some("http") { 80 } else { 443 });
        self.client(uri.host().unwrap(), port, false).await.text(request).await.unwrap()
    }

    fn notes(&self) -> Vec<String> {
        std::mem::take(&mut self.internet.notes.lock().unwrap())
    }

    async fn audit(&self) -> Vec<Decision> {
        self.gateway.audit(&Name::default(), "log", 10_000).await.unwrap().unwrap()
    }

    async fn last(&self) -> (Outcome, String) {
        self.audit().await.pop().map(|decision| (decision.outcome, decision.reason)).unwrap()
    }

    async fn question(&self) -> Question {
        self.questions.lock().await.recv().await.unwrap()
    }
}

/// `line` is a method and a URL, or a path on the API. Each header is `name: value`.
fn request(line: &str, headers: &[&str], body: impl Into<bytes::Bytes>) -> Request<Body> {
    let (method, url) = line.split_once(' ').unwrap();
    let url = if url.starts_with('/') { format!("https://{API}{url}") } else { url.into() };
    let headers = headers.iter().map(|header| header.split_once(": ").unwrap());
    let request = Request::builder().method(method).uri(url);
    headers
        .fold(request, |request, (name, value)| request.header(name, value))
        .body(whole(body))
        .unwrap()
}

fn get(url: &str) -> Request<Body> {
    request(&format!("GET {url}"), &[], "")
}

fn with_token(url: &str) -> Request<Body> {
    request(&format!("GET {url}"), &[&format!("authorization: {BEARER}")], "")
}

/// A rule that opens the API, and allows all of it.
fn opened() -> Rule {
    Rule::host(API).paths(["/**"])
}

#[track_caller]
fn expect((status, text): (u16, String), expected: u16, words: &str) {
    assert!(
        status == expected && text.contains(words),
        "{status} {text:?} is not {expected} with {words:?}"
    );
}
