//! The signals that interrupt a command.

use space_sandbox::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub(crate) struct Signals {
    hangup: Option<Signal>,
    interrupt: Signal,
    terminate: Signal,
    has_interrupted: bool,
}

impl Signals {
    /// From now on they do not end the process. A hang-up is left alone where `nohup` ignores it.
    pub(crate) fn catch() -> Result<Self> {
        // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it.
        let is_ignored = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action);
            action.sa_sigaction == libc::SIG_IGN
        };
        Ok(Self {
            hangup: (!is_ignored).then(|| signal(SignalKind::hangup())).transpose()?,
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            has_interrupted: false,
        })
    }

    /// Does `work`, or gives the exit status that stands for the signal which came first.
    pub(crate) async fn interrupt<T>(&mut self, work: impl Future<Output = T>) -> Result<T, u8> {
        let number = tokio::select! {
            done = work => return Ok(done),
            Some(()) = async { self.hangup.as_mut()?.recv().await } => 1,
            _ = self.interrupt.recv() => 2,
            _ = self.terminate.recv() => 15,
        };
        self.has_interrupted = true;
        Err(128 + number)
    }

    pub(crate) fn has_interrupted(&self) -> bool {
        self.has_interrupted
    }
}
