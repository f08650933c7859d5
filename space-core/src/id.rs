use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// Makes serde use a type's `Display` and `FromStr`, so that stored values are checked too.
macro_rules! stored_as_text {
    ($name:ident, $pattern:expr) => {
        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "type": "string", "pattern": $pattern })
            }
        }

        impl Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

macro_rules! hex_id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal, $len:literal, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name([u8; $len]);

        impl $name {
            /// The value with these bytes.
            pub const fn from_bytes(bytes: [u8; $len]) -> Self {
                Self(bytes)
            }

            /// The hexadecimal digits, without the prefix.
            pub fn hex(&self) -> String {
                hex::encode(self.0)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}{}", $prefix, self.hex())
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let mut bytes = [0; $len];
                match text.strip_prefix($prefix).map(|hex| hex::decode_to_slice(hex, &mut bytes)) {
                    Some(Ok(())) => Ok(Self(bytes)),
                    _ => Err(Error::new(
                        ErrorKind::InvalidInput,
                        format!("{text:?} is not {}: that is {:?} and {} hex digits", $what, $prefix, $len * 2),
                    )),
                }
            }
        }

        stored_as_text!($name, format!("^{}[0-9a-f]{{{}}}$", $prefix, $len * 2));
    };
}

hex_id!(
    /// Identifies a sandbox on every host: `sb-` and 32 hexadecimal digits.
    SandboxId, "sb-", 16, "a sandbox id"
);

impl SandboxId {
    /// The name of the branch that `space run` leaves this sandbox's work on.
    pub fn work_branch(&self) -> String {
        format!("space/{}", &self.hex()[..8])
    }
}

hex_id!(
    /// Identifies a checkpoint on every host: `cp-` and 32 hexadecimal digits.
    CheckpointId, "cp-", 16, "a checkpoint id"
);
hex_id!(
    /// Identifies a request that waits for approval: `ap-` and 12 hexadecimal digits.
    ApprovalId, "ap-", 6, "an approval id"
);
hex_id!(
    /// Identifies an agent's hold on a sandbox: `gr-` and 32 hexadecimal digits.
    GrantId, "gr-", 16, "a grant id"
);
hex_id!(
    /// Identifies an API key, and is no secret: `ky-` and 16 hexadecimal digits.
    KeyId, "ky-", 8, "a key id"
);
hex_id!(
    /// A SHA-256 digest: `sha256:` and 64 hexadecimal digits.
    Digest, "sha256:", 32, "a digest"
);

/// A name that a user chose, safe as a file name and as a part of a URL.
///
/// It has 1 to 63 ASCII letters, digits, `-`, `_` and `.`, and starts with a letter or a digit.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(String);

impl Name {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// `default`, the namespace of those who choose none.
impl Default for Name {
    fn default() -> Self {
        Self("default".into())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let legal = text.len() <= 63
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if !legal {
            return Err(Error::new(ErrorKind::InvalidInput, format!("{text:?} is not a name"))
                .with_remedy(
                    "use 1 to 63 letters, digits, '-', '_' and '.', starting with a letter or digit",
                ));
        }
        Ok(Self(text.to_owned()))
    }
}

stored_as_text!(Name, "^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_read_back_and_do_not_mix() {
        let id = CheckpointId::from_bytes([0xab; 16]);
        assert_eq!(id.to_string().parse::<CheckpointId>().unwrap(), id);
        assert!(id.to_string().parse::<SandboxId>().is_err());
        assert!("cp-abab".parse::<CheckpointId>().is_err());
    }

    #[test]
    fn names_cannot_be_paths_or_flags() {
        for bad in ["", ".", "..", "a/b", "-x", "a b", "é", "a\0", &"a".repeat(64)] {
            assert!(bad.parse::<Name>().is_err(), "{bad:?}");
        }
        assert_eq!("Py_3.12-slim".parse::<Name>().unwrap().as_str(), "Py_3.12-slim");
    }
}
