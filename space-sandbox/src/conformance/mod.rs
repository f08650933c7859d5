//! What every backend must do, as tests to run against one of your own.
//!
//! Each of [`ISOLATION`] takes a [`Subject`], each of [`STORAGE`] an empty storage, each of
//! [`STATE`] an empty state store, each of [`NOTES`] an empty note store, each of [`CREDENTIALS`] a
//! [`Provider`], and each of [`POOL`] a pool. [`Subject::cases`] adds to [`ISOLATION`] the cases for
//! each capability that the backend declares.

mod commands;
mod files;
mod pool;
mod ports;
mod processes;
mod snapshots;
mod stress;

use std::{ffi::OsStr, sync::Arc, time::Duration};

pub use space_core::Case;
use space_core::{Pool, Result, cases};
pub use space_net::conformance::{CREDENTIALS, Provider};
pub use space_store::conformance::{CASES as STORAGE, NOTES, STATE};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::{
    Capability, Child, ChildInput, ChildOutput, ErrorKind, Runtime, Sandbox, Stdio, Template,
};

/// The cases for every [`Isolation`](crate::backend::Isolation).
pub const ISOLATION: &[Case<Subject>] = cases![
    commands::a_command_gets_its_arguments_and_gives_its_bytes,
    commands::a_command_that_cannot_start_says_why,
    commands::a_child_streams_both_ways,
    commands::a_paused_sandbox_stands_still_and_wakes_on_use,
    processes::a_timeout_kills_the_tree_and_keeps_the_output,
    processes::a_command_returns_when_it_exits,
    processes::every_byte_before_exit_arrives,
    processes::a_reader_that_stops_holds_up_nobody,
    processes::a_detached_process_is_listed_spooled_and_found_again,
    processes::signals_and_drops_reach_the_tree,
    processes::a_terminal_is_a_real_one,
    processes::a_command_starts_clean,
    stress::the_daemon_answers_through_a_fork_bomb,
    stress::the_daemon_answers_when_memory_and_disk_run_out,
    ports::a_port_is_reached_directly_and_through_a_forward,
    files::a_file_is_written_and_read,
    files::files_are_managed_under_any_name,
    files::a_write_belongs_to_its_user_and_is_all_or_nothing,
    files::a_tree_goes_in_and_out_unchanged,
    files::a_watch_sees_what_commands_do,
    snapshots::forks_have_their_own_disks,
    snapshots::forks_have_their_own_entropy_and_identity,
    snapshots::an_old_checkpoint_wakes_at_the_right_time,
    snapshots::a_checkpoint_needs_nothing_else,
    snapshots::a_checkpoint_boots_cold_at_another_size,
];

/// The cases for every [`Pool`].
pub const POOL: &[Case<Arc<dyn Pool>>] = cases![
    pool::with_room_each_count_is_within_its_bounds,
    pool::the_plan_is_within_the_budget,
    pool::no_pool_grows_at_the_cost_of_another,
];

/// The further cases for a backend with memory checkpoints.
pub const MEMORY_CHECKPOINTS: &[Case<Subject>] = cases![
    snapshots::forks_and_rewinds_keep_processes,
    snapshots::a_large_write_finishes_in_the_restored_sandbox,
    snapshots::a_template_holds_a_running_service,
    snapshots::memory_is_right_in_every_generation,
    snapshots::a_stream_goes_on_through_ten_checkpoints,
];

/// The further cases for a backend whose guests have a [Linux kernel](Capability::LinuxKernel).
pub const LINUX_KERNEL: &[Case<Subject>] = cases![commands::a_guest_that_panics_says_so];

/// A runtime on the backend under test, and a template with Debian's essential packages and Python.
#[derive(Clone, Debug)]
pub struct Subject {
    runtime: Runtime,
    template: Template,
}

impl Subject {
    /// Cases can share one subject, and run at the same time.
    pub fn new(runtime: Runtime, template: Template) -> Self {
        Self { runtime, template }
    }

    /// The cases that its backend must pass, by what its [`IsolationInfo`](crate::IsolationInfo) declares.
    pub fn cases(&self) -> Vec<&'static Case<Subject>> {
        let memory =
            MEMORY_CHECKPOINTS.iter().filter(|_| self.runtime.isolation().memory_checkpoints);
        ISOLATION
            .iter()
            .chain(memory)
            .chain(LINUX_KERNEL.iter().filter(|_| self.is_linux()))
            .collect()
    }

    fn is_linux(&self) -> bool {
        self.runtime.isolation().has(Capability::LinuxKernel)
    }

    async fn sandbox(&self) -> Result<Sandbox> {
        self.runtime.sandboxes().create(&self.template).await
    }
}

/// What a shell line prints. It must succeed.
async fn sh(sandbox: &Sandbox, line: impl AsRef<OsStr>) -> Result<String> {
    let output = sandbox.shell(&line).output().await?;
    assert!(output.status.success(), "{:?}: {output:?}", line.as_ref());
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
}

/// Waits until a shell test holds in the guest.
async fn until(sandbox: &Sandbox, test: &str) -> Result<()> {
    let mut command = sandbox.shell(format!("until {test}; do sleep 0.05; done"));
    assert!(command.timeout(Duration::from_secs(300)).status().await?.success(), "never: {test}");
    Ok(())
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let fits = result.as_ref().is_err_and(|e| e.kind() == kind && e.to_string().contains(words));
    assert!(fits, "expected {kind:?} with {words:?}, got {result:?}");
}

/// A process that answers each line with a line.
struct Dialogue {
    child: Child,
    input: ChildInput,
    output: BufReader<ChildOutput>,
}

impl Dialogue {
    async fn start(sandbox: &Sandbox, line: &str) -> Result<Self> {
        Ok(Self::with(sandbox.shell(line).stdin(Stdio::piped()).spawn().await?, 0))
    }

    /// The same process in a fork, or after a rewind, where it had printed `offset` bytes.
    async fn find(&self, sandbox: &Sandbox, offset: u64) -> Result<Self> {
        Ok(Self::with(sandbox.attach(self.child.id()).await?, offset))
    }

    fn with(mut child: Child, offset: u64) -> Self {
        let (input, mut output) = child.stdin.take().zip(child.stdout.take()).expect("pipes");
        if offset > 0 {
            output.seek(offset);
        }
        Self { child, input, output: BufReader::new(output) }
    }

    fn offset(&self) -> u64 {
        self.output.get_ref().offset()
    }

    async fn say(&mut self, line: &str) -> Result<String> {
        self.input.write_all(format!("{line}\n").as_bytes()).await?;
        let mut answer = String::new();
        self.output.read_line(&mut answer).await?;
        Ok(answer.trim_end().to_owned())
    }
}

/// Bytes with no short period.
fn noise(length: usize) -> Vec<u8> {
    let words = (0..).map(|n: u64| n.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29));
    words.flat_map(u64::to_le_bytes).take(length).collect()
}
