//! Unmodified programs in a guest, through the gateway.

use std::time::Duration;

use futures::StreamExt;
use space_sandbox::{
    Answer, ErrorKind::*, EventKind, Idle, Outcome, Policy, Result, Rule, Size, State, Stdio,
};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    event, sh, small_root,
    web::{TOKEN, Web},
};

#[apply(vm_test!)]
#[also(OnQemu)]
async fn programs_reach_what_is_allowed_and_are_told_what_is_not(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    let port = web.http.port();
    let policy = Policy::new().allow(web.rule()).allow(Rule::host("192.0.2.0/24").port(port));
    let sandbox = fixture
        .runtime
        .sandboxes()
        .create(&fixture.template)
        .env("HOST", &web.host)
        .policy(policy)
        .await?;
    let passed = sh(&sandbox, "env -i curl -sSv https://$HOST/echo 2>&1").await?;
    assert!(
        passed.contains("issuer: CN=Origin authority") && passed.contains("/echo HTTP/2.0"),
        "{passed}"
    );
    let refused = sh(&sandbox, "curl -sS https://other.example.test/x").await?;
    assert!(refused.contains("refused GET https://other.example.test/x: no rule"), "{refused}");
    let script = format!(
        r#"
import errno, os, socket
own = socket.create_server(('', 80))
socket.getaddrinfo('a.test', 80, socket.AF_INET, flags=socket.AI_ADDRCONFIG)
def status(host, port):
    with socket.create_connection((host, port)) as it:
        it.sendall(b'GET /echo HTTP/1.0\r\n\r\n')
        return it.makefile().read().split()[1]
print(status(os.environ['HOST'], 80), status('192.0.2.1', {port}))
socket.create_connection(('localhost', 80))
print(own.accept()[1][0])
def fails(attempt):
    try: attempt()
    except OSError as error: print(errno.errorcode[error.errno])
other = socket.create_connection(('other.example.test', 5432))
fails(lambda: (other.send(b'\0'), other.recv(1)))
udp = socket.socket(type=socket.SOCK_DGRAM)
fails(lambda: (udp.connect((os.environ['HOST'], 443)), udp.settimeout(60), udp.send(b'?'), udp.recv(1)))
fails(lambda: socket.socket(type=socket.SOCK_RAW, proto=1).sendto(bytes(8), (os.environ['HOST'], 0)))
"#
    );
    let output = sandbox.command("python3").args(["-c", &script]).output().await?;
    let others = if crate::is_vm() { "ENETUNREACH\nENETUNREACH" } else { "ECONNREFUSED" };
    let expected = format!("200 200\n127.0.0.1\nECONNRESET\n{others}\n");
    assert_eq!(output.stdout, expected.as_bytes(), "{output:?}");

    let mut events = sandbox.shell("curl -sSN https://$HOST/events").spawn().await?;
    events.stdout.as_mut().unwrap().next().await.unwrap()?;
    assert_fails(
        sandbox.set_policy(Policy::new().allow("a b")).await,
        InvalidInput,
        "\"a b\" is not a host",
    );
    assert!(sandbox.policy().await?.to_string().contains(&web.host));
    sandbox.set_policy(Policy::new()).await?;
    assert_eq!(events.wait().await?.code(), Some(56));
    sandbox.remove().await?;
    let outcomes: Vec<_> = fixture
        .runtime
        .audit(sandbox.id())
        .await?
        .iter()
        .map(|it| it.outcome.to_string())
        .collect();
    assert_eq!(outcomes.join(" "), "allowed refused allowed allowed allowed refused allowed cut");
    assert_fails(
        fixture.runtime.namespace("other")?.audit(sandbox.id()).await,
        NotFound,
        "audit log",
    );
    Ok(())
}

#[apply(vm_test!)]
#[also(InLab)]
async fn a_download_goes_on_through_ten_checkpoints(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    let create = fixture.runtime.sandboxes().create(&fixture.template);
    let sandbox = create.policy(Policy::new().allow(web.rule().read_only())).await?;
    let download = sandbox
        .shell(format!("curl -sS -o /file https://{}/paced/10 && cksum < /file", web.host))
        .spawn()
        .await?;
    let mut taken = Vec::new();
    for part in 0..10 {
        web.step();
        // The part has begun to arrive.
        while !sandbox.fs().metadata("/file").await.is_ok_and(|file| file.size > part << 20) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        taken.push(sandbox.checkpoint().await?.id());
    }
    let output = download.wait_with_output().await?;
    assert_eq!(String::from_utf8_lossy(&output.stdout), "1962960968 10485760\n", "{output:?}");
    assert_eq!(sandbox.audit().await?.len(), 1);
    for id in taken {
        fixture.runtime.checkpoints().remove(id).await?;
    }
    Ok(())
}

#[apply(vm_test!)]
#[also(OnQemu)]
async fn streams_flow_both_ways_as_they_come(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    let policy = Policy::new().allow(web.rule().secret("TOKEN").plain_http());
    let create = fixture.runtime.sandboxes().create(&fixture.template).env("HOST", &web.host);
    let sandbox = create.policy(policy).secret("TOKEN", TOKEN).await?;
    let mut events = sandbox
        .shell(r#"curl -sSN -H "Authorization: Bearer $TOKEN" https://$HOST/private/events"#)
        .spawn()
        .await?;
    let mut lines = BufReader::new(events.stdout.take().unwrap()).lines();
    for n in 0..3 {
        assert_eq!(
            [lines.next_line().await?, lines.next_line().await?],
            [Some(format!("data: {n}")), Some(String::new())]
        );
        web.step();
    }
    let script = r#"
import http.client, os, socket, ssl
host, bearer = os.environ['HOST'], 'Bearer ' + os.environ['TOKEN']
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
file = context.wrap_socket(socket.create_connection((host, 443)), server_hostname=host).makefile('rwb')
file.write(f'GET /private/socket HTTP/1.1\r\nHost: {host}\r\nAuthorization: {bearer}\r\nConnection: Upgrade\r\n'
    'Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n'.encode())
file.flush()
while file.readline().strip(): pass
for word in b'one', b'two', b'':
    print(file.read(file.read(2)[1]).decode()[:10])
    file.write(bytes([0x81, 0x80 + len(word), 0, 0, 0, 0]) + word)
    file.flush()
upload, block = http.client.HTTPConnection(host), bytes(10**6)
upload.request('PUT', '/private/sink', (block for _ in range(1000)), {'Authorization': bearer, 'Content-Length': 10**9})
print(upload.getresponse().read().decode())
"#;
    let output = sandbox.command("python3").args(["-c", script]).output().await?;
    assert_eq!(output.stdout, b"Bearer ***\none\ntwo\n1000000000\n", "{output:?}");
    Ok(())
}

#[apply(vm_test!)]
#[also(Connected, OnCluster)]
async fn a_request_waits_for_approval_and_its_sandbox_is_not_idle(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    let runtime = fixture.tenant().await?;
    let create = runtime.sandboxes().create(small_root()).memory(Size::mib(128));
    let sandbox = create.policy(Policy::new().ask(web.rule())).await?;
    let mut events = runtime.events().await?;
    // BusyBox is linked statically.
    let line = format!(
        "for n in 1 2 3; do wget -qO- http://{}/echo/$n; done; wget -qO- http://{0}/paced/1 | wc -c",
        web.host
    );
    let process = sandbox.shell(line).stdout(Stdio::piped()).detached(true).spawn().await?.id();
    for (path, answer) in [("/echo/1", Answer::Deny), ("/echo/2", Answer::Always)] {
        let asked =
            |kind| if let EventKind::Asked { approval, .. } = kind { Some(approval) } else { None };
        let approval = event(&mut events, &sandbox, asked).await?;
        assert_eq!(
            (approval.attempt.path.as_deref(), runtime.approvals().list().await?),
            (Some(path), vec![approval.clone()])
        );
        assert_fails(
            fixture.runtime.approvals().answer(approval.id, answer.clone()).await,
            NotFound,
            "not waiting",
        );
        runtime.approvals().answer(approval.id, answer).await?;
    }
    while sandbox.audit().await?.len() < 4 {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let outcomes: Vec<_> = sandbox.audit().last(3).await?.iter().map(|it| it.outcome).collect();
    assert_eq!((outcomes, web.seen().len()), (vec![Outcome::Approved; 3], 2));

    // A neighbour that waits longer before it pauses does pause.
    let idle = |seconds| Idle::default().pause_after(Duration::from_secs(seconds));
    sandbox.update().idle(idle(1)).await?;
    let neighbour =
        runtime.sandboxes().create(small_root()).memory(Size::mib(128)).idle(idle(4)).await?;
    let is_paused =
        |kind| matches!(kind, EventKind::Changed { state: State::Paused, .. }).then_some(());
    event(&mut events, &neighbour, is_paused).await?;
    assert_eq!(sandbox.state().await?, State::Running);
    web.step();
    event(&mut events, &sandbox, is_paused).await?;
    assert!(
        sandbox.attach(process).await?.wait_with_output().await?.stdout.ends_with(b"1048576\n")
    );
    Ok(())
}

#[apply(vm_test!)]
#[also(OnCluster)]
async fn a_build_has_a_policy_of_its_own(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    let runtime = fixture.tenant().await?;
    let other = fixture.tenant().await?;
    let fetch = format!(
        r#"wget -qO /got --header "Authorization: Bearer $TOKEN" http://{}/private/echo"#,
        web.host
    );
    let build = |runtime: &space_sandbox::Runtime| {
        let build = runtime.templates().build("fetched").image(small_root()).memory(Size::mib(128));
        build.run(&fetch).policy(Policy::new().allow(web.rule().secret("TOKEN").plain_http()))
    };
    let sandbox =
        runtime.sandboxes().create(&build(&runtime).secret("TOKEN", TOKEN).await?).await?;
    // The image has no authorities, and is given the host's.
    let found = sh(
        &sandbox,
        &format!("grep -c 'Bearer \\*' /got; {fetch} 2>&1; grep -c BEGIN $SSL_CERT_FILE"),
    )
    .await?;
    let lines: Vec<_> = found.lines().collect();
    assert!(
        lines[0] == "1"
            && lines[1].contains("403 Refused")
            && lines[2].parse::<u32>().unwrap() > 50,
        "{found}"
    );
    assert_eq!(runtime.audit("fetched").await?[0].secrets, ["TOKEN"]);
    let plain = [fixture.sandbox().await?, other.sandboxes().create("debian").await?];
    let trusted = "cat $NODE_EXTRA_CA_CERTS | head -n4";
    let trusted = [sh(&plain[0], trusted).await?, sh(&plain[1], trusted).await?];
    assert!(trusted.iter().all(|it| it.contains("BEGIN CERTIFICATE")), "{trusted:?}");
    assert_ne!(trusted[0], trusted[1], "tenants share an authority");
    // What was fetched with one tenant's secret is not in the cache for another.
    assert_fails(build(&other).await, CommandFailed, "403");

    // A boot at another size has no value for the secret, and must not pass for the same template.
    let starting = build(&runtime).start(format!("{fetch}; touch /tried")).ready("ls /tried");
    let template = starting.secret("TOKEN", TOKEN).await?;
    let larger = runtime.sandboxes().create(&template).memory(Size::mib(192)).await;
    assert_fails(larger, PermissionDenied, "its start command needs the secret TOKEN");
    Ok(())
}

#[apply(vm_test!)]
async fn a_home_follows_its_configuration_and_keeps_the_last_good_one(_: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let write = |text: &str| std::fs::write(home.path().join("config.toml"), text);
    write("\n[upstream]\nextra_ca = 1")?;
    assert_fails(builder(home.path()).open().await, InvalidInput, "config.toml: line 3");
    write("")?;
    let runtime = builder(home.path()).open().await?;
    let create = async || runtime.sandboxes().create("none").policy(Policy::new()).await;
    write("[upstream]\nextra_ca = \"config.toml\"")?;
    assert_fails(create().await, InvalidInput, "is not certificates in PEM");
    write("[ceiling]")?;
    assert_fails(create().await, NotFound, "no template");
    write("")?;
    assert_fails(create().await, InvalidInput, "gone or empty");
    assert_fails(
        runtime.configure(space_sandbox::Network::new().private("x")).await,
        InvalidInput,
        "not a range",
    );
    runtime.close().await
}

#[apply(vm_test!)]
#[needs(Time)]
async fn pip_npm_and_node_trust_the_gateway(fixture: Fixture) -> Result<()> {
    let web = Web::start(&fixture).await?;
    web.prepare(&format!(
        r#"mkdir -p simple/tiny package wheel/tiny-1.dist-info
        echo 'module.exports = 42' > package/index.js
        echo '{{"name": "tiny", "version": "1.0.0"}}' > package/package.json
        tar czf tiny.tgz package
        echo '{{"name": "tiny", "dist-tags": {{"latest": "1.0.0"}}, "versions": {{"1.0.0": {{"name": "tiny", "version": "1.0.0",
            "dist": {{"tarball": "https://{}/private/files/tiny.tgz"}}}}}}}}' > tiny
        echo '<a href="tiny-1-py3-none-any.whl">tiny-1-py3-none-any.whl</a>' > simple/tiny/index.html
        cd wheel; echo 'answer = 41' > tiny.py; touch tiny-1.dist-info/RECORD
        printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' > tiny-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > tiny-1.dist-info/WHEEL
        git init -q; git add .; git archive -o ../simple/tiny/tiny-1-py3-none-any.whl --format zip $(git write-tree)"#,
        web.host
    ));
    let root = format!("tar:{}", std::env::var("SPACE_TEST_TOOLING_ROOT").unwrap());
    let create = fixture.runtime.sandboxes().create(root).env("HOST", &web.host).workdir("/work");
    let sandbox = create
        .policy(Policy::new().allow(web.rule().read_only().secret("TOKEN")))
        .secret("TOKEN", TOKEN)
        .await?;
    let line = r#"set -e; update-ca-certificates --fresh >&2
        pip install -q --disable-pip-version-check --target . -i "https://me:$TOKEN@$HOST/private/files/simple" tiny >&2
        python3 -c 'import tiny; print(tiny.answer)'
        npm install --no-audit --no-update-notifier --registry "https://$HOST/private/files/" "--//$HOST/:_authToken=$TOKEN" tiny >&2
        node -e "require('https').get('https://$HOST/echo', it => console.log(require('tiny'), it.resume().statusCode))""#;
    assert_eq!(sh(&sandbox, line).await?, "41\n42 200");
    Ok(())
}
