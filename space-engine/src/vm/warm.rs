//! Keeps the memory of the sandboxes that were suspended last in the page cache, for a quick wake.

use std::{
    any::Any,
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use space_core::{Machine, SandboxId, lock};

/// Each holds a file open. The kernel still takes its pages when it needs them.
const MAX_SANDBOXES: usize = 64;

/// The oldest is first.
#[derive(Debug, Default)]
pub(crate) struct WarmMemory(Mutex<VecDeque<(SandboxId, Arc<dyn Any + Send + Sync>)>>);

impl WarmMemory {
    /// Keeps what the VM of `sandbox` has saved last.
    pub(crate) fn keep(&self, sandbox: SandboxId, machine: &dyn Machine) {
        let mut kept = lock(&self.0);
        kept.retain(|(id, _)| *id != sandbox);
        kept.extend(machine.saved_memory().map(|memory| (sandbox, memory)));
        if kept.len() > MAX_SANDBOXES {
            kept.pop_front();
        }
    }

    pub(crate) fn release(&self, sandbox: SandboxId) {
        lock(&self.0).retain(|(id, _)| *id != sandbox);
    }

    /// An open file keeps its blocks on the disk, and its filesystem mounted.
    pub(crate) fn release_all(&self) {
        lock(&self.0).clear();
    }
}
