//! Kills a runtime and its VMMs, fills their disk, or cuts their power, in the middle of each kind of
//! operation. Nothing acknowledged may be lost or wrong, and nothing may be left behind.
//!
//! The seed fixes the choices, and not where in an operation a blow lands.

mod footprint;
mod host;
mod hostile;
mod ledger;
mod project;
mod soak;
mod victim;

use std::{
    collections::BTreeMap,
    io::Write,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand, ValueEnum};
use fastrand::Rng;
use space_sandbox::{Backend, Runtime};
use space_testbed::SmallDisk;
use tokio::time::{sleep, timeout};

use crate::{
    host::Host,
    ledger::{Ledger, Operation, TEMPLATE},
    project::Project,
    victim::{Job, SandboxCount, Victim},
};

/// Only what hangs takes this long. After a power cut in an emulated lab, four guests may boot at once.
const PATIENCE: Duration = Duration::from_secs(900);
/// A run of this many kills goes on until it has made every kind of check.
const FULL_RUN: usize = 30;
const MAX_EXTRA_ROUNDS: usize = 200;

#[derive(Parser)]
#[command(args_override_self = true)]
struct Arguments {
    #[command(flatten)]
    plan: Plan,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Args)]
struct Plan {
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many times the runtime or a VMM is killed, or the disk is filled, during an operation
    #[arg(long, default_value_t = 500)]
    kills: usize,
    /// How many times the lab's power is cut, during an operation or just after it
    #[arg(long, default_value_t = 0, requires = "lab")]
    power_cuts: usize,
    /// Deal only this kind of blow, apart from power cuts
    #[arg(long)]
    only: Option<Blow>,
    /// Keep checkpoints in a plain directory, and not on Btrfs
    #[arg(long)]
    plain: bool,
    /// The image of a machine to run in, on Firecracker
    #[arg(long)]
    lab: Option<String>,
    /// A root filesystem on the machine under test, as a tar archive
    #[arg(long, env = "SPACE_TEST_SMALL_ROOT", default_value = "")]
    root: String,
    /// One that has Git
    #[arg(long, env = "SPACE_TEST_ROOT", default_value = "")]
    git_root: String,
    #[arg(long, env = "SPACE_TEST_BACKEND", default_value_t)]
    backend: Backend,
}

#[derive(Subcommand)]
enum Role {
    /// Run guests that misbehave, beside one that does not
    Hostile,
    /// Take sandboxes through random lives, and check that the runtime holds no more than before
    Soak {
        #[arg(default_value_t = 2000)]
        lives: u64,
    },
    #[command(hide = true)]
    Victim {
        #[command(flatten)]
        victim: Victim,
        #[command(subcommand)]
        job: Job,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Blow {
    Runtime,
    Vmm,
    /// The disk is full for up to two seconds.
    Fill,
    #[value(skip)]
    Power,
}

/// The cause of a failure is the last line.
fn main() -> ExitCode {
    start()
        .inspect_err(|error| eprintln!("{error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn start() -> Result<()> {
    let Arguments { plan, role } = Arguments::parse();
    let can_mount = role.is_none() && plan.lab.is_none() && SmallDisk::prepare_process().is_ok();
    play(plan, role, can_mount.then(|| SmallDisk::tmpfs(4)).transpose()?)
}

#[tokio::main]
async fn play(plan: Plan, role: Option<Role>, own_disk: Option<SmallDisk>) -> Result<()> {
    match role {
        Some(Role::Hostile) => return hostile::run(tempfile::tempdir()?.path(), &plan).await,
        Some(Role::Soak { lives }) => {
            return soak::run(tempfile::tempdir()?.path(), &plan, lives).await;
        }
        Some(Role::Victim { victim, job }) => {
            // Nobody reads what a runtime prints after its port.
            let _ = writeln!(std::io::stdout(), "{}", victim.perform(job).await?);
            return Ok(());
        }
        None => {}
    }
    let directory = tempfile::tempdir()?;
    let host = Host::new(directory.path(), &plan, own_disk).await?;
    let outcome = run(&host, &plan).await;
    host.clear_away().await.and(outcome)
}

async fn eventually<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(_) if began.elapsed() < PATIENCE / 2 => sleep(Duration::from_millis(20)).await,
            outcome => return outcome,
        }
    }
}

struct Run<'a> {
    host: &'a Host,
    runtime: Runtime,
    ledger: Ledger,
    project: Project,
    random: Rng,
    /// How long each kind of operation took when it last ran to its end.
    durations: BTreeMap<String, Duration>,
    /// The blows, by the kind of operation that they fell in, or `just after` one.
    tally: BTreeMap<(Blow, String), usize>,
}

async fn run(host: &Host, plan: &Plan) -> Result<()> {
    let began = Instant::now();
    let runtime = host.start().await?;
    println!("seed {}, on {} and {}", plan.seed, runtime.isolation(), runtime.storage().name);
    if !host.can_fill() {
        ensure!(plan.only != Some(Blow::Fill), "a filesystem of its own needs root");
        println!("The disk will not be filled: a filesystem of its own needs root.");
    }
    ledger::build_template(&runtime, &plan.root).await?;
    host.perform::<project::Listing>(Job::Project).await?;
    project::start(&runtime, &host.victim.project(), &plan.git_root).await?;
    let (ledger, project, durations, tally) = Default::default();
    let random = Rng::with_seed(plan.seed);
    let mut run = Run { host, runtime, ledger, project, random, durations, tally };
    let mut extra_rounds = 0;
    for round in 1.. {
        let count = |is_cut| {
            run.tally
                .iter()
                .filter(move |((blow, during), _)| {
                    (*blow == Blow::Power) == is_cut && (is_cut || during != JUST_AFTER)
                })
                .map(|(_, count)| count)
                .sum()
        };
        let kills = plan.kills.saturating_sub(count(false));
        let cuts = plan.power_cuts.saturating_sub(count(true));
        if kills + cuts == 0 {
            // By chance, a short run may have had no apply that came through, or no recovery.
            if plan.kills < FULL_RUN || plan.only.is_some() || run.has_made_every_check() {
                break;
            }
            extra_rounds += 1;
            ensure!(extra_rounds <= MAX_EXTRA_ROUNDS, "a kind of check has never run");
        } else if round % 10 == 0 {
            println!("after {:.0?}, {kills} kills and {cuts} power cuts are left", began.elapsed());
        }
        let blow = if cuts > 0 && run.random.usize(..kills + cuts) < cuts {
            Blow::Power
        } else if let Some(only) = plan.only {
            only
        } else if host.can_fill() && run.random.u8(..6) == 0 {
            Blow::Fill
        } else {
            [Blow::Runtime, Blow::Vmm][run.random.usize(..2)]
        };
        let outcome = timeout(PATIENCE, run.round(blow)).await.context("it hangs").flatten();
        outcome.with_context(|| format!("round {round}, with {:?}", run.ledger))?;
    }
    run.finish().await?;
    for ((blow, during), count) in &run.tally {
        println!("{:8} {during:11} {count}", format!("{blow:?}").to_lowercase());
    }
    println!(
        "{} checkpoints were restored and right, {} recoveries kept what was synced, {} applies \
         were whole, and nothing is left. That took {:.0?}.",
        run.ledger.verified,
        run.ledger.recoveries,
        run.project.applied,
        began.elapsed()
    );
    Ok(())
}

const JUST_AFTER: &str = "just after";

impl Run<'_> {
    fn has_made_every_check(&self) -> bool {
        ![self.ledger.verified, self.ledger.recoveries, self.project.applied].contains(&0)
    }

    async fn disks_of_all_but(&self, names: &[String]) -> Result<Vec<String>> {
        let mut listed = self.runtime.sandboxes().list().await?;
        listed.retain(|info| info.name.as_ref().is_none_or(|name| !names.contains(name)));
        let vmms = listed.iter().filter_map(|info| info.vmm_pid).collect();
        let disks: Vec<Option<String>> = self.host.perform(Job::Disks { vmms }).await?;
        disks.into_iter().collect::<Option<_>>().context("a VMM has just been replaced")
    }

    async fn round(&mut self, blow: Blow) -> Result<()> {
        let operation = self.ledger.prepare(&self.runtime, &mut self.random).await?;
        // This one must go with the runtime.
        let ephemeral =
            match matches!(blow, Blow::Runtime | Blow::Power) && self.random.u8(..8) == 0 {
                true => Some(self.runtime.sandboxes().create(TEMPLATE).await?),
                false => None,
            };
        let doomed = match &ephemeral {
            Some(sandbox) => Some(sandbox.inspect().await?.vmm_pid.context("it has no VMM")?),
            None => None,
        };
        if let Some(pid) = doomed {
            let census: SandboxCount = self.host.perform(Job::SandboxCount).await?;
            ensure!(census.vmms.contains(&pid), "the census does not see a VMM");
        }
        let mut subjects = operation.subjects();
        // Only a VMM that the operation uses or starts is killed.
        let spared = match blow {
            Blow::Vmm => eventually(async || self.disks_of_all_but(&subjects).await).await?,
            _ => Vec::new(),
        };
        if blow == Blow::Power {
            let listed = self.runtime.sandboxes().list().await?;
            subjects.extend(listed.into_iter().filter_map(|info| info.name));
        }
        let kind = operation.kind();
        let share = self.random.f64();
        // A missing fsync shows best just after the reply.
        let (reach, strikes_after) =
            if blow == Blow::Power { (2.0, true) } else { (1.25, self.random.u8(..3) == 0) };
        let delay = self.durations.get(&kind).map_or(PATIENCE, |last| last.mul_f64(reach * share));
        let runtime = self.runtime.clone();
        let sent = operation.clone();
        let began = Instant::now();
        let mut work = tokio::spawn(async move { sent.perform(&runtime).await });
        let mut reply = timeout(delay, &mut work).await.ok();
        if let Some(reply) = &reply {
            ensure!(matches!(reply, Ok(Ok(_))), "{operation:?} failed by itself: {reply:?}");
            self.durations.insert(kind.clone(), began.elapsed());
        }
        let has_struck = match blow {
            _ if reply.is_some() && !strikes_after => false,
            Blow::Runtime => self.host.perform(Job::KillRuntime).await?,
            Blow::Vmm => self.host.perform::<Option<u32>>(Job::KillVmm { spared }).await?.is_some(),
            Blow::Fill => {
                self.host.perform::<bool>(Job::Fill).await?;
                sleep(Duration::from_secs(2).mul_f64(self.random.f64())).await;
                self.host.perform(Job::Free).await?
            }
            Blow::Power => self.host.cut_power().await.map(|()| true)?,
        };
        let was_under_way = reply.is_none();
        if was_under_way {
            reply = Some(work.await);
        }
        let reply = reply.context("it has ended")??;
        ensure!(has_struck || reply.is_ok(), "{operation:?} failed by itself: {reply:?}");
        let reply = reply.ok();
        if has_struck {
            // A runtime that has answered was killed too late.
            let is_during =
                was_under_way && (matches!(blow, Blow::Vmm | Blow::Fill) || reply.is_none());
            *self
                .tally
                .entry((blow, if is_during { kind } else { JUST_AFTER.into() }))
                .or_default() += 1;
            self.ledger.struck =
                if matches!(blow, Blow::Vmm | Blow::Power) { subjects } else { Vec::new() };
        }
        if let Some(pid) = doomed.filter(|_| has_struck && blow == Blow::Runtime) {
            eventually(async || {
                let census: SandboxCount = self.host.perform(Job::SandboxCount).await?;
                ensure!(!census.vmms.contains(&pid), "an ephemeral VMM has outlived its runtime");
                Ok(())
            })
            .await?;
        }
        if has_struck && matches!(blow, Blow::Runtime | Blow::Power) {
            self.runtime = self.host.start().await?;
        }
        drop(ephemeral);
        let check = async {
            eventually(async || {
                ledger::check_leaks(&self.runtime, self.host.perform(Job::SandboxCount).await?)
                    .await
            })
            .await?;
            let is_apply = matches!(operation, Operation::Apply);
            let attempt = is_apply.then_some((self.ledger.last, reply.is_some()));
            let listing = eventually(async || {
                let listing = self.host.perform(Job::Project).await?;
                // A disk that was too full for an apply may have been too full for undoing it.
                let may_be_undone_late = blow == Blow::Fill && reply.is_none();
                ensure!(!may_be_undone_late || !project::has_stage(&listing), "it is not undone");
                Ok(listing)
            });
            self.project.check(listing.await?, attempt)?;
            self.ledger.note(operation.clone(), reply, blow == Blow::Vmm && was_under_way)?;
            self.ledger.check(&self.runtime).await
        };
        check.await.with_context(|| {
            format!("after {operation:?} gave {reply:?}, struck ({has_struck}) by {blow:?}")
        })
    }

    async fn finish(&mut self) -> Result<()> {
        let census: SandboxCount = self.host.perform(Job::SandboxCount).await?;
        ensure!(census.runtimes > 0 && !census.checkpoints.is_empty(), "{census:?} sees nothing");
        ensure!(
            census.attachments > 0 || !self.host.has_loop_image(),
            "{census:?} sees no loop device"
        );
        self.ledger.verify(&self.runtime, 0).await?;
        for info in self.runtime.sandboxes().list().await? {
            self.runtime.sandboxes().get(info.id).await?.remove().await?;
        }
        // These were taken, but the runtime died before it could say so.
        for checkpoint in self.runtime.checkpoints().list().await? {
            ensure!(
                checkpoint.reason() == space_sandbox::Reason::Asked,
                "{checkpoint:?} has outlived its sandbox"
            );
            self.runtime.checkpoints().remove(checkpoint.id()).await?;
        }
        self.runtime.clone().shutdown().await.context("the shutdown")?;
        eventually(async || {
            let census: SandboxCount = self.host.perform(Job::SandboxCount).await?;
            ensure!(
                census.runtimes
                    + census.vmms.len()
                    + census.attachments
                    + census.scratch
                    + census.checkpoints.len()
                    == 0,
                "{census:?} is left"
            );
            Ok(())
        })
        .await
    }
}
