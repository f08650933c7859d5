//! The last of what a VMM and its guest printed.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use space_core::lock;
use tokio::io::{AsyncRead, AsyncReadExt};

const CAPACITY: usize = 16 << 10;
const LINES: usize = 20;
const PANIC: &str = "Kernel panic - not syncing: ";

#[derive(Clone, Debug, Default)]
pub(crate) struct Console(Arc<Mutex<VecDeque<u8>>>);

impl Console {
    pub(crate) async fn record(&self, mut output: impl AsyncRead + Unpin) {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = output.read(&mut buffer).await {
            let mut kept = lock(&self.0);
            let excess = (kept.len() + count).saturating_sub(CAPACITY);
            kept.drain(..excess);
            kept.extend(&buffer[..count]);
        }
    }

    /// The last lines, safe to print. They end at a panic's reason, which a long trace follows.
    pub(crate) fn tail(&self) -> String {
        let mut text = String::from_utf8_lossy(lock(&self.0).make_contiguous()).into_owned();
        text.retain(|c| c == '\n' || !c.is_control());
        let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
        let end =
            lines.iter().rposition(|line| line.contains(PANIC)).map_or(lines.len(), |at| at + 1);
        lines[end.saturating_sub(LINES)..end].join("\n")
    }

    /// Why the guest's kernel panicked, if it did.
    pub(crate) fn panic(&self) -> Option<String> {
        Some(self.tail().rsplit_once(PANIC)?.1.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn is_bounded_and_cannot_drive_a_terminal() {
        let flood = "noise\r\n".repeat(100_000);
        let text = format!("{flood}\x1b[2Jlast\r\n{PANIC}why\r\n{}", "trace\n".repeat(50));
        let console = Console::default();
        console.record(text.as_bytes()).await;
        assert!(console.tail().ends_with(&format!("noise\n[2Jlast\n{PANIC}why")));
        assert_eq!((console.tail().lines().count(), lock(&console.0).len()), (LINES, CAPACITY));
        assert_eq!(console.panic().unwrap(), "why");
    }
}
