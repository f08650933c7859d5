//! How a test says where it runs and what it needs.
//!
//! ```ignore
//! #[apply(vm_test!)]
//! #[also(Connected, InLab)]
//! #[needs(Root)]
//! async fn a_full_disk_pauses_writers(fixture: Fixture) -> Result<()> { ... }
//! ```
//!
//! That registers it. Each test runs on an embedded runtime, and in the places that [`Also`] lists.
//! One that lacks a [`Need`] is reported as ignored, with the reason.

use std::env;

use futures::future::BoxFuture;
pub(crate) use macro_rules_attribute::apply;
use space_sandbox::{
    Backend, Result,
    conformance::{Case, ISOLATION, LINUX_KERNEL, MEMORY_CHECKPOINTS, Subject},
};

use crate::Fixture;

/// Where a test runs, beside an embedded runtime on gVisor, or on QEMU if it needs a VM.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Also {
    /// Through a client that is connected over TLS.
    Connected,
    /// Through a control plane, under `--slow`. It may not use the home or the storage of its runtime.
    OnCluster,
    /// On QEMU, because what it tests is done in another way in a VM.
    OnQemu,
    /// On QEMU, and on Firecracker and Btrfs, because what it tests depends on the backend.
    InLab,
    /// The same, and in the short lab too, which has checkpoints, memory and confinement.
    InShortLab,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    /// To mount a small disk.
    Root,
    S3,
    Postgres,
    Firecracker,
    Gvisor,
    /// Firecracker or QEMU.
    Vm,
    /// It runs only under `--slow`.
    Time,
    /// The same, unless it is in the lab.
    TimeOnQemu,
}

/// How a test reaches its runtime.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Way {
    Embedded,
    Connected,
    Cluster,
}

impl Way {
    pub(crate) fn prefix(self) -> &'static str {
        match self {
            Self::Embedded => "",
            Self::Connected => "connected::",
            Self::Cluster => "on_cluster::",
        }
    }
}

/// What [`vm_test`] registers.
pub(crate) struct Declared {
    pub(crate) path: &'static str,
    pub(crate) also: &'static [Also],
    pub(crate) needs: &'static [Need],
    pub(crate) run: fn(Fixture) -> BoxFuture<'static, Result<()>>,
}

inventory::collect!(Declared);

macro_rules! vm_test {
    (
        $(#[doc = $doc:literal])*
        $(#[also($($also:ident),+)])?
        $(#[needs($($need:ident),+)])?
        async fn $name:ident $($rest:tt)*
    ) => {
        $(#[doc = $doc])*
        async fn $name $($rest)*

        inventory::submit!($crate::catalog::Declared {
            path: concat!(module_path!(), "::", stringify!($name)),
            also: &[$($($crate::catalog::Also::$also),+)?],
            needs: &[$($($crate::catalog::Need::$need),+)?],
            run: |fixture| Box::pin($name(fixture)),
        });
    };
}
pub(crate) use vm_test;

/// The conformance cases that are in the short lab. The whole lab has them all.
const SHORT_LAB_CASES: [&str; 7] = [
    "ports::a_port_is_reached_directly_and_through_a_forward",
    "snapshots::forks_have_their_own_disks",
    "snapshots::forks_have_their_own_entropy_and_identity",
    "snapshots::an_old_checkpoint_wakes_at_the_right_time",
    "snapshots::a_checkpoint_needs_nothing_else",
    "snapshots::forks_and_rewinds_keep_processes",
    "snapshots::memory_is_right_in_every_generation",
];

/// The modules of the conformance suite that take long, and add little when they are connected.
const SLOW_WHEN_CONNECTED: [&str; 2] = ["snapshots", "stress"];

#[derive(Clone, Copy)]
pub(crate) enum Test {
    Declared(&'static Declared),
    Conformance(&'static Case<Subject>),
}

fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some()
}

impl Test {
    pub(crate) fn name(self) -> String {
        match self {
            Self::Declared(test) => test.path.split_once("::").unwrap().1.into(),
            Self::Conformance(case) => format!("conformance::{}", case.name()),
        }
    }

    fn runs(self, place: Also) -> bool {
        match self {
            Self::Declared(test) => test.also.contains(&place),
            Self::Conformance(case) => {
                place != Also::InShortLab || SHORT_LAB_CASES.contains(&case.name())
            }
        }
    }

    fn needs(self, way: Way) -> Vec<Need> {
        let mut needs = match self {
            Self::Declared(test) => test.needs.to_vec(),
            Self::Conformance(case) => {
                let module = case.name().split_once("::").unwrap().0;
                let is_slow = way == Way::Connected && SLOW_WHEN_CONNECTED.contains(&module);
                let needs_vm = LINUX_KERNEL.iter().any(|it| it.name() == case.name());
                [is_slow.then_some(Need::Time), needs_vm.then_some(Need::Vm)]
                    .into_iter()
                    .flatten()
                    .collect()
            }
        };
        if way == Way::Cluster {
            needs.extend([Need::Postgres, Need::Time]);
        }
        needs
    }

    /// Why it cannot run here, if it cannot.
    pub(crate) fn lacking(self, way: Way, can_mount: bool) -> Option<&'static str> {
        if !is_set("SPACE_TEST_ROOT") {
            return Some("needs `cargo xtask test`");
        }
        let is_firecracker = crate::backend() == Backend::Firecracker;
        let is_gvisor = crate::backend() == Backend::Gvisor;
        self.needs(way).into_iter().find_map(|need| {
            let (is_met, reason) = match need {
                Need::Root => (can_mount, "needs root"),
                Need::S3 => (is_set("SPACE_TEST_WEED"), "needs SeaweedFS"),
                Need::Postgres => (is_set("SPACE_TEST_POSTGRES"), "needs PostgreSQL"),
                Need::Firecracker => (is_firecracker, "needs the lab"),
                Need::Gvisor => (is_gvisor, "needs gVisor"),
                Need::Vm => (!is_gvisor, "needs a VM"),
                Need::Time => (is_set("SPACE_TEST_SLOW"), "needs --slow"),
                Need::TimeOnQemu => (is_firecracker || is_set("SPACE_TEST_SLOW"), "needs --slow"),
            };
            (!is_met).then_some(reason)
        })
    }

    pub(crate) async fn run(self, fixture: Fixture) -> Result<()> {
        match self {
            Self::Declared(test) => (test.run)(fixture).await,
            Self::Conformance(case) => {
                case.run(Subject::new(fixture.runtime, fixture.template)).await
            }
        }
    }
}

/// Each test in each way that it runs. `SPACE_TEST_LAB`, which is `whole` or `short`, selects the lab's.
/// `SPACE_TEST_BESIDE_GVISOR` leaves out those that another run has on gVisor, and that are the same on a VM.
pub(crate) fn selected() -> Vec<(Test, Way)> {
    let cases = || ISOLATION.iter().chain(MEMORY_CHECKPOINTS).chain(LINUX_KERNEL);
    for name in SHORT_LAB_CASES {
        assert!(cases().any(|case| case.name() == name), "there is no conformance case {name}");
    }
    let mut declared = Vec::from_iter(inventory::iter::<Declared>);
    declared.sort_by_key(|test| test.path);
    let tests = cases().map(Test::Conformance).chain(declared.into_iter().map(Test::Declared));
    let tests = Vec::from_iter(tests);

    let lab = env::var("SPACE_TEST_LAB").ok();
    let is_selected = |test: Test, way: Way| match (lab.as_deref(), way) {
        (None, _) if is_set("SPACE_TEST_BESIDE_GVISOR") && !test.needs(way).contains(&Need::Vm) => {
            let places = [Also::OnQemu, Also::InLab, Also::InShortLab];
            way == Way::Embedded && places.into_iter().any(|place| test.runs(place))
        }
        (None, Way::Embedded) => true,
        (None, Way::Connected) => test.runs(Also::Connected),
        (None, Way::Cluster) => test.runs(Also::OnCluster),
        (Some("short"), Way::Embedded) => test.runs(Also::InShortLab),
        (Some(_), Way::Embedded) => test.runs(Also::InShortLab) || test.runs(Also::InLab),
        (Some(_), _) => false,
    };
    let ways = [Way::Embedded, Way::Connected, Way::Cluster].into_iter();
    let all = ways.flat_map(|way| tests.iter().map(move |test| (*test, way)));
    all.filter(|(test, way)| is_selected(*test, *way)).collect()
}
