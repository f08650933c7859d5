//! The file server that gives a gVisor sandbox its root, embedded as a static executable.
//!
//! It lays the writable disk over the image, as a VM's kernel does, and keeps that disk as ext4 with a journal.
//! The Rust interface serves the other SPACE crates and changes with them.

/// The server. Its arguments are the numbers of four descriptors: the image, the disk, the socket on which
/// gVisor asks for files, and a socket that listens for [commands](Command).
#[cfg(not(feature = "inside-program"))]
pub static PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/space-goferd"));

/// One byte from the runtime, on a connection of its own. The answer is 1 once it is done, or 0 for a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Command {
    /// Makes all changes so far durable.
    Commit = b'c',
    /// The same, and the server then leaves the disk alone while gVisor asks for nothing.
    Hold = b'h',
    /// If a write is waiting for room on the host, has it go on waiting. It is refused if none is.
    Stall = b's',
    /// Ends a hold and a stall.
    Release = b'r',
}

/// The name in the root of a directory that no listing shows, for the daemon's own files.
pub const PRIVATE: &str = ".space";

/// Reading this extended attribute of [`PRIVATE`] gives a name in there to each file that was removed and
/// is still in use. Its value has those names, with spaces between.
pub const NAME_REMOVED_FILES: &str = "user.space.name-removed-files";

/// [`PRIVATE`] has this extended attribute from the removal of a file until gVisor says which ones it has closed.
pub const WANTS_CLOSES: &str = "user.space.wants-closes";
