//! Names that are safe on Git's command line.

use std::{ffi::OsStr, fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

const MAX_BRANCH: usize = 200;

/// The name of a branch, without `refs/heads/`.
#[derive(
    Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(try_from = "String")]
pub struct Branch(String);

/// The id of a commit, as 40 hexadecimal digits.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Commit(String);

impl Branch {
    /// Its full name, with `refs/heads/`.
    pub fn reference(&self) -> String {
        format!("refs/heads/{self}")
    }
}

/// `main`.
impl Default for Branch {
    fn default() -> Self {
        Self("main".into())
    }
}

impl TryFrom<String> for Branch {
    type Error = Error;

    /// The rules are those of `git check-ref-format --branch`.
    fn try_from(name: String) -> Result<Self> {
        let is_bad =
            |part: &str| part.is_empty() || part.starts_with('.') || part.ends_with(".lock");
        let fault = if name.len() > MAX_BRANCH {
            format!("a branch's name has at most {MAX_BRANCH} bytes")
        } else if name.split('/').any(is_bad)
            || name.contains(|it: char| it.is_ascii_control() || " ~^:?*[\\".contains(it))
            || ["..", "@{"].iter().any(|it| name.contains(it))
            || ["HEAD", "@"].contains(&&*name)
            || name.starts_with('-')
            || name.ends_with('.')
        {
            format!("{name:?} is not a name that Git allows for a branch")
        } else {
            return Ok(Self(name));
        };
        Err(Error::new(ErrorKind::InvalidInput, fault))
    }
}

impl TryFrom<String> for Commit {
    type Error = Error;

    fn try_from(id: String) -> Result<Self> {
        if id.len() == 40 && id.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Ok(Self(id.to_ascii_lowercase()));
        }
        let message = format!("{id:.80?} is not the id of a commit: that is 40 hex digits");
        Err(Error::new(ErrorKind::InvalidInput, message))
    }
}

macro_rules! text {
    ($name:ident) => {
        impl $name {
            /// As text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl AsRef<OsStr> for $name {
            fn as_ref(&self) -> &OsStr {
                self.0.as_ref()
            }
        }
    };
}

text!(Branch);
text!(Commit);
