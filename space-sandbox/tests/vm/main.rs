//! Tests on real VMs. `cargo xtask test` prepares what they need, and names it in the environment:
//! `SPACE_TOOLS` has a guest kernel, and `SPACE_TEST_ROOT` is the Debian root.
#![allow(clippy::unwrap_used)]

mod agents;
mod browser;
mod cluster;
mod disk;
mod durable;
mod faults;
mod formats;
mod history;
mod images;
mod lifecycle;
mod memory;
mod moving;
mod network;
mod pools;
mod recovery;
mod remote;
mod roles;
mod secrets;
mod served;
mod services;
mod templates;
mod walls;
mod web;
mod workspaces;

use std::{env, path::PathBuf, sync::Arc, time::Duration};

use futures::{StreamExt, future::BoxFuture};
use libtest_mimic::{Arguments, Trial};
use rustix::process::{Pid, Signal, kill_process};
use space_core::{Case, cases};
use space_sandbox::{
    CheckpointId, ErrorKind, EventKind, Events, Result, Runtime, RuntimeBuilder, Sandbox, Size,
    Template,
    backend::{Shelf, Storage},
    conformance::{ISOLATION, MEMORY_CHECKPOINTS, Subject},
};
use tokio::sync::OnceCell;

/// Only a test that hangs takes this long.
const LIMIT: Duration = Duration::from_secs(900);

const CLUSTERED: &str = "slow_cluster::";

/// These run on an embedded runtime, on one that is connected over TLS and on a cluster, as the conformance suite does.
const BOTH: &[Case<Fixture>] = cases![
    durable::a_name_makes_a_sandbox_durable_and_a_key_makes_it_once,
    durable::a_suspended_sandbox_wakes_on_use_with_its_processes,
    durable::a_stopped_sandbox_keeps_its_disk_and_can_be_resized,
    durable::a_namespace_sees_only_its_own_and_keeps_to_its_quota,
    durable::an_idle_sandbox_is_paused_then_suspended_then_removed,
    durable::a_hook_reseeds_a_warm_process,
    history::a_rewind_can_be_undone_and_can_go_to_a_time,
    history::the_timeline_saves_what_changes_and_nothing_else,
    history::checkpoints_are_read_and_compared,
    faults::a_vmm_that_dies_is_reported,
    faults::a_bad_request_is_refused,
    lifecycle::a_sandbox_goes_with_its_last_handle,
    lifecycle::dropped_futures_leave_nothing_half_done,
    recovery::a_sandbox_goes_on_from_its_disk_or_by_choice_from_its_memory,
    recovery::an_ephemeral_sandbox_that_died_keeps_its_disk,
    network::a_request_waits_for_approval_and_its_sandbox_is_not_idle,
    secrets::no_rewind_or_fork_brings_a_permission_back,
    pools::a_member_gets_its_name_settings_and_rights_at_the_claim,
    agents::the_receiver_is_refused_what_only_the_sender_had,
    agents::an_agent_cannot_do_the_operators_work,
];

const OWN: &[Case<Fixture>] = cases![
    recovery::the_next_runtime_adopts_what_was_detached,
    recovery::a_crash_in_a_write_keeps_the_new_vm_or_nothing,
    recovery::a_suspended_sandbox_survives_a_vmm_upgrade,
    recovery::a_damaged_sandbox_can_be_rewound_and_removed,
    recovery::vms_outlive_the_threads_that_started_them,
    disk::a_full_disk_beneath_a_loop_image_pauses_writers,
    disk::qemu_waits_at_a_write_to_a_full_disk,
    disk::slow_history_gives_way_before_a_full_disk_and_room_goes_back,
    disk::blocks_that_a_guest_frees_go_back_to_the_host,
    disk::blocks_that_a_guest_frees_go_back_though_it_never_stops_writing,
    disk::slow_the_budget_takes_the_cache_first_while_a_build_runs,
    disk::a_guest_whose_disk_has_failed_is_not_saved,
    formats::what_each_release_stored_opens_whole,
    history::the_budget_takes_automatic_checkpoints_first,
    moving::an_archive_moves_a_process_and_is_verified,
    moving::a_push_through_s3_sends_only_what_changed,
    network::programs_reach_what_is_allowed_and_are_told_what_is_not,
    network::a_download_goes_on_through_ten_checkpoints,
    network::streams_flow_both_ways_as_they_come,
    network::a_build_has_a_policy_of_its_own,
    network::a_home_follows_its_configuration_and_keeps_the_last_good_one,
    network::slow_pip_npm_and_node_trust_the_gateway,
    secrets::curl_and_git_use_a_secret_that_came_late,
    secrets::a_warm_process_calls_on_in_another_home,
    secrets::masks_follow_a_line_of_sandboxes,
    cluster::a_control_plane_holds_its_nodes_to_what_it_requires,
    cluster::a_control_planes_sandboxes_have_a_timeline_without_reflinks,
    secrets::the_example_leaves_its_secret_nowhere,
    agents::no_sequence_of_steps_on_real_vms_widens_a_permission,
    agents::slow_no_random_sequence_does,
    browser::devtools_are_only_for_who_has_the_secret,
    browser::slow_a_login_survives_a_fork,
    workspaces::stale_work_merges_and_a_retry_lands_once,
    workspaces::work_in_progress_is_saved_and_keeps_nothing_awake,
    workspaces::an_apply_that_cannot_be_undone_at_once_is_undone_with_no_call,
    workspaces::an_upstream_is_reached_with_a_token_that_is_not_kept,
    pools::a_home_fills_its_pools_from_the_latest_build,
    pools::a_home_keeps_to_its_memory_budget,
    remote::a_key_carries_its_tenant_role_and_ceiling_until_it_lapses,
    remote::a_mounted_router_limits_bodies_and_rates_and_counts_them,
    remote::a_token_leads_to_one_port_and_wakes_the_sandbox,
    remote::a_sidecar_asks_its_embedder_across_a_redeploy,
    roles::each_route_has_a_rule_and_keeps_to_it,
    roles::what_another_tenant_has_looks_absent,
    served::plain_http_reaches_the_same_operations,
    served::handles_outlast_a_restart_of_the_server,
    faults::a_checkpoint_on_a_full_disk_fails_and_the_next_is_right,
    faults::a_vmm_that_hangs_times_out_and_can_be_removed,
    faults::a_host_that_lacks_something_says_what,
    faults::a_damaged_or_foreign_checkpoint_is_refused,
    faults::a_root_that_cannot_boot_shows_the_console,
    images::settings_apply_in_order_and_a_rewind_keeps_them,
    images::an_image_needs_no_shell,
    images::a_tag_is_fetched_once_and_outlasts_its_registry,
    images::slow_a_hundred_creates_get_one_manifest,
    services::postgres_serves_a_host_client_in_a_sandbox_and_its_fork,
    services::programs_find_what_any_linux_has,
    services::slow_podman_runs_a_container,
    templates::steps_are_cached_by_content,
    templates::a_dockerfile_builds_as_in_docker,
    templates::a_build_that_fails_says_why,
    templates::a_template_that_cannot_be_restored_is_booted_again,
    templates::eviction_spares_what_is_needed,
    templates::a_backend_with_no_memory_checkpoints_conforms,
    walls::every_wall_that_is_reported_stands,
    walls::a_guest_keeps_to_the_disk_rate,
    lifecycle::a_home_keeps_templates_and_checkpoints_for_one_runtime_at_a_time,
    memory::a_checkpoint_stores_no_untouched_memory,
    memory::forks_share_the_pages_of_one_capture,
    walls::firecracker_runs_with_the_filter_that_is_beside_it,
    memory::firecracker_saves_the_changes_to_memory_above_3_gib,
    memory::firecracker_returns_freed_memory_to_the_host,
];

/// One runtime and one booted template, for every test that does not need its own.
#[derive(Clone)]
struct Fixture {
    runtime: Runtime,
    template: Template,
    storage: Arc<dyn Storage>,
    url: String,
    home: PathBuf,
    routes: Arc<web::Routes>,
}

impl Fixture {
    async fn new(home: &std::path::Path) -> Result<Self> {
        let storage = space_store::open(home)?;
        let runtime = builder(home).storage(storage.clone()).open().await?;
        let template =
            runtime.templates().build("debian").image(root()).memory(Size::mib(256)).await?;
        println!("on {} and {}", runtime.isolation(), runtime.storage().name);
        Ok(Self {
            url: remote::serve(space_server::Api::new(&runtime)?, home)?,
            runtime,
            template,
            storage,
            home: home.into(),
            routes: Arc::default(),
        })
    }

    async fn connected(self) -> Result<Self> {
        let key = self.runtime.keys().create(space_sandbox::Role::Admin).await?;
        Ok(Self { runtime: self.connect(&key.secret).await?, ..self })
    }

    fn empty_tenant(&self) -> Result<Runtime> {
        self.runtime.namespace(&u64::from_ne_bytes(space_core::random()).to_string())
    }

    /// A namespace of its own, with the template `debian`. That is cached, so nothing is booted.
    async fn tenant(&self) -> Result<Runtime> {
        let runtime = self.empty_tenant()?;
        runtime.templates().build("debian").image(root()).memory(Size::mib(256)).await?;
        Ok(runtime)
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

fn serve(runtime: &Runtime) -> Result<String> {
    let server = space_server::Server::bind(runtime)?;
    let url = server.url();
    tokio::spawn(server.run());
    Ok(url)
}

/// The directory of its VMM in `/proc`.
async fn process_of(sandbox: &Sandbox) -> Result<PathBuf> {
    let process = PathBuf::from(format!("/proc/{}", sandbox.inspect().await?.vmm_pid.unwrap()));
    // Tests take the absence of this for the end of the process.
    std::fs::read_link(process.join("cwd"))?;
    Ok(process)
}

/// The volume that a VMM has its disk in.
fn directory_of(process: &std::path::Path) -> Option<PathBuf> {
    Some(std::fs::read_link(process.join("fd/101")).ok()?.parent()?.into())
}

async fn signal_vmm(sandbox: &Sandbox, signal: Signal) -> Result<()> {
    let pid = Pid::from_raw(sandbox.inspect().await?.vmm_pid.unwrap().cast_signed());
    Ok(kill_process(pid.unwrap(), signal).map_err(std::io::Error::from)?)
}

async fn files_of(storage: &dyn Storage, checkpoint: CheckpointId) -> Result<PathBuf> {
    let volumes = storage.list(Shelf::Checkpoints).await?;
    Ok(storage
        .path(volumes.iter().find(|it| it.key().starts_with(&checkpoint.to_string())).unwrap()))
}

/// The next event of `sandbox` that `pick` takes.
async fn event<T>(
    events: &mut Events,
    sandbox: &Sandbox,
    pick: impl Fn(EventKind) -> Option<T>,
) -> Result<T> {
    loop {
        let event = events.next().await.unwrap()?;
        if let Some(picked) =
            Some(event.kind).filter(|_| event.sandbox == sandbox.id()).and_then(&pick)
        {
            return Ok(picked);
        }
    }
}

/// A process that adds up the numbers that it is told, in its memory alone.
struct Adder(space_sandbox::ProcessId, u64);

impl Adder {
    async fn start(sandbox: &Sandbox) -> Result<Self> {
        let mut adder = sandbox.shell("t=0; while read n; do t=$((t + n)); echo $t; done");
        Ok(Self(adder.stdin(space_sandbox::Stdio::piped()).detached(true).spawn().await?.id(), 0))
    }

    /// Attaches anew each time, and goes on from where it had read to.
    async fn add(&mut self, sandbox: &Sandbox, number: u32) -> Result<u32> {
        use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
        let mut child = sandbox.attach(self.0).await?;
        let (mut output, mut line) = (child.stdout.take().unwrap(), String::new());
        output.seek(self.1);
        child.stdin.as_mut().unwrap().write_all(format!("{number}\n").as_bytes()).await?;
        self.1 += tokio::io::BufReader::new(output).read_line(&mut line).await? as u64;
        Ok(line.trim().parse().unwrap())
    }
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

/// What takes long, and adds little to the same test on an embedded runtime or in the lab.
fn is_slow(name: &str) -> bool {
    let is_lab = env::var_os("SPACE_TEST_BACKEND").is_some_and(|name| name == "firecracker");
    let repeated = ["connected::conformance::snapshots", "connected::conformance::stress"];
    name.contains("slow_")
        || repeated.iter().any(|it| name.starts_with(it))
        || name.starts_with("disk::blocks_that") && !is_lab
}

fn main() -> std::process::ExitCode {
    let can_mount = space_testbed::SmallDisk::prepare_process().is_ok();
    let (tokio, home) = (tokio::runtime::Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    let (shared, fleet) = (Arc::new(OnceCell::new()), Arc::new(OnceCell::new()));
    type Run = Box<dyn FnOnce(Fixture) -> BoxFuture<'static, Result<()>> + Send>;
    let trial = |name: String, run: Run| {
        let (tokio, home, shared) =
            (tokio.handle().clone(), home.path().to_owned(), shared.clone());
        let lacking = match () {
            () if env::var_os("SPACE_TEST_ROOT").is_none() => "needs `cargo xtask test`",
            () if name.contains("full_disk") && !can_mount => "needs root",
            () if name.contains("_s3_") && env::var_os("SPACE_TEST_WEED").is_none() => {
                "needs SeaweedFS"
            }
            () if name.contains("control_plane")
                && env::var_os("SPACE_TEST_POSTGRES").is_none() =>
            {
                "needs PostgreSQL"
            }
            () if is_slow(&name) && env::var_os("SPACE_TEST_SLOW").is_none() => "needs --slow",
            () if name.contains("::firecracker_")
                && env::var_os("SPACE_TEST_BACKEND").is_none_or(|name| name != "firecracker") =>
            {
                "needs the lab"
            }
            () => "",
        };
        let (is_clustered, fleet) = (name.starts_with(CLUSTERED), fleet.clone());
        let is_connected = is_clustered || name.starts_with("connected::");
        let test = async move {
            let fixture = match is_clustered {
                true => {
                    fleet
                        .get_or_init(async || cluster::fixture(&home.join("cluster")).await)
                        .await
                        .clone()?
                        .0
                }
                false => shared.get_or_init(|| Fixture::new(&home)).await.clone()?,
            };
            let fixture = if is_connected { fixture.connected().await? } else { fixture };
            tokio::time::timeout(LIMIT, run(fixture)).await.expect("the test hangs")
        };
        Trial::test(name, move || Ok(tokio.block_on(test).map_err(|error| format!("{error:?}"))?))
            .with_ignored_flag(!lacking.is_empty())
            .with_kind(lacking)
    };
    let mut trials = Vec::new();
    for (way, own) in [("", OWN), ("connected::", &[]), (CLUSTERED, OWN)] {
        let own = own.iter().filter(|it| {
            way != CLUSTERED || cluster::ALSO.iter().any(|also| it.name().starts_with(also))
        });
        // That one looks into the storage.
        let both =
            BOTH.iter().filter(|it| way != CLUSTERED || !it.name().ends_with("its_last_handle"));
        for case in ISOLATION.iter().chain(MEMORY_CHECKPOINTS) {
            let run = |it: Fixture| Box::pin(case.run(Subject::new(it.runtime, it.template))) as _;
            trials.push(trial(format!("{way}conformance::{}", case.name()), Box::new(run)));
        }
        for case in both.chain(own) {
            trials.push(trial(
                format!("{way}{}", case.name()),
                Box::new(|it| Box::pin(case.run(it))),
            ));
        }
    }
    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials);

    if let Some(Ok(Fixture { runtime, storage, .. })) = shared.get() {
        tokio.block_on(runtime.clone().close()).unwrap();
        assert_eq!(tokio.block_on(storage.list(Shelf::Scratch)).unwrap(), []);
    }
    if let Some(Ok((fixture, nodes, postgres))) = fleet.get() {
        let close = nodes.iter().chain([&fixture.runtime]).map(|it| it.clone().detach());
        tokio.block_on(futures::future::try_join_all(close)).unwrap();
        postgres.service.signal(Signal::QUIT);
    }
    // The VM of a durable sandbox outlives a test that fails, and would outlive this process.
    let children = std::fs::read_dir("/proc/self/task")
        .unwrap()
        .flat_map(|task| std::fs::read_to_string(task.unwrap().path().join("children")));
    for child in children.collect::<String>().split_whitespace() {
        let _ = kill_process(Pid::from_raw(child.parse().unwrap()).unwrap(), Signal::KILL);
    }
    conclusion.exit_code()
}
