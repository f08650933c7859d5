//! The types that operations take and return, and that `space-sandbox` re-exports.
//!
//! Users can read a reply, and cannot construct one, so a release can add fields. A runtime
//! constructs it from its `Fields` twin, which `space-sandbox` does not re-export.

/// Defines a reply, and its twin.
macro_rules! reply {
    (
        $(#[$attribute:meta])*
        pub struct $name:ident, built from $fields:ident {
            $($(#[$($field_attribute:tt)*])* $visibility:vis $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$attribute])*
        pub struct $name {
            $($(#[$($field_attribute)*])* $visibility $field: $type,)*
        }

        #[doc = concat!("The fields of a [`", stringify!($name), "`].")]
        #[derive(Clone)]
        #[expect(missing_docs, missing_debug_implementations, reason = "its twin has both")]
        pub struct $fields {
            $(pub $field: $type,)*
        }

        impl $fields {
            /// Takes a reply apart.
            pub fn of(reply: $name) -> Self {
                Self { $($field: reply.$field,)* }
            }

            /// Puts the reply together.
            pub fn build(self) -> $name {
                $name { $($field: self.$field,)* }
            }
        }
    };
}

mod access;
mod checkpoint;
mod events;
mod node;
mod options;
mod sandbox;
mod template;
mod transfer;
mod workspace;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::{
    access::*, checkpoint::*, events::*, node::*, options::*, sandbox::*, template::*, transfer::*,
    workspace::*,
};

/// Reads a type of a request in a reply, where a field that a later release added is passed over.
pub(crate) fn lenient<'de, D, T>(from: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: Default + Serialize + serde::de::DeserializeOwned,
{
    let mut fields = serde_json::Map::deserialize(from)?;
    let known = serde_json::json!(T::default());
    fields.retain(|name, _| known.get(name).is_some());
    serde_json::from_value(fields.into()).map_err(serde::de::Error::custom)
}

/// A path that means the same to a runtime in another process.
pub fn absolute(path: impl Into<PathBuf>) -> PathBuf {
    let path = path.into();
    std::path::absolute(&path).unwrap_or(path)
}
