//! The keys with which a home encrypts what is confidential in a transfer, and stored secrets.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use base64::{Engine as _, prelude::*};
use space_core::{Context, Error, ErrorKind, Result, random};
use space_store::Key;

/// The key file in the home, one key per line. The first encrypts, and all are tried to decrypt.
pub(crate) const KEYS: &str = "move.key";

fn read_keys(path: &Path) -> Result<Vec<Key>> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
        text => text.context(|| format!("cannot read {}", path.display()))?,
    };
    let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
    let key = |(line, number): (&str, usize)| {
        let key = Key::new(line.as_bytes());
        key.map_err(|error| error.during(format!("line {number} of {}", path.display())))
    };
    let keys =
        lines.filter(|(line, _)| !line.trim().is_empty()).map(key).collect::<Result<Vec<_>>>()?;
    let empty = || Error::new(ErrorKind::InvalidInput, format!("{} has no key", path.display()));
    Some(keys).filter(|keys| !keys.is_empty()).ok_or_else(empty)
}

/// Creates the key file atomically. If two callers race, the first one's key is kept.
fn make_key(path: &Path) -> std::io::Result<()> {
    let home = path.with_file_name("");
    let mut draft = tempfile::NamedTempFile::new_in(&home)?;
    writeln!(draft, "{}", BASE64_URL_SAFE_NO_PAD.encode(random::<32>()))?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != std::io::ErrorKind::AlreadyExists => {
            Err(failure.error)
        }
        _ => fs::File::open(home)?.sync_all(),
    }
}

/// The keys of one home.
#[derive(Debug)]
pub(crate) struct MoveKeys {
    path: PathBuf,
    /// Tried after those in the file. With one, no file is made.
    fallback: Option<Key>,
}

impl MoveKeys {
    pub(crate) fn new(home: &Path, fallback: Option<Key>) -> Self {
        Self { path: home.join(KEYS), fallback }
    }

    pub(crate) fn all(&self) -> Result<Vec<Key>> {
        Ok(read_keys(&self.path)?.into_iter().chain(self.fallback.clone()).collect())
    }

    /// The one that encrypts. It is made if there is none.
    pub(crate) fn first(&self) -> Result<Key> {
        if self.all()?.is_empty() {
            make_key(&self.path).context(|| format!("cannot make {}", self.path.display()))?;
        }
        let gone =
            || Error::new(ErrorKind::NotFound, format!("{} was removed", self.path.display()));
        self.all()?.into_iter().next().ok_or_else(gone)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_keys_may_be_saved_as_editors_do() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let key = "k".repeat(32);
        let read = |text: String| {
            fs::write(&file, text).unwrap();
            read_keys(file.path())
        };
        let sealed = read(key.clone()).unwrap()[0].seal("a test", b"text".into());
        for text in [format!("\u{feff}{key}\r\n"), format!("\u{feff}\n\n {key}\t \n\n")] {
            assert_eq!(read(text).unwrap()[0].open("a test", sealed.clone()).unwrap(), b"text");
        }
        assert!(read(format!("{key}\nshort")).unwrap_err().message().contains("line 2"));
        assert!(read("\n".into()).unwrap_err().message().contains("has no key"));
    }
}
