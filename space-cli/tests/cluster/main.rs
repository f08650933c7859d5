//! A cluster of real processes and VMs, on PostgreSQL and SeaweedFS. The tests share it, one after
//! another, and each leaves it whole and empty.
#![allow(clippy::unwrap_used)]

mod features;
mod kubernetes;
mod losses;
mod outages;

use std::{
    env, fs,
    net::TcpListener,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use libtest_mimic::{Arguments, Trial};
use space_core::{Case, cases, lock};
use space_origin::Origin;
use space_sandbox::{
    Checkpoint, CreateSandbox, ErrorKind, Permissions, Policy, Result, Rule, Runtime, Sandbox,
    Size, Timeline,
};
use space_testbed::{Cluster, Member};
use tokio::task::block_in_place;

const SPACE: &str = env!("CARGO_BIN_EXE_space");
const API: &str = "api.example.test";
const TOKEN: &str = "sk-live-0123456789abcdef";
/// Only a test that hangs takes this long.
const LIMIT: Duration = Duration::from_secs(900);

/// A variable that `cargo xtask test` sets, and what a test says if it is not set.
struct Need {
    variable: &'static str,
    reason: &'static str,
}

const ALWAYS_NEEDED: [Need; 3] = [
    Need { variable: "SPACE_TEST_ROOT", reason: "needs `cargo xtask test`" },
    Need { variable: "SPACE_TEST_POSTGRES", reason: "needs PostgreSQL" },
    Need { variable: "SPACE_TEST_WEED", reason: "needs SeaweedFS" },
];
const TIME: Need = Need { variable: "SPACE_TEST_SLOW", reason: "needs --slow" };
const API_SERVER: Need = Need { variable: "SPACE_TEST_KUBERNETES", reason: "needs Kubernetes" };

const QUICK: &[Case<Arc<Rig>>] = cases![
    features::members_know_each_other_and_share_their_keys,
    features::a_move_sends_the_state_ahead,
    losses::a_drained_nodes_processes_go_on_elsewhere,
    outages::a_member_does_not_start_with_a_bucket_that_is_wrong,
];

/// These run only under `--slow`.
const SLOW: &[Case<Arc<Rig>>] = cases![
    features::a_team_works_across_nodes,
    features::e2b_builds_from_files_that_a_control_plane_got,
    features::a_full_node_gives_way_and_pools_are_shared,
    features::another_cluster_starts_from_a_checkpoint_that_is_then_collected,
    losses::a_control_plane_is_killed_in_a_request,
    losses::a_node_that_restarts_adopts_its_vms_and_one_that_ends_drains,
    losses::a_killed_nodes_sandboxes_come_back,
    losses::a_frozen_node_has_no_outside_effect,
    outages::a_node_gets_back_to_its_vms_while_the_bucket_is_away,
    outages::the_database_and_the_bucket_are_restarted_under_load,
];

/// So do these, which need a Kubernetes API server as well.
const KUBERNETES: &[Case<Arc<Rig>>] = cases![
    kubernetes::a_machine_is_held_until_its_sandboxes_have_moved,
    kubernetes::the_chart_installs_and_a_resource_becomes_a_vm,
];

/// Two control planes and three nodes, each of which has room for three sandboxes.
struct Rig {
    cluster: Mutex<Cluster>,
    key: String,
    /// One for each control plane.
    clients: [Runtime; 2],
    origin: Origin,
    /// Where `raw.example.test:9000` leads.
    raw: TcpListener,
}

impl Rig {
    async fn start() -> Result<Arc<Self>> {
        // Beside other tests, a node may get no processor for seconds.
        let lease = if env::var_os("SPACE_TEST_SLOW").is_some() { "12s" } else { "120s" };
        let origin = Origin::start(TOKEN).await.unwrap();
        let raw = TcpListener::bind("127.0.0.1:0")?;
        let mut cluster = block_in_place(|| Cluster::start(SPACE.as_ref(), lease)).unwrap();
        let config = format!(
            "[upstream]\nextra_ca = {:?}\n[upstream.hosts]\n'{API}:443' = '{}'\n'raw.example.test:9000' = '{}'",
            origin.authority(),
            origin.https,
            raw.local_addr()?
        );
        for home in ["node-1", "node-2", "node-3"].map(|name| cluster.home(name)) {
            fs::create_dir(&home).and_then(|()| fs::write(home.join("config.toml"), &config))?;
        }
        let options = ["--memory-budget=768M", &backend_option(), "--log=info"];
        block_in_place(|| cluster.grow(2, 3, &options)).unwrap();
        let key = cluster.admin_key(&cluster.controls[0]).unwrap();
        let connect = |n: usize| Runtime::connect(&cluster.controls[n].url).key(&*key);
        let clients = [connect(0).await?, connect(1).await?];
        clients[0].templates().build("debian").image(root()).memory(Size::mib(256)).await?;
        Ok(Arc::new(Self { cluster: cluster.into(), key, clients, origin, raw }))
    }

    fn cluster(&self) -> MutexGuard<'_, Cluster> {
        lock(&self.cluster)
    }

    fn sql(&self, statement: &str) -> String {
        block_in_place(|| self.cluster().postgres.query(statement)).unwrap()
    }

    fn with<T>(&self, name: &str, work: impl FnOnce(&mut Member) -> T) -> T {
        let cluster = &mut *self.cluster();
        let mut members = cluster.nodes.iter_mut().chain(&mut cluster.controls);
        block_in_place(|| work(members.find(|member| member.name == name).unwrap()))
    }

    fn restart(&self, name: &str) {
        self.with(name, |member| member.service.restart().and_then(|()| member.wait())).unwrap()
    }

    /// One that takes no checkpoint by itself, and may use the origin with a secret of its own.
    fn create(&self, name: &str) -> CreateSandbox {
        let policy = Policy::new().allow(Rule::host(API).secret("TOKEN"));
        let create = self.clients[0].sandboxes().create("debian").name(name);
        create
            .permissions(Permissions::all())
            .timeline(Timeline::off())
            .policy(policy)
            .secret("TOKEN", TOKEN)
    }

    /// Moves a sandbox to a node, while the others seem to have no room.
    async fn put_on(&self, sandbox: &Sandbox, node: &str) -> Result<()> {
        if node_of(sandbox).await? != node {
            self.sql(&format!("UPDATE space.nodes SET memory = 0 WHERE name <> '{node}'"));
            sandbox.relocate().await.and(sandbox.resume().await)?;
            self.sql("UPDATE space.nodes SET memory = 768 << 20");
        }
        assert_eq!(node_of(sandbox).await?, node);
        Ok(())
    }

    /// Gives each of these a node of its own.
    async fn spread(&self, sandboxes: &[Sandbox]) -> Result<()> {
        for (n, sandbox) in (1..).zip(sandboxes) {
            self.put_on(sandbox, &format!("node-{n}")).await?;
        }
        Ok(())
    }

    /// The same sandbox, through the other control plane.
    async fn twin(&self, sandbox: &Sandbox) -> Result<Sandbox> {
        self.clients[1].sandboxes().get(sandbox.id()).await
    }

    async fn uploaded(&self, checkpoint: &Checkpoint) {
        let get = async || self.clients[1].checkpoints().get(checkpoint.id()).await;
        until(async || get().await.is_ok_and(|it| it.is_uploaded())).await
    }

    async fn empty(&self) -> Result<()> {
        for info in self.clients[1].sandboxes().list().await? {
            // An ephemeral one may be on its way out.
            if let Ok(sandbox) = self.clients[1].sandboxes().get(info.id).await {
                sandbox.remove().await?;
            }
        }
        for checkpoint in self.clients[1].checkpoints().list().await? {
            self.clients[1].checkpoints().remove(checkpoint.id()).await?;
        }
        self.origin.seen();
        let nodes = async || self.clients[1].nodes().list().await.unwrap();
        until(async || nodes().await.iter().all(|it| it.sandboxes == 0 && it.used.as_bytes() == 0))
            .await;
        assert_eq!(nodes().await.iter().filter(|it| it.url.is_some() && !it.draining).count(), 3);
        until(async || self.cluster().nodes.iter().all(|node| node.children().is_empty())).await;
        Ok(())
    }
}

fn backend_option() -> String {
    format!("--backend={}", env::var("SPACE_TEST_BACKEND").unwrap_or("qemu".into()))
}

fn root() -> String {
    format!("tar:{}", env::var("SPACE_TEST_ROOT").unwrap())
}

async fn until<F: Future<Output = bool>>(condition: impl Fn() -> F) {
    while !condition().await {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn sh(sandbox: &Sandbox, line: &str) -> Result<String> {
    let output = sandbox.shell(line).output().await?;
    assert!(output.status.success(), "{line}: {output:?}");
    Ok(String::from_utf8(output.stdout).unwrap().trim_end().to_owned())
}

async fn node_of(sandbox: &Sandbox) -> Result<String> {
    Ok(sandbox.inspect().await?.node.unwrap_or_default())
}

/// A request that the origin takes only with the secret.
const CALL: &str = r#"curl -fsSo /dev/null -H "Authorization: Bearer $TOKEN" https://api.example.test/private/echo"#;

/// Starts a process that counts, in its memory alone, and tells a file of each number.
async fn start_counter(sandbox: &Sandbox) -> Result<()> {
    let line = "n=0; while :; do n=$((n + 1)); echo $$ $n > /dev/shm/n; mv /dev/shm/n /dev/shm/count; sleep 0.5; done";
    sandbox.shell(line).detached(true).spawn().await.map(drop)
}

/// Waits for the next number, and gives it with the id of the process.
async fn count(sandbox: &Sandbox) -> Result<(u32, u32)> {
    let line =
        sh(sandbox, "cd /dev/shm; rm -f count; until cat count 2> /dev/null; do sleep 0.2; done")
            .await?;
    let (pid, number) = line.split_once(' ').unwrap();
    Ok((pid.parse().unwrap(), number.parse().unwrap()))
}

async fn assert_counts_on(sandbox: &Sandbox, before: (u32, u32)) -> Result<()> {
    let now = count(sandbox).await?;
    assert!(now.0 == before.0 && now.1 > before.1, "{before:?} has become {now:?}");
    Ok(())
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{words}: {error:?}");
}

fn main() -> std::process::ExitCode {
    let tokio = tokio::runtime::Runtime::new().unwrap();
    let shared = Arc::new(Mutex::new(None));
    let trial = |case: &'static Case<Arc<Rig>>, needs: &[Need]| {
        let mut needs = ALWAYS_NEEDED.iter().chain(needs);
        let lacking =
            needs.find(|need| env::var_os(need.variable).is_none()).map_or("", |it| it.reason);
        let tokio = tokio.handle().clone();
        let shared = shared.clone();
        let test = move || {
            // After a failure the next test gets a new one.
            let rig = lock(&shared).take().map_or_else(|| tokio.block_on(Rig::start()), Ok)?;
            let own = rig.clone();
            let run = async move {
                case.run(own.clone()).await?;
                own.empty().await
            };
            let run = tokio
                .spawn(async { tokio::time::timeout(LIMIT, run).await.expect("the test hangs") });
            let outcome = tokio.block_on(run).map_err(|error| error.to_string());
            let outcome = outcome.and_then(|outcome| outcome.map_err(|error| format!("{error:?}")));
            if outcome.is_err() {
                let cluster = rig.cluster();
                let members = cluster.controls.iter().chain(&cluster.nodes);
                members.for_each(|it| println!("{} has logged:\n{}", it.name, it.service.log()));
            }
            outcome.map(|()| *lock(&shared) = Some(rig)).map_err(Into::into)
        };
        Trial::test(case.name(), test).with_ignored_flag(!lacking.is_empty()).with_kind(lacking)
    };
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let groups: [(_, &[Need]); 3] =
        [(QUICK, &[]), (SLOW, &[TIME]), (KUBERNETES, &[TIME, API_SERVER])];
    let trials =
        groups.iter().flat_map(|(cases, needs)| cases.iter().map(|case| trial(case, needs)));
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}
