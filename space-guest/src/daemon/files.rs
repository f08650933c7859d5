//! File calls. Each runs on a thread of its own that has become the calling user, so the kernel
//! allows and refuses exactly what it would for that user's commands.

use std::{
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::{Seek, SeekFrom},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, symlink},
    },
    path::{Path, PathBuf},
};

use bytes::Bytes;
use rustix::fs::{Access, AtFlags, CWD, StatxAttributes, StatxFlags};
use space_protocol::{
    message::{Actor, Entry, Failure, FileCall, Reply},
    tree::{self, Unpack},
};

use crate::{
    Result, attributes,
    blocking::Blocking,
    prepared::closes,
    user::User,
    watch::{OVERWRITES, watch},
};

/// How many entries of a directory go in one reply.
const BATCH: usize = 256;

pub(crate) fn perform(
    call: &mut Blocking,
    actor: &Actor,
    path: &[u8],
    what: FileCall,
    with_attributes: bool,
) -> Result<Reply> {
    let cwd = Path::new(OsStr::from_bytes(actor.cwd.as_deref().unwrap_or(b"/")));
    let locate = |path: &[u8]| match path.is_empty() || path.contains(&0) {
        true => Err(Failure::new(libc::EINVAL, "the path is empty, or has a NUL")),
        false => Ok(cwd.join(OsStr::from_bytes(path))),
    };
    let ids = |owner: Option<String>| {
        owner.map(|owner| User::resolve(Some(&owner)).map(|it| it.ids())).transpose()
    };
    let path = locate(path)?;
    if matches!(what, FileCall::Write { .. } | FileCall::Unpack { .. }) {
        // A write of the daemon's that waits for room also holds up the thread that would make it.
        closes::send_if_wanted();
    }
    let user = User::resolve(actor.user.as_deref())?;
    if actor.privileged { user.assume_with_privileges() } else { user.assume() }?;
    match what {
        FileCall::Read { offset, length } => read(call, &path, offset, length)?,
        FileCall::Write { mode, attributes } => write(call, &path, mode, &attributes)?,
        FileCall::Stat { follow } => {
            let metadata = if follow { path.metadata() } else { path.symlink_metadata() };
            return Ok(Reply::Entries(vec![entry(&path, &metadata?, with_attributes)]));
        }
        FileCall::List => list(call, &path, false, with_attributes)?,
        FileCall::Survey => list(call, &path, true, with_attributes)?,
        FileCall::MakeDirectory { .. } if path.is_dir() => {}
        FileCall::MakeDirectory { owner } => {
            let (user, group) = ids(owner)?.unzip();
            fs::create_dir_all(&path).and_then(|()| chown(&path, user, group))?;
        }
        FileCall::Rename(to) => fs::rename(&path, locate(&to)?)?,
        FileCall::Remove { recursive } => match path.symlink_metadata()?.is_dir() {
            true if recursive => fs::remove_dir_all(&path)?,
            true => fs::remove_dir(&path)?,
            false => fs::remove_file(&path)?,
        },
        FileCall::Symlink(target) => symlink(OsStr::from_bytes(&target), &path)?,
        FileCall::SetMode(mode) => {
            fs::set_permissions(&path, Permissions::from_mode(mode & 0o7777))?
        }
        FileCall::Pack => {
            path.metadata().and_then(|_| call.reply(Reply::Ready))?;
            tree::pack(&path, call, true, |_, _| true)?;
        }
        FileCall::Unpack { owner, mode } => {
            let unpack = Unpack { trusted: true, limit: u64::MAX, owner: ids(owner)?, mode };
            call.reply(Reply::Ready)?;
            unpack.run(call, &follow_links(&path)?)?;
        }
        FileCall::Watch { recursive, marks } => {
            call.runtime.block_on(watch(&mut call.call, &path, recursive, marks))?
        }
    }
    Ok(Reply::Done)
}

pub(crate) fn bytes(text: impl AsRef<OsStr>) -> Bytes {
    Bytes::copy_from_slice(text.as_ref().as_bytes())
}

fn entry(path: &Path, metadata: &fs::Metadata, with_attributes: bool) -> Entry {
    let has_attributes = with_attributes && !metadata.is_symlink();
    Entry {
        name: bytes(path.file_name().unwrap_or_default()),
        mode: metadata.mode(),
        size: metadata.len(),
        owner: (metadata.uid(), metadata.gid()),
        modified: (metadata.mtime(), metadata.mtime_nsec().try_into().unwrap_or(0)),
        changed: (metadata.ctime(), metadata.ctime_nsec().try_into().unwrap_or(0)),
        target: metadata.is_symlink().then(|| bytes(path.read_link().unwrap_or_default())),
        attributes: if has_attributes { attributes::read(path) } else { Vec::new() },
    }
}

fn list(call: &mut Blocking, path: &Path, survey: bool, with_attributes: bool) -> Result<()> {
    let device = path.metadata()?.dev();
    let mut batch = Vec::new();
    let mut directories = vec![path.to_owned()];
    while let Some(directory) = directories.pop() {
        for child in fs::read_dir(directory)? {
            let child = child?;
            let (path, metadata) = match child.metadata() {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                metadata => (child.path(), metadata?),
            };
            let entry = entry(&path, &metadata, with_attributes);
            let is_large = !entry.attributes.is_empty();
            if !survey {
                batch.push(entry);
            } else if metadata.dev() == device {
                batch.push(Entry { name: bytes(&path), ..entry });
                directories.extend(metadata.is_dir().then_some(path));
            }
            if batch.len() == BATCH || is_large {
                call.reply(Reply::Entries(std::mem::take(&mut batch)))?;
            }
        }
    }
    Ok(call.reply(Reply::Entries(batch))?)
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
    Ok(call.send_file(&file, length.unwrap_or(u64::MAX))?)
}

fn write(
    call: &mut Blocking,
    path: &Path,
    mode: Option<u32>,
    attributes: &[(String, Bytes)],
) -> Result<()> {
    let ready = if attributes.is_empty() { Reply::Ready } else { Reply::Understood };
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
        attributes::write(&file, attributes)?;
        call.reply(ready)?;
        return Ok(call.receive_file(&file)?);
    }

    let suffix = if old.is_some() { OVERWRITES } else { "" };
    let draft =
        tempfile::Builder::new().prefix(tree::DRAFT).suffix(suffix).tempfile_in(directory)?;
    attributes::write(draft.as_file(), attributes)?;
    call.reply(ready)?;
    call.receive_file(draft.as_file())?;
    if let Some(old) = &old {
        // Only root can change the owner. For any other user, the new file belongs to that user.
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
