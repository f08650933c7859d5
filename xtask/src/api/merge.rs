//! Merges rustdoc's JSON of several crates, because cargo-semver-checks does not follow a re-export
//! into another crate. It would take an item that has moved for one that is gone.

use std::collections::HashMap;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

/// More than any one crate has ids.
const IDS_PER_CRATE: u64 = 1 << 20;

/// Describes `crates` as if all of their items were in the one called `name`.
pub(super) fn as_one_crate(name: &str, crates: &[Value]) -> Result<Value> {
    let is_main = |it: &&Value| it["index"][it["root"].to_string()]["name"] == name;
    let main = crates.iter().find(is_main).with_context(|| format!("{name} has no JSON"))?;
    let others = crates.iter().filter(|it| !is_main(it));
    let numbered =
        || (0..).map(|number| number * IDS_PER_CRATE).zip([main].into_iter().chain(others.clone()));
    let place = |summary: &Value| format!("{} {}", summary["kind"], summary["path"]);

    // An item has an id in each crate that mentions it. That of the crate which defines it wins.
    let mut ids = HashMap::<String, u64>::new();
    for (offset, krate) in numbered() {
        for (id, summary) in entries(&krate["paths"]) {
            if summary["crate_id"] == 0 || !ids.contains_key(&place(summary)) {
                ids.insert(place(summary), offset + id);
            }
        }
    }

    let mut index = Map::new();
    let mut paths = Map::new();
    for (offset, krate) in numbered() {
        let new_id = |id: u64| match &krate["paths"][id.to_string()] {
            summary if summary["crate_id"].as_u64() > Some(0) => ids[&place(summary)],
            _ => offset + id,
        };
        for (id, item) in entries(&krate["index"]).filter(|(id, _)| new_id(*id) == offset + id) {
            let mut item = item.clone();
            renumber(&mut item, &new_id);
            index.insert(new_id(id).to_string(), item);
        }
        for (id, summary) in entries(&krate["paths"]).filter(|(id, _)| new_id(*id) == offset + id) {
            paths.insert(new_id(id).to_string(), summary.clone());
        }
    }
    let mut merged = main.clone();
    merged["index"] = index.into();
    merged["paths"] = paths.into();
    Ok(merged)
}

fn entries(map: &Value) -> impl Iterator<Item = (u64, &Value)> {
    map.as_object().into_iter().flatten().filter_map(|(id, value)| Some((id.parse().ok()?, value)))
}

/// Every number in an item is an id, but for those in the fields that are skipped here.
fn renumber(value: &mut Value, new_id: &impl Fn(u64) -> u64) {
    match value {
        Value::Number(id) => *value = id.as_u64().map(new_id).into(),
        Value::Array(items) => items.iter_mut().for_each(|item| renumber(item, new_id)),
        Value::Object(fields) => {
            for (name, field) in fields {
                if !["attrs", "crate_id", "span"].contains(&name.as_str()) {
                    renumber(field, new_id);
                }
            }
        }
        _ => {}
    }
}
