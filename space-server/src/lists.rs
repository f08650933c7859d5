//! Filters and pages, which every list takes in its query.

use std::time::SystemTime;

use base64::prelude::*;
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::Deserialize;
use serde_json::Value;
use space_sandbox::Result;

use crate::{
    call::{Call, invalid},
    query,
    route::Describe,
};

pub(crate) const FIELDS: [&str; 3] = ["filter", "limit", "cursor"];
/// Pages are in the order of those of these fields that their items have.
const ORDER: [&str; 7] = ["created", "id", "name", "template", "resources", "version", "process"];

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Selection {
    /// Each is `FIELD=VALUE`, such as `state=running` or `labels.team=red`. An item must match all.
    #[serde(default)]
    filter: Vec<String>,
    /// The most items in the reply, whose `next` then leads to the rest.
    #[schemars(range(min = 1))]
    limit: Option<usize>,
    /// The `next` of the page before. No item is missed or repeated if others come and go meanwhile.
    cursor: Option<String>,
}

/// A value as a filter has it.
fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

fn position(item: &Value) -> Vec<String> {
    let part = |field| match &item[field] {
        Value::Number(number) => format!("{:>20}", number.to_string()),
        Value::String(time) if field == "created" => {
            let time = humantime::parse_rfc3339(time).unwrap_or(SystemTime::UNIX_EPOCH);
            humantime::format_rfc3339_nanos(time).to_string()
        }
        other => text(other),
    };
    if item.is_object() { ORDER.map(part).into() } else { vec![text(item)] }
}

fn matches(item: &Value, filter: &str) -> bool {
    let (path, wanted) = filter.split_once('=').unwrap_or_default();
    // The key of a label may have dots of its own.
    let found = path.split_once('.').map_or(&item[path], |(field, key)| &item[field][key]);
    match found {
        Value::Array(values) => values.iter().any(|it| text(it) == wanted),
        _ if item.is_string() => item == wanted,
        _ => text(found) == wanted,
    }
}

impl Selection {
    /// `reply` describes the list, so that a mistake in a filter is not taken for an empty result.
    pub(crate) fn of(call: &Call, reply: Describe) -> Result<Self> {
        let fields = query::fields(Self::json_schema, call.queries());
        let selection: Self = serde_json::from_value(fields.into())
            .map_err(|error| invalid("the query is wrong").caused_by(error))?;
        if selection.limit == Some(0) {
            return Err(invalid("`limit` is at least 1"));
        }
        for filter in &selection.filter {
            let inline = SchemaSettings::default().with(|it| it.inline_subschemas = true);
            let list = reply(&mut inline.into_generator()).to_value();
            let fields = list["properties"]["items"]["items"]["properties"].as_object();
            let known = fields.map_or(vec!["name"], |it| it.keys().map(String::as_str).collect());
            let field = filter.split(['.', '=']).next().unwrap_or_default();
            if !filter.contains('=') || !known.contains(&field) {
                let remedy = format!("write FIELD=VALUE, with one of {}", known.join(", "));
                return Err(invalid(format!("{filter:?} is not a filter")).with_remedy(remedy));
            }
        }
        Ok(selection)
    }

    pub(crate) fn apply(self, mut reply: Value) -> Result<Value> {
        let Some(items) = reply["items"].as_array_mut() else { return Ok(reply) };
        items.retain(|item| self.filter.iter().all(|filter| matches(item, filter)));
        if self.limit.is_some() || self.cursor.is_some() {
            items.sort_by_cached_key(position);
        }
        if let Some(cursor) = self.cursor {
            let last = BASE64_URL_SAFE_NO_PAD.decode(cursor).unwrap_or_default();
            let last: Vec<String> = serde_json::from_slice(&last)
                .map_err(|_| invalid("`cursor` is not the `next` of a page"))?;
            items.drain(..items.partition_point(|item| position(item) <= last));
        }
        if let Some(limit) = self.limit.filter(|limit| *limit < items.len()) {
            items.truncate(limit);
            let last = Value::from(position(&items[limit - 1])).to_string();
            reply["next"] = BASE64_URL_SAFE_NO_PAD.encode(last).into();
        }
        Ok(reply)
    }
}
