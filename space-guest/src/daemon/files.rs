//! File calls. Each runs on a thread of its own that has become the calling user, so the kernel
//! allows and refuses exactly what it would for that user's commands.

use std::{
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use bytes::Bytes;
use rustix::fs::{Access, AtFlags, CWD, StatxAttributes, StatxFlags};
use space_guest::{
    message::{Actor, Failure, FileCall, Reply},
    packet::{CHUNK, Lane},
};
use tokio::{io::AsyncReadExt, runtime::Handle, sync::oneshot};

use crate::{Result, call::Call, user::User};

pub(crate) async fn serve(call: Call, actor: Actor, path: Bytes, what: FileCall) {
    let runtime = Handle::current();
    let (give, take) = oneshot::channel();
    let thread = std::thread::Builder::new().spawn(move || {
        let Ok(call) = take.blocking_recv() else { return };
        let mut call = Blocking { call, runtime };
        let outcome = perform(&mut call, &actor, &path, what);
        call.runtime.block_on(call.call.conclude(outcome));
    });
    match thread {
        Ok(_) => drop(give.send(call)),
        Err(error) => call.conclude(Err(error.into())).await,
    }
}

/// A call, as seen from its thread.
struct Blocking {
    call: Call,
    runtime: Handle,
}

impl Blocking {
    fn reply(&mut self, reply: Reply) -> io::Result<()> {
        self.runtime.block_on(self.call.reply(reply))
    }

    fn send_all(&mut self, mut source: impl Read) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK];
        loop {
            match source.read(&mut buffer)? {
                0 => return Ok(()),
                count => self.runtime.block_on(self.call.send(Lane::Main, &buffer[..count]))?,
            }
        }
    }

    fn receive_all(&mut self, mut sink: impl Write) -> io::Result<()> {
        let mut buffer = vec![0; 4 * CHUNK];
        loop {
            match self.runtime.block_on(self.call.0.read(&mut buffer))? {
                0 => return Ok(()),
                count => sink.write_all(&buffer[..count])?,
            }
        }
    }
}

fn perform(call: &mut Blocking, actor: &Actor, path: &[u8], what: FileCall) -> Result<Reply> {
    if path.is_empty() {
        return Err(Failure::new(libc::EINVAL, "the path is empty"));
    }
    User::resolve(actor.user.as_deref())?.assume()?;
    let cwd = Path::new(OsStr::from_bytes(actor.cwd.as_deref().unwrap_or(b"/")));
    let path = cwd.join(OsStr::from_bytes(path));
    match what {
        FileCall::Read { offset, length } => read(call, &path, offset, length)?,
        FileCall::Write { mode } => write(call, &path, mode)?,
    }
    Ok(Reply::Done)
}

fn read(call: &mut Blocking, path: &Path, offset: u64, length: Option<u64>) -> Result<()> {
    // A FIFO with no writer would otherwise hold this thread for ever.
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.is_dir() {
        return Err(rustix::io::Errno::ISDIR.into());
    }
    if offset > 0 {
        file.seek(SeekFrom::Start(offset))?;
    }
    call.reply(Reply::Ready)?;
    Ok(call.send_all(file.take(length.unwrap_or(u64::MAX)))?)
}

fn write(call: &mut Blocking, path: &Path, mode: Option<u32>) -> Result<()> {
    let path = follow_links(path)?;
    let old = fs::metadata(&path).ok();
    let directory = path.parent().unwrap_or(&path);
    if old.is_some() {
        rustix::fs::access(&path, Access::WRITE_OK)?;
    } else {
        fs::create_dir_all(directory)?;
    }
    if old.as_ref().is_some_and(|old| !can_replace(&path, directory, old)) {
        let mut options = File::options();
        let file = options.write(true).truncate(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        rustix::io::ioctl_fionbio(&file, false)?;
        call.reply(Reply::Ready)?;
        return Ok(call.receive_all(file)?);
    }

    let draft = tempfile::Builder::new().prefix(".space-").tempfile_in(directory)?;
    call.reply(Reply::Ready)?;
    call.receive_all(draft.as_file())?;
    if let Some(old) = &old {
        // Only root can give a file away. For anyone else the new file is their own.
        let _ = std::os::unix::fs::fchown(draft.as_file(), Some(old.uid()), Some(old.gid()));
    }
    let mode = mode.or(old.map(|old| old.mode())).unwrap_or(0o644);
    draft.as_file().set_permissions(Permissions::from_mode(mode & 0o7777))?;
    Ok(draft.into_temp_path().persist(path).map_err(|failed| failed.error)?)
}

/// Whether a rename can take the file's place. A device, a kernel setting, a mounted file, and a
/// file in a directory that is closed to the user can only be written where they are.
fn can_replace(path: &Path, directory: &Path, old: &fs::Metadata) -> bool {
    let kernel = [libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC, libc::CGROUP2_SUPER_MAGIC];
    old.is_file()
        && rustix::fs::access(directory, Access::WRITE_OK).is_ok()
        && rustix::fs::statfs(path).is_ok_and(|fs| !kernel.contains(&fs.f_type))
        && rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
            .is_ok_and(|stat| !stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// The file that opening `path` would reach, whether it exists or not.
fn follow_links(path: &Path) -> Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..40 {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(rustix::io::Errno::LOOP.into())
}
