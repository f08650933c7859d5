//! Sandboxes that move to another home.

use std::{fs, os::unix::fs::FileExt};

use space_sandbox::{Bucket, ErrorKind::*, Result, Size, backend::Shelf};

use crate::{
    Adder, Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    sh, small_root,
};

#[apply(vm_test!)]
#[also(OnQemu)]
async fn an_archive_moves_a_process_and_is_verified(fixture: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let runtime = fixture.tenant().await?;
    let sandbox = runtime
        .sandboxes()
        .create(small_root())
        .memory(Size::mib(128))
        .name("mover")
        .label("a", "b")
        .await?;
    let mut adder = Adder::start(&sandbox).await?;
    let archive = home.path().join("an archive");
    adder.add(&sandbox, 40).await?;
    assert_fails(sandbox.export("/no/such/place").await, NotFound, "/no/such/place");
    sandbox.export(&archive).await?;
    let bucket = Bucket::new(home.path().to_str().unwrap());
    sandbox.push(&bucket).await?;
    assert_fails(runtime.sandboxes().import(&archive).await, AlreadyExists, "named mover");
    sandbox.remove().await?;

    let storage = space_store::open(home.path())?;
    let other = builder(home.path()).storage(storage.clone()).open().await?;
    let sandboxes = other.sandboxes();
    let damaged = home.path().join("damaged");
    let length = fs::copy(&archive, &damaged)?;
    let file = fs::File::options().write(true).open(&damaged)?;
    file.write_all_at(&[0x55; 4096], length / 2)?;
    assert_fails(sandboxes.import(&damaged).await, Corrupt, "cannot import");
    file.set_len(length / 2)?;
    assert_fails(sandboxes.import(&damaged).await, Corrupt, "cannot import");
    assert_fails(sandboxes.import("/bin/sh").await, Corrupt, "/bin/sh");
    assert_fails(sandboxes.pull(&bucket, "nobody").await, NotFound, "no such sandbox");
    assert_eq!(
        (storage.list(Shelf::Scratch).await?, storage.list(Shelf::Checkpoints).await?),
        (vec![], vec![])
    );

    let imported = sandboxes.import(&archive).await?;
    let pulled = sandboxes.pull(&bucket, "mover").name("pulled").await?;
    assert_eq!((imported.name(), &*imported.inspect().await?.labels["a"]), (Some("mover"), "b"));
    assert_eq!(
        (Adder(adder.0, adder.1).add(&imported, 1).await?, adder.add(&pulled, 2).await?),
        (41, 42)
    );
    tokio::try_join!(imported.remove(), pulled.remove())?;
    other.close().await
}

#[apply(vm_test!)]
#[also(InLab)]
#[needs(S3)]
async fn a_push_through_s3_sends_only_what_changed(fixture: Fixture) -> Result<()> {
    let home = tempfile::tempdir()?;
    let s3 = tokio::task::block_in_place(space_testbed::S3::start).unwrap();
    let bucket = space_sandbox::Bucket::new("s3://space/some/prefix");
    let bucket = s3.options().into_iter().fold(bucket, |it, (name, value)| it.option(name, value));
    let sandbox = fixture.runtime.sandboxes().create(small_root()).memory(Size::mib(256)).await?;
    let mut adder = Adder::start(&sandbox).await?;
    adder.add(&sandbox, 40).await?;
    assert_fails(
        sandbox.push(&bucket.clone().option("AWS_SECRET_ACCESS_KEY", "wrong")).await,
        PermissionDenied,
        "cannot push to s3://",
    );
    let first = sandbox.push(&bucket).await?;
    let sum = sh(&sandbox, "head -c 10000000 /dev/urandom | tee /random | md5sum").await?;
    let second = sandbox.push(&bucket).await?;
    println!(
        "the first push sent {} bytes, and the second {}",
        first.size.as_bytes(),
        second.size.as_bytes()
    );
    assert!((10_000_000..40_000_000).contains(&second.size.as_bytes()), "{second:?}");
    sandbox.remove().await?;

    let other = builder(home.path()).open().await?;
    let pulled = other.sandboxes().pull(&bucket, second.name).await?;
    assert_eq!((adder.add(&pulled, 2).await?, sh(&pulled, "md5sum < /random").await?), (42, sum));
    other.close().await
}
