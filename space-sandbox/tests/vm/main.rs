//! Tests on real VMs. `cargo xtask test` prepares what they need, and names it in the environment:
//! `SPACE_TOOLS` has a guest kernel, and `SPACE_TEST_ROOT` is the Debian root.
#![allow(clippy::unwrap_used)]

mod faults;
mod images;
mod lifecycle;
mod services;
mod templates;

use std::{env, sync::Arc, time::Duration};

use libtest_mimic::{Arguments, Trial};
use space_core::{Case, cases};
use space_sandbox::{
    ErrorKind, Result, Runtime, RuntimeBuilder, Sandbox, Size, Template,
    conformance::{ISOLATION, MEMORY, Subject},
};
use tokio::sync::OnceCell;

/// Only a test that hangs takes this long.
const LIMIT: Duration = Duration::from_secs(900);

const OWN: &[Case<Fixture>] = cases![
    faults::a_checkpoint_on_a_full_disk_fails_and_the_next_is_right,
    faults::a_vmm_that_dies_is_reported,
    faults::a_vmm_that_hangs_times_out_and_can_be_removed,
    faults::a_host_that_lacks_something_says_what,
    faults::a_bad_request_is_refused,
    faults::a_damaged_or_foreign_checkpoint_is_refused,
    faults::a_root_that_cannot_boot_shows_the_console,
    images::settings_apply_in_order_and_a_rewind_keeps_them,
    images::an_image_needs_no_shell,
    services::postgres_serves_a_host_client_in_a_sandbox_and_its_fork,
    services::programs_find_what_any_linux_has,
    services::slow_podman_runs_a_container,
    templates::steps_are_cached_by_content,
    templates::a_dockerfile_builds_as_in_docker,
    templates::a_build_that_fails_says_why,
    templates::eviction_spares_what_is_needed,
    templates::a_backend_with_no_memory_checkpoints_conforms,
    lifecycle::the_vmm_is_confined,
    lifecycle::a_sandbox_goes_with_its_last_handle,
    lifecycle::dropped_futures_leave_nothing_half_done,
    lifecycle::a_home_keeps_templates_and_checkpoints_for_one_runtime_at_a_time,
    lifecycle::a_checkpoint_stores_no_untouched_memory,
];

/// One runtime and one booted template, for every test that does not need its own.
#[derive(Clone)]
struct Fixture {
    runtime: Runtime,
    template: Template,
    storage: Arc<dyn space_sandbox::backend::Storage>,
}

impl Fixture {
    async fn new(home: &std::path::Path) -> Result<Self> {
        let storage = space_store::open(home)?;
        let runtime = builder(home).storage(storage.clone()).open().await?;
        let template =
            runtime.templates().build("debian").image(root()).memory(Size::mib(256)).await?;
        println!("on {} and {}", runtime.isolation(), runtime.storage().name);
        Ok(Self { runtime, template, storage })
    }

    async fn sandbox(&self) -> Result<Sandbox> {
        self.runtime.sandboxes().create(&self.template).await
    }
}

fn root() -> String {
    format!("tar:{}", env::var("SPACE_TEST_ROOT").unwrap())
}

/// A root with BusyBox alone, for tests that need a home of their own.
fn small_root() -> String {
    format!("tar:{}", env::var("SPACE_TEST_SMALL_ROOT").unwrap())
}

fn builder(home: &std::path::Path) -> RuntimeBuilder {
    let backend =
        env::var("SPACE_TEST_BACKEND").map_or(Ok(Default::default()), |name| name.parse());
    Runtime::builder().home(home).backend(backend.unwrap())
}

async fn sh(sandbox: &Sandbox, line: &str) -> Result<String> {
    let output = sandbox.shell(line).output().await?;
    assert!(output.status.success(), "{line}: {output:?}");
    Ok(String::from_utf8(output.stdout).unwrap().trim_end().to_owned())
}

async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{words}: {error:?}");
}

fn main() -> std::process::ExitCode {
    let (tokio, home) = (tokio::runtime::Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    let shared = Arc::new(OnceCell::new());
    let trial = |name: String,
                 run: Box<
        dyn FnOnce(Fixture) -> futures::future::BoxFuture<'static, Result<()>> + Send,
    >| {
        let (tokio, home, shared) =
            (tokio.handle().clone(), home.path().to_owned(), shared.clone());
        let lacking = match () {
            () if env::var_os("SPACE_TEST_ROOT").is_none() => "needs `cargo xtask test`",
            () if name.contains("full_disk") && !rustix::process::geteuid().is_root() => {
                "needs root"
            }
            () if name.contains("slow_") && env::var_os("SPACE_TEST_SLOW").is_none() => {
                "needs --slow"
            }
            () => "",
        };
        let test = async move {
            let fixture = shared.get_or_init(|| Fixture::new(&home)).await.clone()?;
            tokio::time::timeout(LIMIT, run(fixture)).await.expect("the test hangs")
        };
        Trial::test(name, move || Ok(tokio.block_on(test).map_err(|error| format!("{error:?}"))?))
            .with_ignored_flag(!lacking.is_empty())
            .with_kind(lacking)
    };
    let conformance = ISOLATION.iter().chain(MEMORY).map(|case| {
        let run = |it: Fixture| Box::pin(case.run(Subject::new(it.runtime, it.template))) as _;
        trial(format!("conformance::{}", case.name()), Box::new(run))
    });
    let own =
        OWN.iter().map(|case| trial(case.name().into(), Box::new(|it| Box::pin(case.run(it)))));
    let conclusion = libtest_mimic::run(&Arguments::from_args(), conformance.chain(own).collect());

    if let Some(Ok(Fixture { runtime, storage, .. })) = shared.get() {
        tokio.block_on(runtime.clone().close()).unwrap();
        assert_eq!(tokio.block_on(storage.list(space_core::Shelf::Scratch)).unwrap(), []);
    }
    conclusion.exit_code()
}
