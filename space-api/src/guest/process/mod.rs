//! Processes in a sandbox, shaped like `tokio::process`.

mod child;
mod command;
mod list;
mod output;
mod status;

pub use child::{Child, ChildInput, ProcessId, attach};
pub use command::{Command, Stdio};
pub use list::{ProcessInfo, processes};
pub use output::ChildOutput;
pub use status::{ExitStatus, Output, Signal};
