//! Every reply is an object, so that a later release can add to it.

use schemars::{Schema, json_schema};
use serde_json::{Value, json};

/// How a result becomes an object.
#[derive(Clone, Copy, Debug)]
pub(super) enum Wrapping {
    /// The result is already an object.
    None,
    /// There is no result.
    Empty,
    /// It is the field of this name.
    Field(&'static str),
}

impl Wrapping {
    /// Parses the optional `as {field}` clause of a row in the table of operations.
    pub(super) const fn of(braces: &[&'static str]) -> Self {
        match braces {
            [] => Self::None,
            [name, ..] if name.is_empty() => Self::Empty,
            [name, ..] => Self::Field(name),
        }
    }

    pub(super) fn wrap(self, result: Value) -> Value {
        match self {
            Self::None => result,
            Self::Empty => json!({}),
            Self::Field(name) => Value::from_iter([(name, result)]),
        }
    }

    pub(super) fn open(self, mut reply: Value) -> Value {
        match self {
            Self::None => reply,
            Self::Empty => Value::Null,
            Self::Field(name) => reply.get_mut(name).map(Value::take).unwrap_or_default(),
        }
    }

    pub(super) fn describe(self, result: Schema) -> Schema {
        match self {
            Self::None => result,
            Self::Empty => json_schema!({ "type": "object" }),
            Self::Field(name) => {
                json_schema!({ "type": "object", "properties": { name: result }, "required": [name] })
            }
        }
    }
}
