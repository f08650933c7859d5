//! The fields in the query of a URL.

use schemars::{Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

/// The fields in a query, which has only text, with the types that the request has for them.
pub(crate) fn fields(
    request: fn(&mut SchemaGenerator) -> Schema,
    query: impl Iterator<Item = (String, String)>,
) -> Map<String, Value> {
    let request = request(&mut SchemaGenerator::default()).to_value();
    let mut fields = Map::new();
    for (name, text) in query {
        let kind = &request["properties"][&name]["type"];
        match kind.as_str().or(kind[0].as_str()) {
            Some("array") => {
                let list = fields.entry(name).or_insert(json!([])).as_array_mut();
                list.into_iter().for_each(|list| list.push(text.as_str().into()));
            }
            Some("integer" | "boolean") => {
                _ = fields.insert(name, text.parse().unwrap_or(json!(text)))
            }
            _ => _ = fields.insert(name, text.into()),
        }
    }
    fields
}
