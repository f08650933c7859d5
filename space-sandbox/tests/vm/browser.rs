//! Chromium in a sandbox, driven by Playwright on the host.

use std::{env, path::Path};

use space_sandbox::{Policy, Result, Sandbox};
use tokio::process::Command;

use crate::{
    Fixture,
    catalog::{apply, vm_test},
    web::Web,
};

const SITE: &str = r#"<form onsubmit="document.cookie = 'user=' + this.user.value">
<input name="user"><button>Log in</button></form><h1></h1>
<script>document.querySelector('h1').textContent = document.cookie || 'nobody'</script>"#;

const VISIT: &str = r#"
import sys
from playwright.sync_api import Error, sync_playwright

def patiently(navigate):
    """Chromium gives a handshake 30 s, which it can use up by itself on a busy emulator."""
    while True:
        try:
            return navigate()
        except Error as error:
            if "ERR_TIMED_OUT" not in error.message:
                raise

endpoint, site, picture, user = sys.argv[1:]
with sync_playwright() as playwright:
    browser = playwright.chromium.connect_over_cdp(endpoint, timeout=300_000)
    page = browser.contexts[0].pages[0]
    page.set_default_timeout(300_000)
    if user:
        patiently(lambda: page.goto(site))
        assert page.inner_text("h1") == "nobody"
        page.fill("input", user)
        with page.expect_navigation():
            page.click("button")
    else:
        patiently(page.reload)
    page.screenshot(path=picture)
    print(page.inner_text("h1"))
"#;

async fn visit(sandbox: &Sandbox, site: &str, picture: &Path, user: &str) -> Result<()> {
    let endpoint = sandbox.browser().await?;
    let mut python = Command::new("python3");
    python.env("PYTHONPATH", env::var("SPACE_TEST_PLAYWRIGHT").unwrap());
    python.args(["-c", VISIT, &endpoint.url(), site]);
    let output = python.arg(picture).arg(user).output().await?;
    assert_eq!(output.stdout, b"user=ada\n", "{}", String::from_utf8_lossy(&output.stderr));
    let bytes = std::fs::read(picture)?;
    assert!(bytes.starts_with(b"\x89PNG") && bytes.len() > 2000, "{}", bytes.len());
    Ok(std::fs::remove_file(picture)?)
}

#[apply(vm_test!)]
#[needs(Time)]
async fn a_login_survives_a_fork(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    let runtime = &fixture.runtime;
    std::fs::write(web.directory().join("index.html"), SITE)?;
    let root = format!("tar:{}", env::var("SPACE_TEST_BROWSER_ROOT").unwrap());
    let template = runtime.templates().build("browser").image(root).browser().await?;
    // A rule on methods has the gateway open TLS, so that Chromium must trust it.
    let policy = Policy::new().allow(web.rule().read_only());
    let sandbox = runtime.sandboxes().create(&template).policy(policy).await?;
    let site = format!("https://{}/files/", web.host);
    let picture = web.directory().join("shot.png");
    visit(&sandbox, &site, &picture, "ada").await?;
    for copy in [&sandbox.fork().await?, &sandbox] {
        visit(copy, &site, &picture, "").await?;
        let log = copy.audit().await?;
        assert!(log.iter().any(|it| it.attempt.path.as_deref() == Some("/files/")), "{log:?}");
    }
    Ok(())
}

/// Any server on the port stands for the browser here.
#[apply(vm_test!)]
async fn devtools_are_only_for_who_has_the_secret(fixture: Fixture) -> Result<()> {
    let sandbox = fixture.sandbox().await?;
    let serve = "mkdir /json; echo logins > /json/version; exec python3 -m http.server -d / 9222";
    sandbox.shell(serve).detached(true).spawn().await?;
    while sandbox.connect(9222).await.is_err() {}
    let devtools = sandbox.browser().await?;
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let get = async |base: String| {
        let response = client.get(format!("{base}/json/version")).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap().contains("logins"))
    };
    let bare = format!("http://{}", devtools.local_addr());
    assert_eq!(get(devtools.url()).await, (200, true));
    assert_eq!(get(format!("{bare}/{}", "0".repeat(32))).await, (403, false));
    assert_eq!(get(bare).await, (403, false));
    Ok(())
}
