//! Pulls from a real registry, which is sometimes away.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::PathBuf,
    process::Command,
    sync::mpsc,
};

use serde_json::{Value, json};
use space_core::{ErrorKind::*, PullPolicy};
use space_testbed::{Fault, Registry};

use crate::Home;

/// A home, a registry in which `app:1` is the home's `app`, and that image's name.
fn publish(is_public: bool) -> (Home, Registry, String) {
    let home = Home::new();
    let registry = Registry::start(is_public).unwrap();
    registry.push(&home.expand("oci:~/oci:app"), "app:1").unwrap();
    let name = format!("{}/app:1", registry.address);
    (home, registry, name)
}

fn count(requests: &[String], start: &str) -> usize {
    requests.iter().filter(|request| request.starts_with(start)).count()
}

/// Fails the first `times` requests that begin with `start`.
fn fail(registry: &Registry, start: &'static str, fault: Fault, times: usize) {
    let mut faults = std::iter::repeat_n(fault, times);
    registry.fail(move |request| request.starts_with(start).then(|| faults.next())?);
}

fn entry_of(home: &Home, tag: &str) -> Value {
    let index: Value = serde_json::from_str(&home.sh("cat oci/index.json")).unwrap();
    let is_tagged = |it: &&Value| it["annotations"]["org.opencontainers.image.ref.name"] == tag;
    index["manifests"].as_array().unwrap().iter().find(is_tagged).unwrap().clone()
}

#[tokio::test]
async fn a_hundred_uses_of_a_tag_get_its_manifest_once() {
    let (mut home, registry, name) = publish(true);
    let at_once = (0..50).map(|_| home.images.import(&name));
    let images = futures::future::try_join_all(at_once).await.unwrap();
    home.assert_is_app(&images[49]);
    let requests = registry.take_requests();
    assert_eq!(count(&requests, "GET /v2/app/manifests/"), 1);
    assert_eq!(count(&requests, "GET /v2/app/blobs/"), 3);

    home.reopen();
    assert_eq!(home.import(&name).await.unwrap(), images[0]);
    assert_eq!(count(&registry.take_requests(), "GET /v2/"), 0);
    for _ in 0..49 {
        assert_eq!(home.import(&name).await.unwrap(), images[0]);
    }
    assert_eq!(registry.take_requests(), ["HEAD /v2/app/manifests/1"; 49]);

    let digest = entry_of(&home, "app")["digest"].as_str().unwrap().to_owned();
    let pinned = format!("{}/app@{digest}", registry.address);
    assert_eq!(home.import(&pinned).await.unwrap(), images[0]);
    assert_eq!(registry.take_requests(), [""; 0]);
}

#[tokio::test]
async fn the_policy_decides_whether_a_moved_tag_is_noticed() {
    let (mut home, registry, name) = publish(true);
    home.registries.pull = PullPolicy::Never;
    home.refuses(&name, NotFound, "the pull policy is `never`").await;
    assert_eq!(registry.take_requests(), [""; 0]);
    home.registries.pull = PullPolicy::Missing;
    let app = home.import(&name).await.unwrap();

    registry.push(&home.expand("oci:~/oci:base"), "app:1").unwrap();
    for policy in [PullPolicy::Missing, PullPolicy::Never] {
        home.registries.pull = policy;
        assert_eq!(home.import(&name).await.unwrap(), app);
    }
    assert_eq!(registry.take_requests(), [""; 0]);
    home.registries.pull = PullPolicy::Always;
    let base = home.import(&name).await.unwrap();
    assert_eq!(base, home.import("oci:~/oci:base").await.unwrap());
    home.registries.pull = PullPolicy::Never;
    assert_eq!(home.import(&name).await.unwrap(), base);

    home.images.forget_evicted();
    assert_eq!(home.sh("find cache -type f | wc -l"), "3\n");
    home.evict_all().await;
    home.refuses(&name, NotFound, "this host has not pulled it").await;
    home.images.forget_evicted();
    assert_eq!(home.sh("find cache -type f | wc -l"), "0\n");
}

#[tokio::test]
async fn the_stored_image_is_used_while_the_registry_is_away_and_not_once_it_refuses() {
    let (mut home, mut registry, name) = publish(true);
    let app = home.import(&name).await.unwrap();
    assert_eq!(app.notice, None);
    let falls_back = async |home: &Home, why: &str| {
        let image = home.import(&name).await.unwrap();
        let notice = image.notice.unwrap();
        assert!(notice.contains("may be out of date") && notice.contains(why), "{notice}");
        assert_eq!((image.digest, &image.config), (app.digest, &app.config));
    };
    for (start, status, why) in [
        ("HEAD", 429, "limits the rate"),
        ("HEAD", 502, "502"),
        ("GET /token", 503, "token server"),
    ] {
        home.reopen();
        fail(&registry, start, Fault::Status(status), 2);
        falls_back(&home, why).await;
    }
    let refusals = [(401, PermissionDenied), (403, PermissionDenied), (404, NotFound)];
    // A tag that was withdrawn is not used during an outage.
    for (status, kind) in refusals.into_iter().chain([(503, Unavailable)]) {
        fail(&registry, "HEAD", Fault::Status(status), usize::MAX);
        home.refuses(&name, kind, &status.to_string()).await;
    }
    for _ in ["to store the tag again", "to check it"] {
        fail(&registry, "HEAD", Fault::Status(503), 1);
        assert_eq!(home.import(&name).await.unwrap(), app);
    }

    // Docker Hub goes on answering a HEAD for a client that is over its limit.
    registry.push(&home.expand("oci:~/oci:base"), "app:1").unwrap();
    fail(&registry, "GET /v2/app/manifests", Fault::Status(429), usize::MAX);
    falls_back(&home, "limits the rate").await;
    registry.service.kill();
    falls_back(&home, "not available").await;
    home.evict_all().await;
    home.refuses(&name, Unavailable, "not available").await;
}

#[tokio::test]
async fn a_passing_failure_is_tried_again() {
    let (mut home, registry, name) = publish(true);
    for (start, fault, least) in [
        ("GET /token", Fault::Status(429), 3),
        ("GET /token", Fault::Status(503), 3),
        ("HEAD", Fault::Status(500), 3),
        ("GET /v2/app/blobs", Fault::CutAfter(600), 5),
    ] {
        home.evict_all().await;
        home.sh("rm -rf cache");
        home.reopen();
        fail(&registry, start, fault, 2);
        home.assert_is_app(&home.import(&name).await.unwrap());
        assert!(count(&registry.take_requests(), start) >= least, "{start}: {fault:?}");
    }
}

#[tokio::test]
async fn a_damaged_cache_or_a_registry_without_head_costs_only_requests() {
    let (home, registry, name) = publish(true);
    let app = home.import(&name).await.unwrap();
    home.sh("truncate -s 9 cache/manifests-v1/* cache/tags-v1/*");
    assert_eq!(home.import(&name).await.unwrap(), app);
    assert_eq!(count(&registry.take_requests(), "GET /v2/app/manifests/sha256"), 2);

    for status in [200, 405] {
        fail(&registry, "HEAD", Fault::Status(status), usize::MAX);
        assert_eq!(home.import(&name).await.unwrap(), app);
        assert_eq!(count(&registry.take_requests(), "GET /v2/app/manifests/1"), 1);
    }
}

#[tokio::test]
async fn mirrors_are_asked_in_order_and_then_the_registry() {
    let (mut home, registry, name) = publish(true);
    let mirror = Registry::start(true).unwrap();
    mirror.push(&home.expand("oci:~/oci:app"), "hub/app:1").unwrap();
    let mirrors = [mirror.address.clone(), format!("http://{}/hub/", mirror.address)];
    home.registries =
        serde_json::from_value(json!({ "mirrors": { &registry.address: mirrors } })).unwrap();
    home.assert_is_app(&home.import(&name).await.unwrap());
    assert_eq!(registry.take_requests(), [""; 0]);
    let requests = mirror.take_requests();
    assert!(requests[0].starts_with("HEAD /v2/app/manifests/1?ns=127.0.0.1"), "{requests:?}");
    assert_eq!(count(&requests, "GET /v2/hub/app/blobs/"), 3);

    registry.push(&home.expand("oci:~/oci:base"), "app:2").unwrap();
    let base = home.import(&format!("{}/app:2", registry.address)).await.unwrap();
    assert_eq!(base, home.import("oci:~/oci:base").await.unwrap());
    home.refuses(&format!("{}/app:3", registry.address), NotFound, "after the mirror").await;
}

/// Docker's credential file is named by the environment, so the test runs itself again with one.
#[tokio::test]
async fn a_private_image_is_pulled_with_a_password_or_an_identity_token() {
    let Some(docker) = std::env::var_os("SPACE_TEST_DOCKER").map(PathBuf::from) else {
        let docker = tempfile::tempdir().unwrap();
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.arg("a_private_image_is_pulled");
        // Nothing listens there, and what is for this machine must not go there.
        again.env("HTTP_PROXY", "http://127.0.0.1:1").env_remove("NO_PROXY").env_remove("no_proxy");
        again.envs(["SPACE_TEST_DOCKER", "DOCKER_CONFIG"].map(|name| (name, docker.path())));
        let printed = String::from_utf8(again.output().unwrap().stdout).unwrap();
        return assert!(printed.contains("ok. 1 passed"), "{printed}");
    };
    let (mut home, registry, name) = publish(false);
    home.refuses(&name, PermissionDenied, "config.json is missing").await;
    for (login, is_right) in [
        (json!({ "auth": Registry::LOGIN }), true),
        (json!({ "identitytoken": Registry::IDENTITY_TOKEN }), true),
        (json!({ "identitytoken": "expired" }), false),
    ] {
        let logins = json!({ "auths": { &registry.address: login } });
        fs::write(docker.join("config.json"), logins.to_string()).unwrap();
        home.reopen();
        match is_right {
            true => home.assert_is_app(&home.import(&name).await.unwrap()),
            false => home.refuses(&name, PermissionDenied, "with Docker's login").await,
        }
    }
    let (port, requests) = redirecting_server();
    fail(&registry, "POST /token", Fault::Redirect(port), 1);
    home.refuses(&name, Corrupt, "it redirects to a server").await;
    assert_eq!(requests.try_iter().count(), 0);

    let logins = json!({ "auths": { &registry.address: { "auth": Registry::LOGIN } } });
    fs::write(docker.join("config.json"), logins.to_string()).unwrap();
    home.import(&name).await.unwrap();
    // A token that is still good outlasts a logout by five minutes at most.
    fs::remove_file(docker.join("config.json")).unwrap();
    home.import(&name).await.unwrap();
    tokio::time::pause();
    tokio::time::advance(std::time::Duration::from_secs(301)).await;
    tokio::time::resume();
    home.refuses(&name, PermissionDenied, "config.json is missing").await;
}

#[tokio::test]
async fn this_platform_is_picked_from_an_index() {
    let (home, registry, _) = publish(true);
    let manifests = [("arm", "arm64"), ("app", "amd64")].map(|(tag, architecture)| {
        let mut entry = entry_of(&home, tag);
        entry["platform"] = json!({ "os": "linux", "architecture": architecture });
        entry
    });
    let kind = "application/vnd.oci.image.index.v1+json";
    let both = json!({ "schemaVersion": 2, "mediaType": kind, "manifests": manifests }).to_string();
    home.sh(&format!(
        r#"cp -r oci multi; printf %s '{both}' > both
        sum=$(sha256sum both | cut -c-64); cp both multi/blobs/sha256/$sum
        echo '{{"schemaVersion":2,"manifests":[{{"mediaType":"{kind}","size":{},"digest":"sha256:'$sum'"}}]}}' > multi/index.json"#,
        both.len()
    ));
    registry.push(&home.expand("oci:~/multi"), "app:both").unwrap();
    let name = format!("docker://{}/app:both", registry.address);
    home.assert_is_app(&home.import(&name).await.unwrap());
    assert!(home.did("pulling"));
    assert_eq!(count(&registry.take_requests(), "GET /v2/app/manifests/"), 2);
    home.assert_is_app(&home.import(&name).await.unwrap());
    assert_eq!(registry.take_requests(), ["HEAD /v2/app/manifests/both"]);
}

/// Redirects `/moved` to another path of its own, which it does not have. It reports each request.
fn redirecting_server() -> (u16, mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (report, requests) = mpsc::channel();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let request: String = lines.take_while(|line| !line.is_empty()).collect();
            let status =
                if request.contains(" /moved") { "307 \r\nlocation: /again" } else { "404 " };
            report.send(request).unwrap();
            write!(client, "HTTP/1.1 {status}\r\nconnection: close\r\n\r\n").unwrap();
        }
    });
    (port, requests)
}

#[tokio::test]
async fn a_token_follows_no_redirect_to_another_server() {
    let (home, registry, name) = publish(true);
    let (port, requests) = redirecting_server();
    fail(&registry, "GET /v2/app/blobs", Fault::Redirect(port), 1);
    let _ = home.import(&name).await;
    let requests = Vec::from_iter(requests.try_iter());
    assert!(requests[1].starts_with("GET /again"), "{requests:?}");
    assert!(!requests.concat().contains("Bearer"), "{requests:?}");
}

#[tokio::test]
async fn a_refusal_that_quotes_the_token_is_not_repeated() {
    let (home, registry, name) = publish(true);
    fail(&registry, "GET /v2/app/blobs", Fault::QuoteLogin, usize::MAX);
    let error = home.import(&name).await.unwrap_err().to_string();
    assert!(error.contains("403 Forbidden") && !error.contains("got "), "{error}");
}
