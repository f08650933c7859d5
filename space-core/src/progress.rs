use std::{fmt, sync::Arc};

/// How far one long piece of work has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Step<'a> {
    /// What is being done, such as `downloading Firecracker 1.17.0`.
    pub task: &'a str,
    /// Bytes done so far.
    pub done: u64,
    /// Bytes in all, where that is known.
    pub total: Option<u64>,
}

type Listener = dyn Fn(Step<'_>) + Send + Sync;

/// Where long work reports its [`Step`]s. The default discards them.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<Listener>>);

impl Progress {
    /// Calls `listener` for each step, from any thread. It must not block.
    pub fn new(listener: impl Fn(Step<'_>) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(listener)))
    }

    /// Reports a step.
    pub fn report(&self, task: &str, done: u64, total: Option<u64>) {
        if let Some(listener) = &self.0 {
            listener(Step { task, done, total });
        }
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").finish_non_exhaustive()
    }
}
