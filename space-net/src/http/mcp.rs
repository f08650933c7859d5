//! Finds the tools that a body calls, if it is JSON-RPC of the Model Context Protocol.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, SeqAccess, Visitor},
};

/// The relevant parts of a JSON value. Servers treat duplicate keys and key case differently, so every
/// possible interpretation is kept.
#[derive(Default)]
struct Found {
    text: Option<String>,
    names: Vec<String>,
    tools: Vec<String>,
    has_nameless_call: bool,
}

impl<'de> Deserialize<'de> for Found {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self::default())
    }
}

macro_rules! pass_over {
    ($($method:ident($type:ty)),*) => {
        $(fn $method<E>(self, _: $type) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for Found {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    pass_over!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self { text: Some(text.into()), ..self })
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut batch: A) -> Result<Self, A::Error> {
        while let Some(message) = batch.next_element::<Self>()? {
            self.tools.extend(message.tools);
            self.has_nameless_call |= message.has_nameless_call;
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        let mut is_call = false;
        let mut names = Vec::new();
        while let Some(key) = fields.next_key::<String>()? {
            // Compare in upper case, because Go's JSON decoder folds U+017F (long s) to `s`.
            match &*key.to_uppercase() {
                "METHOD" => {
                    let method = fields.next_value::<Self>()?.text.unwrap_or_default();
                    is_call |= method.trim().eq_ignore_ascii_case("tools/call");
                }
                "PARAMS" => names.extend(fields.next_value::<Self>()?.names),
                "NAME" => self.names.extend(fields.next_value::<Self>()?.text),
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        self.has_nameless_call = is_call && names.is_empty();
        self.tools = if is_call { names } else { Vec::new() };
        Ok(self)
    }
}

/// The tools called. `None` if the body is clearly not JSON; an error if it may be but does not parse.
pub(super) fn tools(body: &[u8]) -> Result<Option<Vec<String>>, String> {
    match body.trim_ascii_start() {
        [] => Ok(Some(Vec::new())),
        // These begin JSON, with comments, with a byte-order mark, or in UTF-16 or UTF-32.
        [b'{' | b'[' | b'/' | 0xef | 0xfe | 0xff | 0, ..] => {
            match serde_json::from_slice::<Found>(body) {
                Ok(Found { has_nameless_call: true, .. }) => {
                    Err("it calls a tool without naming it".into())
                }
                Ok(found) => Ok(Some(found.tools)),
                Err(error) => Err(format!("its body is not plain JSON: {error}")),
            }
        }
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    fn tools(body: &str) -> Result<Option<String>, String> {
        Ok(super::tools(body.as_bytes())?.map(|tools| tools.join(" ")))
    }

    #[test]
    fn every_tool_that_a_server_might_call_is_found() {
        for (body, expected) in [
            (r#"{"method":"tools/call","params":{"name":"a","arguments":{"name":"x"}}}"#, "a"),
            (r#" {"params":{"n\u0061me":"\u0061"},"method":"tools\/call","id":null}"#, "a"),
            (r#"{"method":"tools/call","params":{"name":"a","name":"b"},"method":"ping"}"#, "a b"),
            (r#"{"Method":"tools/call","params":{"name":"a"},"paramſ":{"NAME":"b"}}"#, "a b"),
            (r#"[1.5,{"method":"ping"},{"method":"tools/call","params":{"name":"a"}}]"#, "a"),
            (r#"{"method":"prompts/get","params":{"name":"a"}}"#, ""),
            ("", ""),
        ] {
            assert_eq!(tools(body), Ok(Some(expected.into())), "{body}");
        }
        assert_eq!(tools("a=b"), Ok(None));
        for body in [
            "{} {}",
            "\u{feff}{}",
            "{\0}\0",
            "/**/{}",
            r#"{"method":"tools/call","params":["a"]}"#,
            &"[".repeat(999),
        ] {
            assert!(tools(body).is_err(), "{body}");
        }
    }
}
