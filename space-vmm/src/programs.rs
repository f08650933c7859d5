//! The programs of a backend: where they are found, and the copies that a home keeps for its checkpoints.

use std::{
    env,
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use sha2::{Digest as _, Sha256};
use space_core::{Context, Digest, Error, ErrorKind, IsolationInfo, Result};

/// What a [`Launcher`](crate::kit::Launcher) runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Program {
    /// The one at this absolute path.
    At(PathBuf),
    /// A static executable that has no path, from [`Program::embedded`].
    InMemory(Arc<File>),
}

impl Program {
    /// A static executable that a library embeds. Its processes show as `name`.
    pub fn embedded(name: &str, content: &[u8]) -> Result<Self> {
        let file = sealed_in_memory(name, content).context(|| format!("cannot load {name}"))?;
        Ok(Self::InMemory(file.into()))
    }
}

/// A file in memory that has `content` for good, so that processes who distrust each other can share it.
pub fn sealed_in_memory(name: &str, content: &[u8]) -> io::Result<File> {
    use rustix::fs::{MemfdFlags, SealFlags};
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut file = File::from(rustix::fs::memfd_create(name, flags)?);
    file.write_all(content)?;
    let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
    rustix::fs::fcntl_add_seals(&file, seals)?;
    io::Seek::rewind(&mut file).map(|()| file)
}

/// The program that the environment's `variable` names, or else `default`, which may be on `PATH`.
pub fn find_program(variable: &str, default: &Path, remedy: &str) -> Result<PathBuf> {
    let named = env::var_os(variable).map(PathBuf::from);
    let name = named.as_deref().unwrap_or(default);
    which::which(name).ok().and_then(|path| path.canonicalize().ok()).ok_or_else(|| {
        let remedy = if named.is_some() { format!("correct {variable}") } else { remedy.into() };
        Error::new(ErrorKind::HostSetup, format!("cannot find the program {}", name.display()))
            .with_remedy(remedy)
    })
}

/// Copies of one program, in each build that has run. Only the build that saved a guest's memory is sure to load it.
///
/// The runtime removes a copy once no checkpoint has its digest as its [`program`](IsolationInfo::program).
#[derive(Clone, Debug)]
pub struct KeptPrograms {
    directory: PathBuf,
    name: &'static str,
}

impl KeptPrograms {
    /// Those called `name`, in the directory where a home keeps programs.
    pub fn new(directory: &Path, name: &'static str) -> Self {
        Self { directory: directory.into(), name }
    }

    /// Where the copy with this digest is.
    pub fn path(&self, digest: Digest) -> PathBuf {
        self.directory.join(digest.hex()).join(self.name)
    }

    /// Copies `program`, unless that has been done. This blocks.
    pub fn keep(&self, program: &Path) -> Result<Digest> {
        let keep = || {
            let content = fs::read(program)?;
            let digest = Digest::from_bytes(Sha256::digest(&content).into());
            if !self.path(digest).exists() {
                write_durably(&self.path(digest), &content)?;
            }
            io::Result::Ok(digest)
        };
        keep().context(|| format!("cannot keep a copy of {}", program.display()))
    }

    /// The answer to [`Isolation::restorer`](space_core::Isolation::restorer): the build that saved the memory
    /// if it is kept, even one that is too old for new guests.
    pub fn restorer(&self, own: &IsolationInfo, saved: &IsolationInfo) -> Option<IsolationInfo> {
        match saved.program {
            _ if !own.is_like(saved) => None,
            Some(digest) if self.path(digest).exists() => {
                // The guest keeps its original CPU model, but its next snapshot is taken under this host kernel.
                let mut restorer = saved.clone();
                restorer.host_kernel.clone_from(&own.host_kernel);
                Some(restorer)
            }
            _ => (saved.version == own.version).then(|| own.clone()),
        }
    }
}

pub(crate) fn write_durably(path: &Path, content: &[u8]) -> io::Result<()> {
    let directory = path.parent().expect("it is in a directory");
    fs::create_dir_all(directory)?;
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.as_file().set_permissions(Permissions::from_mode(0o755))?;
    draft.write_all(content).and_then(|()| draft.as_file().sync_all())?;
    // A child that another thread has forked has the file open for writing until its `exec`, and
    // until then the file cannot be run. The lock lasts as long.
    draft.as_file().lock()?;
    draft.into_temp_path().persist(path)?;
    File::open(path)?.lock_shared()?;
    directory.ancestors().take(3).try_for_each(|directory| File::open(directory)?.sync_all())
}
