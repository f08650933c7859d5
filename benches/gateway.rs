//! What the gateway costs: alone, between a client and a server in this process, and for a guest.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use http_body_util::BodyExt;
use hyper::Request;
use space_net::{Authority, Gate, Gateway, Rights, Subject};
use space_origin::{Client, Origin, secure, whole};
use space_sandbox::{
    Answer, Approval, Approver, Network, Policy, Rule, SandboxId, Secret, Size, async_trait,
};
use tokio::net::TcpStream;

use crate::{
    Bench,
    profile::Profile,
    raw,
    samples::{heading, row},
};

const HOST: &str = "api.example.test";
const TOKEN: &str = "sk-live-0123456789abcdef0123456789abcdef";
const REQUESTS: usize = 5000;

#[derive(Debug)]
struct Nobody;

#[async_trait]
impl Approver for Nobody {
    async fn decide(&self, _: &Approval) -> Answer {
        Answer::Deny
    }
}

/// Gives the length of the body.
async fn fetch(client: &mut Client, token: &str, path: &str) -> Result<u64> {
    let request = Request::get(format!("https://{HOST}/private{path}"))
        .header("authorization", format!("Bearer {token}"));
    let mut response = client.send(request.body(whole(""))?).await?;
    let mut length = 0;
    ensure!(response.status() == 200, "the answer is {}", response.status());
    while let Some(frame) = response.frame().await {
        length += frame?.data_ref().map_or(0, |data| data.len() as u64);
    }
    Ok(length)
}

fn rate(bytes: u64, time: Duration) -> f64 {
    bytes as f64 / 1e6 / time.as_secs_f64()
}

pub(crate) async fn run(bench: &Bench, size: Size) -> Result<()> {
    let origin = Origin::start(TOKEN).await?;
    let network = Network::new()
        .route(format!("{HOST}:443"), origin.https)
        .route(format!("{HOST}:80"), origin.http);
    let network = network.extra_ca(origin.authority());
    alone(bench, &origin, network.clone(), size.as_bytes()).await?;
    bench.runtime.configure(network).await?;
    in_a_guest(bench, size.as_bytes() / 4).await
}

/// TLS is intercepted, a secret swapped, the response masked and each request logged.
async fn alone(bench: &Bench, origin: &Origin, network: Network, bytes: u64) -> Result<()> {
    let gateway = Gateway::new(network, Default::default(), bench.home.join("logs")).await?;
    let subject = Subject {
        namespace: Default::default(),
        sandbox: SandboxId::from_bytes([0; 16]),
        log: "bench".into(),
    };
    let gate = Gate::new(gateway.clone(), subject, Arc::new(Nobody));
    let mut rights = Rights::default();
    rights.set_policy(
        Policy::new().allow(Rule::host(HOST).read_only().paths(["/private/**"]).secret("TOKEN")),
    );
    gate.set_rights(&rights);
    gate.bind("TOKEN", TOKEN.into())?;

    let mut rates = Vec::new();
    heading();
    for (protocol, is_h2) in [("http/1.1", false), ("h2", true)] {
        let authority = Authority::generate()?;
        let socket = TcpStream::connect(origin.https).await?;
        let (ours, theirs) = tokio::io::duplex(512 << 10);
        let gate = gate.clone();
        let root = authority.certificate().to_owned();
        tokio::spawn(async move { gate.carry(&authority, HOST, 443, theirs).await });
        socket.set_nodelay(true)?;
        let direct =
            Client::new(secure(socket, HOST, &gateway.extra_roots(), protocol).await?, is_h2)
                .await?;
        let through = Client::new(secure(ours, HOST, &root, protocol).await?, is_h2).await?;
        let mut ways = [
            ("directly", direct, TOKEN.into(), Vec::new()),
            ("through the gateway", through, Secret::placeholder("TOKEN"), Vec::new()),
        ];
        for _ in 0..REQUESTS {
            for (_, client, token, times) in &mut ways {
                let start = Instant::now();
                ensure!(fetch(client, token, "/sink").await? == 1);
                times.push(start.elapsed());
            }
        }
        for (way, mut client, token, times) in ways {
            row(&format!("A request in {protocol}, {way}"), times);
            let start = Instant::now();
            ensure!(fetch(&mut client, &token, &format!("/bytes/{bytes}")).await? == bytes);
            rates.push((format!("{protocol}, {way}"), rate(bytes, start.elapsed())));
        }
    }
    println!(
        "\n| {:44} | {:>12} |\n|{:-<46}|{:->14}|",
        format!("A download of {}", Size::bytes(bytes)),
        "MB/s",
        "",
        ":"
    );
    rates.iter().for_each(|(name, rate)| println!("| {name:44} | {rate:12.0} |"));
    Ok(())
}

async fn in_a_guest(bench: &Bench, bytes: u64) -> Result<()> {
    let [raw, _] = raw::measure(bench, bytes).await?;
    let sandbox = bench.runtime.sandboxes().create(&bench.template).await?;
    println!(
        "\n| {:44} | {:>12} |\n|{:-<46}|{:->14}|",
        format!("A guest's download of {}", Size::bytes(bytes)),
        "MB/s",
        "",
        ":"
    );
    let show = |name: &str, time: Duration| {
        let figure =
            format!("{:.0} ({:.0}%)", rate(bytes, time), 100.0 * raw.div_duration_f64(time));
        println!("| {name:44} | {figure:>12} |");
    };
    show("Raw transport", raw);
    let mut profiles = Vec::new();
    for (name, scheme, rule) in [
        ("curl, plain HTTP", "http", Rule::host(HOST)),
        ("curl, TLS that is passed through", "https", Rule::host(HOST)),
        ("curl, TLS that is intercepted", "https", Rule::host(HOST).read_only()),
    ] {
        sandbox.set_policy(Policy::new().allow(rule)).await?;
        let before = Profile::read(&sandbox).await?;
        let mut curl = sandbox.command("curl");
        curl.args(["-sSfo", "/dev/null", "-w", "%{time_starttransfer} %{time_total}"]);
        curl.arg(format!("{scheme}://{HOST}/bytes/{bytes}"));
        let [time] = raw::best_of_three(async || {
            let output = curl.output().await?;
            ensure!(output.status.success(), "{output:?}");
            let times = str::from_utf8(&output.stdout)?.split(' ').map(str::parse);
            let times: Vec<f64> = times.collect::<Result<_, _>>()?;
            Ok([Duration::from_secs_f64(times[1] - times[0])])
        })
        .await?;
        show(name, time);
        profiles.push((name, Profile::read(&sandbox).await?.since(before)));
    }
    println!();
    profiles.iter().for_each(|(name, profile)| println!("{name}: {profile}."));
    Ok(sandbox.remove().await?)
}
