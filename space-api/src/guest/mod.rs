//! Commands, files and ports, as streams on the channel to a guest's daemon.

mod call;
mod connections;
mod files;
mod port;
mod process;
pub mod relay;

pub use call::{Call, Guest, SandboxHandle, Target, refusal};
pub use connections::Connections;
pub use files::{
    Change, ChangeCause, ChangeKind, CreateFile, Download, FileKind, FileReader, FileWriter, Files,
    Metadata, OpenFile, Snapshot, Upload, Watch, Watcher,
};
pub use port::{PortStream, connect};
pub use process::{
    Child, ChildInput, ChildOutput, Command, ExitStatus, Output, ProcessId, ProcessInfo, Signal,
    Stdio, attach, processes,
};
