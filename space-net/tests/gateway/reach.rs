//! Which servers can be reached, and by what way.

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

use crate::*;

#[tokio::test]
async fn a_refusal_says_what_and_why_and_looks_nothing_up() {
    let policy = Policy::new()
        .allow(Rule::host(API).read_only())
        .deny(Rule::host(API).paths(["/admin/**"]).name("no admin"));
    let rig = Rig::new(policy).await;
    expect(
        rig.fetch(get("https://other.example.test/a?key=1")).await,
        403,
        "The sandbox's gateway refused GET https://other.example.test/a: no rule of the sandbox's policy allows it.",
    );
    expect(rig.fetch(get("http://other.example.test:8080/")).await, 403, "no rule");
    expect(
        rig.fetch(get("/x/../%61dmin")).await,
        403,
        "deny rule \"no admin\" of the sandbox's policy",
    );
    expect(
        rig.fetch(request("PUT /echo", &[], "")).await,
        403,
        "PUT https://api.example.test/echo",
    );
    expect(
        rig.fetch(request("GET /echo", &["x-http-method-override: delete"], "")).await,
        403,
        "no rule",
    );
    expect(rig.fetch(get("/echo?a=1&%5fmethod=PUT")).await, 403, "no rule");
    let mut other = rig.connect("other.example.test", 5432);
    other.write_all(b"\0\0\0\x08").await.unwrap();
    assert_eq!(other.read(&mut [0]).await.unwrap(), 0);
    assert_eq!(rig.connect("a b", 80).read(&mut [0]).await.unwrap(), 0);
    assert_eq!(rig.notes(), [""; 0]);

    expect(rig.fetch(get("/echo/./a/../%62")).await, 200, "GET /echo/./a/../%62 HTTP/1.1");
    assert_eq!(rig.notes(), [API, "192.0.2.1:443"]);
    let audit = rig.audit().await;
    let outcomes: Vec<_> = audit.iter().map(|decision| decision.outcome).collect();
    assert_eq!(outcomes, [[Outcome::Refused; 8].as_slice(), &[Outcome::Allowed]].concat());
    assert_eq!(audit[0].attempt.to_string(), "GET https://other.example.test/a");
}

#[tokio::test]
async fn what_is_not_public_is_dialled_only_if_the_operator_routed_it() {
    let rig = Rig::new(Policy::new().allow("*")).await;
    for host in
        ["inner.example.test", "mixed.example.test", "127.0.0.1", "169.254.169.254", "10.0.0.1"]
    {
        for scheme in ["http", "https"] {
            let (status, text) = rig.fetch(get(&format!("{scheme}://{host}/echo"))).await;
            assert!(!text.contains("10.1.2.3"));
            expect((status, text), 403, "private, local or metadata");
        }
    }
    let mut notes = rig.notes();
    notes.dedup();
    assert_eq!(notes, ["inner.example.test", "mixed.example.test"]);
    expect(rig.fetch(get("https://missing.example.test/")).await, 502, "is not found");

    rig.configure(|network| {
        network.private("10.1.0.0/16").route("db.example.test:443", "10.9.9.9:8443")
    })
    .await;
    rig.notes();
    expect(rig.fetch(get("https://inner.example.test/echo")).await, 200, "GET");
    expect(rig.fetch(get("https://db.example.test/echo")).await, 200, "GET");
    assert_eq!(rig.notes(), ["inner.example.test", "10.1.2.3:443", "10.9.9.9:8443"]);
}

#[tokio::test]
async fn a_range_is_judged_on_what_a_name_stands_for() {
    let rig = Rig::new(Policy::new().allow("*").deny("192.0.2.0/24")).await;
    expect(rig.fetch(get("/echo")).await, 403, "deny rule 1 (192.0.2.0/24)");
    assert_eq!(rig.notes(), [API]);
    rig.set(Policy::new().allow("*").deny(Rule::host("192.0.2.0/24").methods(["PUT"])));
    expect(rig.fetch(request("PUT /echo", &[], "")).await, 403, "deny rule 1");
    expect(rig.fetch(get("/echo")).await, 200, "GET");
    rig.set(Policy::new().allow("192.0.2.0/24"));
    expect(rig.fetch(get("http://192.0.2.7/echo")).await, 200, "GET");
    expect(rig.fetch(get("/echo")).await, 403, "no rule");
}

#[tokio::test]
async fn the_name_asked_for_sni_and_host_must_agree() {
    let rig = Rig::new(Policy::new().allow(Rule::host("*.example.test").ports(1..=9999))).await;
    for port in [443, 8443] {
        let stream = secure(rig.connect(API, port), "other.example.test", &rig.roots(), "http/1.1")
            .await
            .unwrap();
        expect(
            Client::new(stream, false).await.unwrap().text(get("/echo")).await.unwrap(),
            421,
            "its TLS names other.",
        );
    }
    rig.set(Policy::new().allow(opened()).allow(Rule::host(API).port(8080)));
    for (port, is_h2) in [(443, false), (443, true), (80, false), (80, true), (8080, false)] {
        let mut client = rig.client(API, port, is_h2).await;
        expect(
            client.text(get("http://other.example.test/echo")).await.unwrap(),
            421,
            "its request names other.",
        );
    }
    for head in [
        "GET http://other.example.test/echo HTTP/1.1\r\nHost: api.example.test",
        "\r\nGET /echo HTTP/1.1\r\nHost: api.example.test\r\nHost: b",
    ] {
        let mut stream = rig.connect(API, 80);
        let mut status = [0; 12];
        stream.write_all(format!("{head}\r\n\r\n").as_bytes()).await.unwrap();
        stream.read_exact(&mut status).await.unwrap();
        assert_eq!(&status, b"HTTP/1.1 421");
    }
    assert_eq!(rig.origin.seen(), [""; 0]);
}

#[tokio::test]
async fn tls_is_opened_only_where_a_rule_needs_it_and_the_server_is_verified() {
    let rig = Rig::new(
        Policy::new()
            .allow("*.example.test")
            .allow("wrong.test")
            .deny(Rule::host(API).methods(["PUT"])),
    )
    .await;
    let trusts =
        async |host, roots: &str| secure(rig.connect(host, 443), host, roots, "h2").await.is_ok();
    let ours = rig.authority.certificate();
    let theirs = &rig.gateway.extra_roots();
    assert!(trusts("cdn.example.test", theirs).await && !trusts("cdn.example.test", ours).await);
    assert!(trusts(API, ours).await && !trusts(API, theirs).await);

    rig.set(Policy::new().allow(Rule::host("*").read_only()));
    expect(rig.fetch(get("https://wrong.test/echo")).await, 502, "not valid for name");
    let other = Origin::start("").await.unwrap();
    rig.configure(|network| network.extra_ca(other.authority())).await;
    expect(rig.fetch(get("/echo")).await, 502, "invalid peer certificate");
    assert_eq!((rig.origin.seen().len(), rig.last().await.0), (0, Outcome::Failed));
}

#[tokio::test]
async fn the_ceiling_and_the_policy_must_both_permit() {
    let rig = Rig::new(Policy::new().allow("*")).await;
    rig.configure(|network| {
        network.ceiling(Policy::new().allow(Rule::host(API).read_only()).allow("b.example.test"))
    })
    .await;
    expect(rig.fetch(get("/echo")).await, 200, "GET");
    expect(
        rig.fetch(request("POST /echo", &[], "")).await,
        403,
        "no rule of the operator's ceiling",
    );
    expect(rig.fetch(get("https://c.example.test/")).await, 403, "the operator's ceiling");
    rig.set(Policy::new().ask_unmatched().deny("b.example.test"));
    expect(rig.fetch(get("https://b.example.test/")).await, 403, "of the sandbox's policy");
    expect(rig.fetch(get("https://c.example.test/")).await, 403, "the operator's ceiling");
}

#[tokio::test]
async fn a_server_may_speak_first_and_a_client_may_close_its_half() {
    let rig = Rig::new(Policy::new().allow(Rule::host(API).port(22))).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    rig.internet.ports.lock().unwrap().push((22, listener.local_addr().unwrap()));
    let mut client = rig.connect(API, 22);
    let mut heard = [0; 5];
    let mut server = listener.accept().await.unwrap().0;
    server.write_all(b"hello").await.unwrap();
    client.read_exact(&mut heard).await.unwrap();
    client.write_all(&heard).await.unwrap();
    client.shutdown().await.unwrap();
    let (mut from, mut to) = server.into_split();
    assert!(rig.gate.is_busy());
    tokio::io::copy(&mut from, &mut to).await.unwrap();
    drop(to);
    let mut back = String::new();
    client.read_to_string(&mut back).await.unwrap();
    assert_eq!(back, "hello");
}

#[tokio::test]
async fn a_proxy_is_used_but_for_what_is_exempt_or_private() {
    let rig = Rig::new(Policy::new().allow("*").deny(opened().methods(["PUT"]))).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    rig.internet.ports.lock().unwrap().push((3128, listener.local_addr().unwrap()));
    let network = Network::new()
        .extra_ca(rig.origin.authority())
        .proxy("http://me:pw@10.0.0.9:3128")
        .no_proxy("near.example.test");
    rig.gateway.configure(network.clone()).await.unwrap();
    expect(rig.fetch(get("https://missing.example.test/")).await, 502, "is not found");
    rig.gateway.configure(network.proxy_resolves()).await.unwrap();
    let https = rig.origin.https;
    let http = rig.origin.http;
    let (sender, mut heads) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let mut client = BufReader::new(client);
            let mut head = String::new();
            while client.read_line(&mut head).await.unwrap() > 2 {}
            let mut server =
                TcpStream::connect(if head.starts_with("CONNECT") { https } else { http })
                    .await
                    .unwrap();
            match head.starts_with("CONNECT") {
                true => client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap(),
                false => server.write_all(head.as_bytes()).await.unwrap(),
            }
            sender.send(head.to_lowercase()).unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut server).await },
            );
        }
    });
    for (url, line) in [
        ("https://api.example.test/echo", "connect api.example.test:443 "),
        ("https://missing.example.test/echo", "connect missing.example.test:443 "),
        ("http://api.example.test/echo?a", "get http://api.example.test:80/echo?a "),
    ] {
        assert_eq!(rig.fetch(get(url)).await.0, 200);
        let head = heads.recv().await.unwrap();
        assert!(
            head.starts_with(line) && head.contains("proxy-authorization: basic bwu6chc="),
            "{head}"
        );
    }
    expect(rig.fetch(get("https://near.example.test/echo")).await, 200, "GET");
    expect(rig.fetch(get("https://inner.example.test/echo")).await, 403, "private");
    assert!(heads.is_empty());
}
