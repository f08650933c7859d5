//! Reports changes to files, through inotify.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs, io,
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    io::Errno,
};
use space_protocol::{
    message::{Cause, Change, Failure, Reply},
    tree::DRAFT,
};
use tokio::io::AsyncReadExt;

use crate::{Result, call::Call, fd::Fd, files::bytes};

/// The end of the name of a draft that is to take the place of another file.
pub(crate) const OVERWRITES: &str = ".over";

struct Watches {
    inotify: Fd,
    paths: HashMap<i32, PathBuf>,
    recursive: bool,
    /// The cookie of the latest rename of a draft, and what that draft is for.
    draft: Option<(u32, Cause)>,
}

/// Runs until the host hangs up or `root` is gone.
pub(crate) async fn watch(
    call: &mut Call,
    root: &Path,
    recursive: bool,
    marks: bool,
) -> Result<()> {
    let inotify = Fd::new(inotify::init(CreateFlags::CLOEXEC)?)?;
    let mut watches = Watches { inotify, paths: HashMap::new(), recursive, draft: None };
    if !root.metadata()?.is_dir() {
        return Err(Failure::new(libc::ENOTDIR, "only a directory can be watched"));
    }
    watches.add(root.to_owned())?;
    call.reply(if marks { Reply::Understood } else { Reply::Ready }).await?;
    while !watches.paths.is_empty() {
        let is_marked = tokio::select! {
            ready = watches.inotify.wait_and_clear() => ready.map(|()| false)?,
            mark = call.0.read_u8() => mark.map(|_| true)?,
        };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let descriptor = rustix::io::dup(&watches.inotify)?;
        let mut events = inotify::Reader::new(descriptor, &mut buffer);
        loop {
            let event = match events.next() {
                Err(Errno::AGAIN) => break,
                event => event?,
            };
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            let mut cause = Some(watches.cause(event.events(), event.cookie(), name));
            for (change, path) in watches.interpret(event.wd(), event.events(), name, root)? {
                // Any after the first were found in a new directory.
                let cause = cause.take();
                call.reply(Reply::Changed { change, path: bytes(path), cause }).await?;
            }
        }
        if is_marked {
            call.reply(Reply::Ready).await?;
        }
    }
    Ok(())
}

impl Watches {
    /// Watches a directory, and if need be those below it. Returns what is in them.
    fn add(&mut self, top: PathBuf) -> Result<Vec<PathBuf>> {
        let flags = WatchFlags::CREATE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::DELETE
            | WatchFlags::MOVE;
        let mut left = vec![top];
        let mut found = Vec::new();
        while let Some(directory) = left.pop() {
            match inotify::add_watch(&self.inotify, &directory, flags) {
                Ok(id) => drop(self.paths.insert(id, directory.clone())),
                Err(Errno::NOSPC) => {
                    return Err(Failure::new(
                        libc::EINVAL,
                        "there are too many directories to watch",
                    ));
                }
                // It has gone again, or is closed to this user.
                Err(_) if !self.paths.is_empty() => continue,
                Err(errno) => return Err(io::Error::from(errno).into()),
            }
            for entry in
                fs::read_dir(directory).into_iter().flatten().flatten().filter(|_| self.recursive)
            {
                left.extend(
                    entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| entry.path()),
                );
                found.extend((!is_draft(&entry.file_name())).then(|| entry.path()));
            }
        }
        Ok(found)
    }

    fn cause(&mut self, flags: ReadFlags, cookie: u32, name: Option<&OsStr>) -> Cause {
        if let Some(name) = name.filter(|it| flags.contains(ReadFlags::MOVED_FROM) && is_draft(it))
        {
            let overwrites = name.as_bytes().ends_with(OVERWRITES.as_bytes());
            self.draft = Some((cookie, if overwrites { Cause::Overwrite } else { Cause::Write }));
        }
        if flags.intersects(ReadFlags::MOVED_FROM | ReadFlags::MOVED_TO) {
            self.draft.filter(|(own, _)| *own == cookie).map_or(Cause::Move, |(_, cause)| cause)
        } else if flags.contains(ReadFlags::ATTRIB) {
            Cause::Metadata
        } else {
            Cause::Direct
        }
    }

    fn interpret(
        &mut self,
        id: i32,
        flags: ReadFlags,
        name: Option<&OsStr>,
        root: &Path,
    ) -> Result<Vec<(Change, PathBuf)>> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            self.add(root.to_owned())?;
            return Ok(vec![(Change::Overflow, root.to_owned())]);
        } else if flags.contains(ReadFlags::IGNORED) {
            self.paths.remove(&id);
        }
        let path = self.paths.get(&id).zip(name.filter(|name| !is_draft(name)));
        let Some(path) = path.map(|(directory, name)| directory.join(name)) else {
            return Ok(Vec::new());
        };
        Ok(if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
            // A new directory may have been filled before its watch began.
            let inside = if self.recursive && flags.contains(ReadFlags::ISDIR) {
                self.add(path.clone())?
            } else {
                vec![]
            };
            [path].into_iter().chain(inside).map(|path| (Change::Created, path)).collect()
        } else if flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) {
            for (id, _) in self.paths.extract_if(|_, watched| watched.starts_with(&path)) {
                let _ = inotify::remove_watch(&self.inotify, id);
            }
            vec![(Change::Removed, path)]
        } else {
            vec![(Change::Modified, path)]
        })
    }
}

fn is_draft(name: &OsStr) -> bool {
    name.as_bytes().starts_with(DRAFT.as_bytes())
}
