//! The user's terminal.

use std::io::{stdin, stdout};

use rustix::termios::{self, OptionalActions, Termios};

/// Rows and columns, or the classic size if there is no terminal.
pub(crate) fn size() -> (u16, u16) {
    let size = termios::tcgetwinsize(stdout()).or_else(|_| termios::tcgetwinsize(stdin()));
    size.ok().filter(|size| size.ws_row > 0).map_or((24, 80), |size| (size.ws_row, size.ws_col))
}

/// While this lives, every key goes to the sandbox as it is, Ctrl-C included.
pub(crate) struct Raw(Termios);

impl Raw {
    /// `None` if standard input is not a terminal.
    pub(crate) fn enter() -> Option<Self> {
        let before = termios::tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}
