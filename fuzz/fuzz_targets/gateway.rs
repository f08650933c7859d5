//! What a guest sends on a connection to an allowed name, which leads to a server on loopback that
//! echoes. No other name is looked up, and the secret never comes back.
#![no_main]
#![allow(clippy::unwrap_used)]

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, LazyLock},
    time::Duration,
};

use async_trait::async_trait;
use space_core::{
    Answer, Approval, Approver, Credentials, Name, Policy, Result, Rule, SandboxId, Secret,
    SecretRequest,
};
use space_fuzz::{TOKIO, scratch};
use space_net::{Authority, Dialer, Gate, Gateway, Hooks, Network, Rights, Subject};
use space_origin::Origin;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const HOST: &str = "api.example.test";
const TOKEN: &str = "sk-live/0123456789";

#[derive(Debug)]
struct World(Origin);

#[async_trait]
impl Dialer for World {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        assert_eq!(name, HOST);
        Ok(vec![[192, 0, 2, 1].into()])
    }

    async fn connect(&self, _: SocketAddr) -> io::Result<TcpStream> {
        // Closed connections would soon hold every port.
        let stream = TcpStream::connect(self.0.http).await?;
        stream.set_zero_linger().map(|()| stream)
    }
}

#[async_trait]
impl Credentials for World {
    async fn fetch(&self, request: &SecretRequest) -> Result<Option<Secret>> {
        assert_eq!(request.host, HOST);
        Ok(Some(TOKEN.into()))
    }
}

#[async_trait]
impl Approver for World {
    async fn decide(&self, _: &Approval) -> Answer {
        Answer::Deny
    }
}

static WORLD: LazyLock<(Arc<World>, Authority)> = LazyLock::new(|| {
    let origin = TOKIO.block_on(Origin::start(TOKEN)).unwrap();
    (World(origin).into(), Authority::generate().unwrap())
});

async fn exchange(world: &Arc<World>, authority: &Authority, port: u16, sent: &[u8]) -> Vec<u8> {
    let hooks =
        Hooks { dialer: Some(world.clone()), credentials: Some(world.clone()), ..Hooks::default() };
    let logs = scratch();
    let network = Network::new().proxy("http://unused.test:1").no_proxy("*");
    let gateway = Gateway::new(network, hooks, logs.path().into()).await.unwrap();
    let sandbox = SandboxId::from_bytes([1; 16]);
    let subject = Subject { namespace: Name::default(), sandbox, log: "log".into() };
    let gate = Gate::new(gateway, subject, world.clone());
    let mut rights = Rights::default();
    let rule = || Rule::host(HOST).ports(80..=81);
    let echoes = rule().paths(["/echo/**", "/packed/**", "/socket"]).secret("T").plain_http();
    rights.set_policy(Policy::new().allow(echoes).deny(rule().tools(["rm*"])));
    gate.set_rights(&rights);

    let (mut ours, theirs) = tokio::io::duplex(1 << 20);
    let mut received = Vec::new();
    ours.write_all(sent).await.unwrap();
    let both = async {
        tokio::join!(gate.carry(authority, HOST, port, theirs), ours.read_to_end(&mut received))
    };
    _ = tokio::time::timeout(Duration::from_secs(1), both).await;
    received
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let ((world, authority), Some((port, sent))) = (&*WORLD, data.split_last()) else { return };
    let received = TOKIO.block_on(exchange(world, authority, 80 + u16::from(port & 1), sent));
    // The fuzzer learns the secret from comparisons, and could send it.
    let has = |bytes: &[u8], text: &str| bytes.windows(text.len()).any(|it| it == text.as_bytes());
    assert!(!has(&received, TOKEN) || has(sent, "0123"));
    world.0.seen();
});
