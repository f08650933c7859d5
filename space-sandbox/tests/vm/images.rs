//! What an image's own settings and contents mean at run time.

use space_sandbox::{ErrorKind, PullPolicy, Result, Size};
use space_testbed::Registry;

use crate::{
    Fixture, assert_fails,
    catalog::{apply, vm_test},
    sh,
};

#[apply(vm_test!)]
async fn settings_apply_in_order_and_a_rewind_keeps_them(fixture: Fixture) -> Result<()> {
    const SHOW: &str = "echo $A $B $C $(id -un) $PWD";
    let image = format!("oci:{}:layered", std::env::var("SPACE_TEST_OCI").unwrap());
    let create = || fixture.runtime.sandboxes().create(&image).memory(Size::mib(128));
    let plain = create().await?;
    assert_eq!(sh(&plain, SHOW).await?, "image image image daemon /srv/app");
    plain.fs().create("keys/key").mode(0o600).await?.finish().await?;
    assert_eq!(sh(&plain, "stat -c '%U %a' keys keys/key").await?, "daemon 755\ndaemon 600");

    let sandbox =
        create().env("B", "sandbox").env("C", "sandbox").user("bin").workdir("/tmp").await?;
    let output =
        sandbox.shell(SHOW).env("C", "command").user("root").current_dir("../usr").output().await?;
    assert_eq!(output.stdout, b"image sandbox command root /usr\n");
    let checkpoint = plain.checkpoint().await?;
    sandbox.rewind(&checkpoint).await?;
    assert_eq!(sh(&sandbox, SHOW).await?, "image sandbox sandbox bin /tmp");
    fixture.runtime.checkpoints().remove(checkpoint.id()).await
}

#[apply(vm_test!)]
#[also(OnQemu)]
async fn an_image_needs_no_shell(fixture: Fixture) -> Result<()> {
    let build = fixture.runtime.templates().build("bare").image("scratch").memory(Size::mib(128));
    let sandbox =
        fixture.runtime.sandboxes().create(&build.copy("/bin/busybox", "/app/").await?).await?;
    assert_eq!(
        sandbox.command("/app/busybox").args(["echo", "bare"]).output().await?.stdout,
        b"bare\n"
    );
    assert_fails(sandbox.shell("true").status().await, ErrorKind::NotFound, "/bin/sh");
    Ok(())
}

/// Each create is from a new lookup of the tag.
#[apply(vm_test!)]
async fn a_tag_is_fetched_once_and_outlasts_its_registry(fixture: Fixture) -> Result<()> {
    let count = if std::env::var_os("SPACE_TEST_SLOW").is_some() { 100 } else { 2 };
    let mut registry = Registry::start(true).unwrap();
    let layout = std::env::var("SPACE_TEST_OCI").unwrap();
    registry.push(&format!("oci:{layout}:python"), "app:1").unwrap();
    let name = format!("{}/app:1", registry.address);
    let create = || fixture.runtime.sandboxes().create(&name).memory(Size::mib(128));
    assert_fails(create().pull(PullPolicy::Never).await, ErrorKind::NotFound, "`never`");
    for _ in 0..count {
        let sandbox = create().await?;
        assert_eq!(sandbox.take_notices().await?, [""; 0]);
        sandbox.remove().await?;
    }
    let requests = registry.take_requests();
    let made = |start| requests.iter().filter(|request| request.starts_with(start)).count();
    assert_eq!(made("GET /v2/app/manifests/"), 1);
    assert!(made("HEAD /v2/app/manifests/") >= count);

    registry.service.kill();
    let sandbox = create().await?;
    assert!(sandbox.take_notices().await?[0].contains("may be out of date"));
    let build = fixture.empty_tenant()?.templates().build("stale").image(&name);
    assert!(build.memory(Size::mib(128)).await?.notice().unwrap().contains("may be out of date"));
    assert_eq!(sh(&sandbox, "echo stored").await?, "stored");
    assert_eq!(create().pull(PullPolicy::Missing).await?.take_notices().await?, [""; 0]);
    Ok(())
}
