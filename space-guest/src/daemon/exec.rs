//! Starts a process without copying the daemon's address space.
//!
//! The standard library forks when a child has to join a cgroup or change its user. That copies the
//! page tables, and then both processes fault on every page that they write.

use std::{
    ffi::{CString, c_char, c_int, c_void},
    io,
    mem::MaybeUninit,
    ptr,
};

use rustix::process::{Pid, WaitOptions};

/// The child's stack, apart from the copy of the arguments that a script with no `#!` needs.
const STACK: usize = 64 << 10;

pub(crate) struct Program {
    /// Where it may be, in the order of `PATH`.
    places: Vec<CString>,
    argv: Vec<CString>,
    env: Vec<CString>,
}

impl Program {
    pub(crate) fn new<'a>(
        argv: &[impl AsRef<[u8]>],
        env: impl IntoIterator<Item = (&'a [u8], &'a [u8])>,
        path: &[u8],
    ) -> io::Result<Self> {
        let name = argv.first().map_or(&[][..], AsRef::as_ref);
        let place = |directory: &[u8]| {
            CString::new([if directory.is_empty() { b"." } else { directory }, b"/", name].concat())
        };
        let variable = |(name, value): (&[u8], &[u8])| CString::new([name, b"=", value].concat());
        Ok(Self {
            places: match name.contains(&b'/') {
                true => vec![CString::new(name)?],
                false => path.split(|byte| *byte == b':').map(place).collect::<Result<_, _>>()?,
            },
            argv: argv.iter().map(|word| CString::new(word.as_ref())).collect::<Result<_, _>>()?,
            env: env.into_iter().map(variable).collect::<Result<_, _>>()?,
        })
    }

    /// Runs `prepare` in a new process, and then the program.
    ///
    /// # Safety
    ///
    /// `prepare` runs in the daemon's memory. It must not allocate, lock or panic.
    pub(crate) unsafe fn start(&self, prepare: impl Fn() -> io::Result<()>) -> io::Result<u32> {
        let list = |texts: &[CString]| -> Vec<*const c_char> {
            texts.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect()
        };
        let argv = list(&self.argv);
        let env = list(&self.env);
        let mut failure = None;
        let mut child =
            || failure = Some(prepare().err().unwrap_or_else(|| self.exec(&argv, &env)));
        let mut child: &mut dyn FnMut() = &mut child;
        extern "C" fn enter(child: *mut c_void) -> c_int {
            // SAFETY: this is the pointer given to `clone`, whose caller waits.
            unsafe { (*child.cast::<&mut dyn FnMut()>())() };
            127
        }
        let mut stack = Box::<[u128]>::new_uninit_slice(STACK / size_of::<u128>() + argv.len());
        let top: *mut MaybeUninit<u128> = stack.as_mut_ptr_range().end;
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: the child has an aligned stack of its own, and this thread stands still until the
        // child has left this memory.
        let pid = unsafe { libc::clone(enter, top.cast(), flags, (&raw mut child).cast()) };
        let pid = u32::try_from(pid).map_err(|_| io::Error::last_os_error())?;
        let Some(failure) = failure else { return Ok(pid) };
        // Its cgroup can be removed only once it is gone.
        let _ = rustix::process::waitpid(Pid::from_raw(pid.cast_signed()), WaitOptions::empty());
        Err(failure)
    }

    /// Returns only if there is no place to run it from, with the error that `execvp` would give.
    fn exec(&self, argv: &[*const c_char], env: &[*const c_char]) -> io::Error {
        // SAFETY: the call takes no pointer. The daemon ignores this signal, and `exec` would keep that.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let mut errno = libc::ENOENT;
        for place in &self.places {
            // SAFETY: each pointer is to a string, or to a list of them that ends with null.
            unsafe { libc::execvpe(place.as_ptr(), argv.as_ptr(), env.as_ptr()) };
            match io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO) {
                libc::ENOENT | libc::ENOTDIR if errno == libc::EACCES => {}
                code @ (libc::ENOENT | libc::ENOTDIR | libc::EACCES) => errno = code,
                code => return io::Error::from_raw_os_error(code),
            }
        }
        io::Error::from_raw_os_error(errno)
    }
}
