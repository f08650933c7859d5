//! What an image's own settings and contents mean at run time.

use space_sandbox::{ErrorKind, Result, Size};

use crate::{Fixture, assert_fails, sh};

pub(crate) async fn settings_apply_in_order_and_a_rewind_keeps_them(
    fixture: Fixture,
) -> Result<()> {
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

pub(crate) async fn an_image_needs_no_shell(fixture: Fixture) -> Result<()> {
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
