//! Stops every thread of the guest, and has a stopped one make system calls.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, IoSlice},
    mem::{MaybeUninit, offset_of},
    os::{
        fd::AsFd,
        unix::{fs::FileExt, net::UnixDatagram},
    },
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use libc::{c_long, user_regs_struct};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix};

use crate::prepared::numbered;

const STOP_TIMEOUT: Duration = Duration::from_millis(200);
const SYSCALL: [u8; 2] = [0x0f, 0x05];
const AT_SYSCALL: i32 = libc::SIGTRAP | 0x80;
const PAGE: u64 = 4096;

fn trace(request: libc::c_uint, thread: i32, data: usize) -> io::Result<()> {
    trace_at(request, thread, 0, data as u64)
}

fn trace_at(request: libc::c_uint, thread: i32, address: u64, data: u64) -> io::Result<()> {
    // SAFETY: where a request takes a pointer, its caller passes one to a value of the right type.
    match unsafe { libc::ptrace(request, thread, address, data) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// The status of a traced thread, if it has a new one.
fn wait(thread: i32, flags: i32) -> io::Result<Option<i32>> {
    let mut status = 0;
    // SAFETY: the call writes one integer.
    match unsafe { libc::waitpid(thread, &mut status, flags | libc::__WALL) } {
        -1 => Err(io::Error::last_os_error()),
        found => Ok((found != 0).then_some(status)),
    }
}

fn registers(thread: i32) -> io::Result<user_regs_struct> {
    let mut registers = MaybeUninit::<user_regs_struct>::zeroed();
    trace(libc::PTRACE_GETREGS, thread, registers.as_mut_ptr() as usize)?;
    // SAFETY: it is all integers.
    Ok(unsafe { registers.assume_init() })
}

/// All threads but this one. They go on when this is dropped.
pub(super) struct Stopped {
    /// Whether each has come to its stop. One that has not will, before it runs any code of its own.
    threads: BTreeMap<i32, bool>,
}

impl Stopped {
    pub(super) fn all() -> io::Result<Self> {
        let mut all = Self { threads: BTreeMap::new() };
        let own = rustix::process::getpid().as_raw_pid();
        let began = Instant::now();
        loop {
            let is_settled = all.threads.values().all(|is_stopped| *is_stopped)
                || began.elapsed() > STOP_TIMEOUT;
            let known = all.threads.len();
            let threads =
                numbered("/proc").into_iter().flat_map(|(_, it)| numbered(it.join("task")));
            for (id, _) in threads.filter(|(id, _)| *id != own) {
                let options = (libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACECLONE) as usize;
                if !all.threads.contains_key(&id) && trace(libc::PTRACE_SEIZE, id, 0).is_ok() {
                    let _ = trace(libc::PTRACE_INTERRUPT, id, 0);
                    all.threads.insert(id, false);
                }
                if all.threads.get(&id) == Some(&false) && has_stopped(id) {
                    trace(libc::PTRACE_SETOPTIONS, id, options)?;
                    all.threads.insert(id, true);
                }
            }
            if is_settled && all.threads.len() == known {
                return Ok(all);
            }
            thread::yield_now();
        }
    }
}

/// A signal that comes first is delivered, and the stop then follows.
fn has_stopped(thread: i32) -> bool {
    let Ok(Some(status)) = wait(thread, libc::WNOHANG) else { return false };
    let is_interrupted = status >> 16 == libc::PTRACE_EVENT_STOP;
    if libc::WIFSTOPPED(status) && !is_interrupted {
        let _ = trace(libc::PTRACE_INTERRUPT, thread, 0);
        let _ = trace(libc::PTRACE_CONT, thread, libc::WSTOPSIG(status).cast_unsigned() as usize);
    }
    is_interrupted
}

impl Drop for Stopped {
    fn drop(&mut self) {
        for thread in self.threads.keys() {
            let _ = trace(libc::PTRACE_DETACH, *thread, 0);
        }
    }
}

/// A stopped thread of a process. It gets its registers and its signals back when this is dropped.
pub(super) struct Tracee {
    /// The process in `/proc`.
    pub(super) path: PathBuf,
    pub(super) memory: File,
    thread: i32,
    saved: user_regs_struct,
    /// The address of a `syscall` instruction.
    instruction: u64,
    /// Those that came while it made calls for us.
    signals: Vec<i32>,
}

impl Tracee {
    /// Fails with `WouldBlock` if no thread of the process has stopped.
    pub(super) fn new(stopped: &Stopped, process: i32) -> io::Result<Self> {
        let path = PathBuf::from(format!("/proc/{process}"));
        if fs::read_to_string(path.join("status"))?.contains("Seccomp:\t2") {
            return Err(io::Error::other("it has a seccomp filter"));
        }
        let mut threads = numbered(path.join("task")).into_iter().map(|(id, _)| id);
        let thread = threads.find(|id| stopped.threads.get(id) == Some(&true));
        let busy = || io::Error::new(io::ErrorKind::WouldBlock, "it is traced, or does not stop");
        let thread = thread.ok_or_else(busy)?;
        let memory = File::open(path.join("mem"))?;

        let auxiliary = fs::read(path.join("auxv"))?;
        let words = Vec::from_iter(auxiliary.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
        let vdso = words.chunks_exact(2).find(|it| it[0] == libc::AT_SYSINFO_EHDR).map(|it| it[1]);
        let vdso = vdso.ok_or_else(|| io::Error::other("it has no vDSO"))?;
        let mut code = [0; 8192];
        let _ = memory.read_at(&mut code, vdso)?;
        let at = code.windows(2).position(|it| it == SYSCALL).ok_or(io::ErrorKind::InvalidData)?;
        let saved = registers(thread)?;
        Ok(Self { path, memory, thread, saved, instruction: vdso + at as u64, signals: Vec::new() })
    }

    /// Writes to its memory, even where it may not itself.
    pub(super) fn write(&self, address: u64, word: u64) -> io::Result<()> {
        trace_at(libc::PTRACE_POKEDATA, self.thread, address, word)
    }

    /// Has it make a system call, and returns the result.
    pub(super) fn call(&mut self, number: c_long, arguments: &[u64]) -> io::Result<u64> {
        self.call_in(self.thread, number, arguments)
    }

    fn call_in(&mut self, thread: i32, number: c_long, arguments: &[u64]) -> io::Result<u64> {
        let mut new = self.saved;
        (new.rip, new.rax, new.orig_rax) = (self.instruction, number.cast_unsigned(), u64::MAX);
        let places =
            [&mut new.rdi, &mut new.rsi, &mut new.rdx, &mut new.r10, &mut new.r8, &mut new.r9];
        for (index, place) in places.into_iter().enumerate() {
            *place = arguments.get(index).copied().unwrap_or(0);
        }
        trace(libc::PTRACE_SETREGS, thread, &raw const new as usize)?;
        // It stops as it enters the call, and as it leaves.
        let mut stops = 0;
        while stops < 2 {
            trace(libc::PTRACE_SYSCALL, thread, 0)?;
            let status = wait(thread, 0)?.filter(|status| libc::WIFSTOPPED(*status));
            let status = status.ok_or_else(|| io::Error::other("it has ended"))?;
            match libc::WSTOPSIG(status) {
                AT_SYSCALL => stops += 1,
                signal if status >> 16 == 0 && thread == self.thread => self.signals.push(signal),
                _ => {}
            }
        }
        let result = registers(thread)?.rax;
        match i32::try_from(result.cast_signed()) {
            Ok(errno @ -4095..0) => Err(io::Error::from_raw_os_error(-errno)),
            _ => Ok(result),
        }
    }

    /// Runs `work` with a descriptor in the process that is the same open file as `file`.
    pub(super) fn with_file<T>(
        &mut self,
        file: &File,
        work: impl FnOnce(&mut Self, u64) -> io::Result<T>,
    ) -> io::Result<T> {
        let access = (libc::PROT_READ | libc::PROT_WRITE) as u64;
        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        let page = self.call(libc::SYS_mmap, &[0, PAGE, access, flags, u64::MAX])?;
        let socket = self.call(libc::SYS_socket, &[libc::AF_UNIX as u64, libc::SOCK_DGRAM as u64]);
        let received = socket.and_then(|socket| {
            let received = self.receive(file, socket, page);
            self.call(libc::SYS_close, &[socket]).and(received)
        });
        self.call(libc::SYS_munmap, &[page, PAGE])?;
        let descriptor = received?;
        let outcome = work(self, descriptor);
        self.call(libc::SYS_close, &[descriptor]).and(outcome)
    }

    /// Sends `file` to a new socket of the process, which has an empty page at `page`.
    fn receive(&mut self, file: &File, socket: u64, page: u64) -> io::Result<u64> {
        // An address of one word: its family, a zero for the abstract namespace, and five bytes of name.
        let address =
            libc::AF_UNIX as u64 | u64::from(self.thread.cast_unsigned()) << 24 | 0xff << 56;
        self.write(page, address)?;
        self.call(libc::SYS_bind, &[socket, page, 8])?;

        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut room);
        let files = [file.as_fd()];
        ancillary.push(SendAncillaryMessage::ScmRights(&files));
        let to = SocketAddrUnix::new_abstract_name(&address.to_le_bytes()[3..])?;
        let from = UnixDatagram::unbound()?;
        rustix::net::sendmsg_addr(
            from,
            &to,
            &[IoSlice::new(&[0])],
            &mut ancillary,
            SendFlags::empty(),
        )?;

        // After the address come the message's header, its one buffer, and room for what comes with it.
        let [header, buffer, control] = [page + 256, page + 512, page + 1024];
        let fields = [
            (header + offset_of!(libc::msghdr, msg_iov) as u64, buffer),
            (header + offset_of!(libc::msghdr, msg_iovlen) as u64, 1),
            (header + offset_of!(libc::msghdr, msg_control) as u64, control),
            (header + offset_of!(libc::msghdr, msg_controllen) as u64, 64),
            (buffer, page),
            (buffer + 8, 1),
        ];
        fields.iter().try_for_each(|(at, value)| self.write(*at, *value))?;
        self.call(libc::SYS_recvmsg, &[socket, header, libc::MSG_DONTWAIT as u64])?;
        let mut message = [[0; 4]; 5];
        self.memory.read_exact_at(message.as_flattened_mut(), control)?;
        match message.map(u32::from_ne_bytes) {
            [0, ..] => Err(io::Error::from_raw_os_error(libc::EMFILE)),
            [.., descriptor] => Ok(descriptor.into()),
        }
    }

    /// Makes `file` what its link `exe` leads to.
    pub(super) fn set_program(&mut self, file: &File) -> io::Result<()> {
        self.with_file(file, |this, descriptor| {
            let arguments = [libc::PR_SET_MM as u64, libc::PR_SET_MM_EXE_FILE as u64, descriptor];
            if this.call(libc::SYS_prctl, &arguments).is_ok() {
                return Ok(());
            }
            // That takes a capability, which a child with the same memory has in a user namespace of its own.
            let flags = (libc::CLONE_VM | libc::CLONE_NEWUSER) as u64;
            let id = this.call(libc::SYS_clone, &[flags])?;
            let child = i32::try_from(id).map_err(io::Error::other)?;
            let outcome =
                wait(child, 0).and_then(|_| this.call_in(child, libc::SYS_prctl, &arguments));
            // SAFETY: the call takes no pointer.
            unsafe { libc::kill(child, libc::SIGKILL) };
            wait(child, 0)?;
            this.call(libc::SYS_wait4, &[id, 0, libc::__WALL as u64]).and(outcome).map(drop)
        })
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        // gVisor restarts the call that was interrupted only if the last one has failed.
        let _ = self.call(libc::SYS_close, &[u64::MAX]);
        let _ = trace(libc::PTRACE_SETREGS, self.thread, &raw const self.saved as usize);
        for signal in &self.signals {
            // SAFETY: the call takes no pointer.
            unsafe { libc::syscall(libc::SYS_tkill, self.thread, *signal) };
        }
    }
}
