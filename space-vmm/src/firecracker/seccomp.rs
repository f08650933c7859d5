//! Firecracker's own seccomp filter, with two more calls allowed.
//!
//! musl's allocator takes its metadata with `brk`. If that fails, as it may on a host that does not
//! randomize addresses, it reserves pages with `mmap(PROT_NONE)` and opens them with `mprotect`. The
//! built-in filter traps an API or vCPU thread that does so, and the process then hangs on the
//! allocator's lock.

use std::{
    fs,
    io::ErrorKind::ExecutableFileBusy,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use space_core::{Context, Error, ErrorKind, Result};

/// Where the filter of a Firecracker is, if it is not to use the one that it has built in.
pub(crate) fn filter_of(program: &Path) -> PathBuf {
    program.with_added_extension("seccomp")
}

/// Adds to the `rules` of a release, and has that release's `compiler` write them to `filter`, as
/// the format is not the same in all versions. This blocks.
pub(crate) fn compile(compiler: &Path, rules: &Path, filter: &Path) -> Result<()> {
    let widened = serde_json::from_slice(&fs::read(rules)?).ok().and_then(allow_allocator);
    let widened = widened
        .ok_or_else(|| Error::new(ErrorKind::Corrupt, "the seccomp rules cannot be read"))?;
    fs::write(rules, widened.to_string())?;
    let mut command = Command::new(compiler);
    command.args(["--target-arch", "x86_64", "--input-file"]).arg(rules);
    command.arg("--output-file").arg(filter);
    // A child that another thread has forked keeps a new file open for writing, until its `exec`.
    let output = loop {
        match command.output() {
            Err(error) if error.kind() == ExecutableFileBusy => std::thread::yield_now(),
            output => break output.context(|| "cannot run seccompiler")?,
        }
    };
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(Error::new(
            ErrorKind::HostSetup,
            format!("seccompiler failed: {}", said.trim()),
        ));
    }
    Ok(())
}

/// Neither call can make a page executable.
fn allow_allocator(mut threads: Value) -> Option<Value> {
    let is = |index: u8, value: i32| json!({ "index": index, "type": "dword", "op": "eq", "val": value });
    let anonymous = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let calls = [
        json!({ "syscall": "mmap", "args": [is(2, libc::PROT_NONE), is(3, anonymous)] }),
        json!({ "syscall": "mprotect", "args": [is(2, libc::PROT_READ | libc::PROT_WRITE)] }),
    ];
    for thread in ["api", "vcpu"] {
        threads.get_mut(thread)?.get_mut("filter")?.as_array_mut()?.extend(calls.clone());
    }
    Some(threads)
}
