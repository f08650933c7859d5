//! Mistakes in the settings of a bucket, on a real S3 server where that can show them.
#![allow(clippy::unwrap_used)]

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    net::TcpListener,
};

use libtest_mimic::{Arguments, Trial};
use space_core::{ErrorKind, ErrorKind::*, Result};
use space_store::transfer::{Bucket, TransferStore};
use space_testbed::S3;

fn open(location: &str, options: &[(&str, String)], more: &[(&str, &str)]) -> Bucket {
    let options = options.iter().map(|(name, value)| (*name, &**value)).chain(more.iter().copied());
    let options: BTreeMap<_, _> =
        options.map(|(name, value)| (name.into(), value.into())).collect();
    Bucket::open(location, &options).unwrap()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{words}: {error:?}");
}

async fn the_url_names_the_bucket_and_a_check_names_the_mistake() {
    let mut s3 = S3::start().unwrap();
    let options = s3.options();
    let with = |more| open("s3://space/prefix", &options, more);
    with(&[("AWS_BUCKET", "other"), ("AWS_BUCKET_NAME", "other")]).put("a", vec![1]).await.unwrap();
    with(&[]).check().await.unwrap();
    assert_eq!(with(&[]).list("").await.unwrap(), ["a"]);

    let absent = open("s3://absent/prefix", &options, &[]);
    assert_fails(absent.get("a", 1).await, NotFound, "there is no such bucket");
    assert_fails(with(&[("AWS_SECRET_ACCESS_KEY", "x")]).check().await, PermissionDenied, "write");
    let reader = with(&[("AWS_ACCESS_KEY_ID", S3::READ_ONLY_KEY)]);
    assert_eq!(reader.get("a", 1).await.unwrap(), Some(vec![1]));
    assert_fails(reader.check().await, PermissionDenied, "cannot write an object");
    assert_fails(
        with(&[("AWS_ALLOW_HTTP", "false")]).check().await,
        InvalidInput,
        "AWS_ALLOW_HTTP",
    );
    s3.service.kill();
    assert_fails(with(&[]).check().await, Unavailable, "cannot write an object");
}

/// SeaweedFS has no regions. These are the statuses and codes that Amazon documents.
async fn a_wrong_region_is_named() {
    for (status, code) in [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = [("AWS_ENDPOINT", format!("http://{}", listener.local_addr().unwrap()))];
        std::thread::spawn(move || {
            let mut client = listener.accept()?.0;
            let body = format!("<Error><Code>{code}</Code><Token-0>hunter2</Token-0></Error>");
            let _ = client.read(&mut [0; 4096])?;
            write!(client, "HTTP/1.1 {status} \r\ncontent-length: {}\r\n\r\n{body}", body.len())?;
            client.read_to_end(&mut Vec::new())
        });
        let rest = [("AWS_ALLOW_HTTP", "true"), ("AWS_SKIP_SIGNATURE", "true")];
        let checked = open("s3://space", &endpoint, &rest).check().await;
        assert!(!format!("{checked:?}").contains("hunter2"), "{checked:?}");
        assert_fails(checked, InvalidInput, "AWS_REGION");
    }
}

fn trial<F: Future<Output = ()> + 'static>(name: &str, test: fn() -> F) -> Trial {
    Trial::test(name, move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(test());
        Ok(())
    })
}

fn main() -> std::process::ExitCode {
    let lacks = std::env::var_os("SPACE_TEST_WEED").is_none();
    let name = "the_url_names_the_bucket_and_a_check_names_the_mistake";
    let real = trial(name, the_url_names_the_bucket_and_a_check_names_the_mistake);
    let real = real.with_ignored_flag(lacks).with_kind(if lacks { "needs SeaweedFS" } else { "" });
    let trials = vec![real, trial("a_wrong_region_is_named", a_wrong_region_is_named)];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
