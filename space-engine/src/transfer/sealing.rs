//! Encrypts the confidential part of a transfer: the private key of the sandbox's certificate
//! authority, and the masks of secrets that are short enough to be guessed from them.

use std::{
    collections::BTreeSet,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use base64::{Engine as _, prelude::*};
use serde::{Deserialize, Serialize};
use space_core::{Context, Error, ErrorKind, Name, Result, SandboxId, random};
use space_net::{Authority, SentSecrets};
use space_store::Key;

use crate::stored;

/// The key file in the home, one key per line. The first encrypts, and all are tried to decrypt.
const KEYS: &str = "move.key";
/// The ciphertext is bound to this, so it is a part of the format.
const PURPOSE: &str = "the sealed part of a parcel";

/// What a transfer has beside the sandbox's files and settings.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Protected {
    /// The masks that are safe to show.
    sent: SentSecrets,
    /// A [`Private`], encrypted, in Base64. A transfer by the first release has none.
    sealed: Option<String>,
    /// The secrets whose masks are in that.
    sealed_masks: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
struct Private {
    authority: Option<Authority>,
    sent: SentSecrets,
    /// Its lineage, and the namespace of that.
    #[serde(rename = "line")]
    lineage: (Name, SandboxId),
}

/// The part of a [`Protected`] that this home's keys could recover.
pub(super) struct Unsealed {
    pub(super) authority: Option<Authority>,
    pub(super) sent: SentSecrets,
    pub(super) lineage: Option<(Name, SandboxId)>,
    /// What the sandbox has lost because the key is missing.
    pub(super) notices: Vec<String>,
}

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

    pub(super) fn seal(
        &self,
        authority: Option<Authority>,
        mut sent: SentSecrets,
        lineage: (Name, SandboxId),
    ) -> Result<Protected> {
        let key = self.first()?;
        let private = Private { authority, sent: sent.take_guessable(), lineage };
        let sealed = key.seal(PURPOSE, stored::encode(&private)?.into());
        let sealed_masks = private.sent.names();
        Ok(Protected { sent, sealed: Some(BASE64_STANDARD.encode(sealed)), sealed_masks })
    }

    /// `authority` is the one that the transfer has in the clear, as those by the first release do.
    pub(super) fn unseal(
        &self,
        protected: Protected,
        authority: Option<Authority>,
        has_processes: bool,
    ) -> Result<Unsealed> {
        let Protected { mut sent, sealed, sealed_masks } = protected;
        let Some(sealed) = sealed else {
            return Ok(Unsealed { authority, sent, lineage: None, notices: Vec::new() });
        };
        let sealed = BASE64_STANDARD.decode(sealed).unwrap_or_default();
        if let Some(text) = self.all()?.iter().find_map(|it| it.open(PURPOSE, sealed.clone()).ok())
        {
            let private: Private = stored::decode(&text, PURPOSE)?;
            sent.merge(&private.sent);
            let Private { authority, lineage, .. } = private;
            return Ok(Unsealed { authority, sent, lineage: Some(lineage), notices: Vec::new() });
        }
        let processes = has_processes.then(|| {
            "processes that were running, and had read the trust store, refuse the hosts whose TLS \
             the gateway opens until they are restarted"
                .to_owned()
        });
        let masks = sealed_masks.iter().take(64).map(|name| {
            format!("the short secret {name:.128} is not masked in responses until the sandbox sends it again")
        });
        let notice = |effect| {
            format!("this home lacks the `{KEYS}` of the one that it came from, so {effect}")
        };
        let notices = processes.into_iter().chain(masks).map(notice).collect();
        Ok(Unsealed { authority: Some(Authority::generate()?), sent, lineage: None, notices })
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
        let sealed = read(key.clone()).unwrap()[0].seal(PURPOSE, b"text".into());
        for text in [format!("\u{feff}{key}\r\n"), format!("\u{feff}\n\n {key}\t \n\n")] {
            assert_eq!(read(text).unwrap()[0].open(PURPOSE, sealed.clone()).unwrap(), b"text");
        }
        assert!(read(format!("{key}\nshort")).unwrap_err().message().contains("line 2"));
        assert!(read("\n".into()).unwrap_err().message().contains("has no key"));
    }
}
