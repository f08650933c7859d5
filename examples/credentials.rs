//! A sandbox calls an HTTPS API that needs a token, and never holds that token.
//!
//! Give it any image that has curl: `API_TOKEN=sk-anything credentials tar:ROOT [NOTE]`. The API is
//! a stand-in on loopback. The sandbox stays in the home as `caller`, so that it can be searched.

use anyhow::{Context, Result, ensure};
use space_origin::Origin;
use space_sandbox::{Network, Policy, Rule, Runtime, Sandbox, SecretSource, Size};
use tracing_subscriber::filter::LevelFilter;

const API: &str = "api.example.test";

#[tokio::main]
async fn main() -> Result<()> {
    let level = std::env::var("SPACE_LOG").map_or(Ok(LevelFilter::WARN), |level| level.parse())?;
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level).init();
    let image = std::env::args().nth(1).context("name an image, such as tar:debian.tar")?;
    let note = std::env::args().nth(2).unwrap_or("hello".into());
    let api = Origin::start(&std::env::var("API_TOKEN").context("set API_TOKEN")?).await?;

    // The operator says where the secret comes from. A real API would need no route and no authority.
    let network = Network::new()
        .secret("API_TOKEN", SecretSource::env("API_TOKEN"))
        .route(format!("{API}:443"), api.https)
        .extra_ca(api.authority());
    let runtime = Runtime::builder().network(network).setup().await?.open().await?;

    // The policy says where it may go, and here that it needs a grant.
    let rule = Rule::host(API).read_only().paths(["/private/**"]).secret("API_TOKEN").needs_grant();
    let create = runtime.sandboxes().create(image).name("caller").memory(Size::mib(256));
    let sandbox = create.env("NOTE", note).policy(Policy::new().allow(rule)).await?;
    let call = format!(
        r#"curl -sS -H "Authorization: Bearer $API_TOKEN" "https://{API}/private/echo/$NOTE""#
    );

    show(&sandbox, "echo $API_TOKEN").await?;
    ensure!(show(&sandbox, &call).await?.contains("needs a grant"));
    let loan = sandbox.secret("API_TOKEN").lend().await?;
    ensure!(show(&sandbox, &format!("{call} | tee /answer")).await?.contains("Bearer ***"));
    ensure!(show(&sandbox, &format!("{call} -X DELETE")).await?.contains("refused"));
    drop(loan);

    for decision in sandbox.audit().await? {
        println!("{:8} {} {:?}", decision.outcome, decision.attempt, decision.secrets);
    }
    Ok(runtime.close().await?)
}

async fn show(sandbox: &Sandbox, line: &str) -> Result<String> {
    let output = sandbox.shell(line).output().await?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    println!("$ {line}\n{}\n", text.trim_end());
    Ok(text)
}
