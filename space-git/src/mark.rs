//! Marks, which tie a guest's files to the work that was applied from them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use space_core::{Error, ErrorKind, Result};

/// The name of one attempt to apply a sandbox's work. The guest keeps it on its disk, so after a
/// rewind, a fork or a crash it tells which applied work those files descend from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Mark(String);

impl Mark {
    /// One that no guest can guess.
    pub fn random() -> Self {
        Self(format!("{:032x}", u128::from_ne_bytes(space_core::random())))
    }

    /// The ref that has the work, once that is applied.
    pub(crate) fn reference(&self) -> String {
        format!("refs/space/applied/{self}")
    }
}

impl TryFrom<String> for Mark {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        match name.len() == 32 && name.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            true => Ok(Self(name)),
            false => Err(Error::new(ErrorKind::InvalidInput, "a mark is 32 hex digits")),
        }
    }
}

impl FromStr for Mark {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
