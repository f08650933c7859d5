//! What a server adds to a command, and whether it stays level under many clients.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use space_sandbox::{Role, Runtime};
use space_server::{Api, Listen, Server};

use crate::{Bench, TRUE, result, samples};

const CLIENTS: usize = 200;
const SANDBOXES: usize = 2;

fn resident_mib() -> Result<f64> {
    let pages: f64 =
        std::fs::read_to_string("/proc/self/statm")?.split(' ').nth(1).unwrap_or("").parse()?;
    Ok(pages / 256.0)
}

pub(crate) async fn run(bench: &Bench, load: Duration) -> Result<()> {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
    let chain = bench.home.join("tls.pem");
    let private = bench.home.join("tls.key");
    std::fs::write(&chain, made.cert.pem())?;
    std::fs::write(&private, made.signing_key.serialize_pem())?;
    let listen = Listen::on(([127, 0, 0, 1], 0)).tls(&chain, private);
    let server = Server::of(Api::new(&bench.runtime)?)?.listen(listen)?;
    let url = server.url();
    let key = bench.runtime.keys().create(Role::Operator).await?.secret;
    tokio::spawn(server.run());
    let connect = || Runtime::connect(&url).key(&*key).authority(&chain);

    let sandbox = bench.create().await?;
    let remote = connect().await?.sandboxes().get(sandbox.id()).await?;
    let root = reqwest::Certificate::from_pem(made.cert.pem().as_bytes())?;
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([root]).build()?;
    let by_http = async || {
        let began = Instant::now();
        let path = format!("{url}/v1/sandboxes/{}/commands", sandbox.id());
        let request =
            http.post(path).bearer_auth(&key).body(json!({ "command": TRUE }).to_string());
        ensure!(request.send().await?.text().await?.parse::<Value>()?["code"] == 0);
        Ok(began.elapsed())
    };
    let mut times: [Vec<_>; 3] = Default::default();
    for turn in 0..30 * bench.samples as usize {
        // The order rotates, so that no way always follows the same other.
        let way = (turn + turn / 3) % 3;
        times[way].push(match way {
            0 => result(&sandbox, TRUE, Instant::now()).await?,
            1 => result(&remote, TRUE, Instant::now()).await?,
            _ => by_http().await?,
        });
    }
    let [embedded, connected, plain] = times.each_ref().map(|times| samples::percentiles(times)[0]);
    samples::heading();
    let ways = [
        "Command, embedded",
        "Command, by `Runtime::connect` over TLS",
        "Command, by one HTTPS request",
    ];
    ways.into_iter().zip(times).for_each(|(way, times)| samples::row(way, times));

    let sandboxes = try_join_all((0..SANDBOXES).map(|_| bench.create())).await?;
    let attach =
        async |n: usize| connect().await?.sandboxes().get(sandboxes[n % SANDBOXES].id()).await;
    let handles = try_join_all((0..CLIENTS).map(attach)).await?;
    let began = Instant::now();
    let clients = handles.into_iter().map(|sandbox| {
        tokio::spawn(async move {
            let mut times = Vec::new();
            while began.elapsed() < load {
                sandbox.inspect().await?;
                times.push(result(&sandbox, TRUE, Instant::now()).await?);
            }
            anyhow::Ok(times)
        })
    });
    let clients = Vec::from_iter(clients);
    let mut memory = Vec::new();
    for sixth in 1..=6 {
        tokio::time::sleep_until((began + load * sixth / 6).into()).await;
        memory.push(format!("{:.0}", resident_mib()?));
    }
    let times = try_join_all(clients).await?.into_iter().collect::<Result<Vec<_>>>()?.concat();
    let count = times.len();
    samples::row(&format!("Command, with {CLIENTS} clients at once"), times);
    println!(
        "\nThe server adds {:.2} ms and {:.2} ms at p50.",
        connected - embedded,
        plain - embedded
    );
    println!("{count} commands and as many look-ups had no error in {load:?}.");
    println!(
        "The MiB of server and clients together, at each sixth of that: {}.",
        memory.join(", ")
    );
    Ok(())
}
