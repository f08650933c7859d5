//! The OpenAPI document, made from the routes and from the types of their requests and replies.

use std::{future::ready, sync::LazyLock};

use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};
use space_api::http;
use space_core::Name;
use space_sandbox::{Error, Role};

use crate::{
    call::ok,
    lists::Selection,
    route::{About, Need, Route},
};

/// The route that serves the document, which is made when it is first asked for.
pub(crate) fn route(make: fn() -> Value) -> Route {
    let document = LazyLock::new(make);
    Route::new("GET", "/openapi.json", Need::Nothing, move |_| ready(ok(&*document)))
}

pub(crate) fn document(routes: &[Route]) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut generator = settings.into_generator();
    let mut paths = json!({});
    for route in routes {
        if let Some(about) = &route.about {
            paths[&route.path][route.method.to_lowercase()] =
                operation(route, about, &mut generator);
        }
    }
    let failure = json!({
        "type": "object",
        "required": ["error"],
        "properties": { "error": generator.subschema_for::<Error>() },
    });
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "SPACE",
            "version": env!("CARGO_PKG_VERSION"),
            "description": format!(
                "MicroVM sandboxes for AI agents. `x-role` is the least role that may make a call. \
                 An admin names a tenant in the header `{}`, and an operator an agent to act as in `{}`.",
                http::NAMESPACE,
                http::AGENT,
            ),
        },
        "paths": paths,
        "security": [{ "key": [] }],
        "components": {
            "schemas": generator.take_definitions(true),
            "securitySchemes": { "key": { "type": "http", "scheme": "bearer" } },
            "responses": { "Failure": {
                "description": "What failed, and what to do about it.",
                "content": { "application/json": { "schema": failure } },
            } },
        },
    })
}

fn operation(route: &Route, about: &About, generator: &mut SchemaGenerator) -> Value {
    let request = about.request.map_or(json!({}), |describe| describe(generator).to_value());
    let mut fields = request["properties"].as_object().cloned().unwrap_or_default();
    let mut required = request["required"].as_array().cloned().unwrap_or_default();
    if about.is_list {
        let selection = Selection::json_schema(generator).to_value();
        fields.extend(selection["properties"].as_object().cloned().unwrap_or_default());
    }
    let mut parameters = Vec::new();
    for name in route.path.split(['{', '}']).skip(1).step_by(2) {
        let schema = fields.remove(name).unwrap_or_else(|| match name {
            "port" => generator.subschema_for::<u16>().to_value(),
            "process" => generator.subschema_for::<u64>().to_value(),
            _ => generator.subschema_for::<Name>().to_value(),
        });
        parameters.push(json!({ "name": name, "in": "path", "required": true, "schema": schema }));
        required.retain(|other| other != name);
    }
    let reply = match about.reply {
        Ok(describe) if about.gives_lines => {
            let error = generator.subschema_for::<Error>();
            let line = json!({
                "description": "Each line that is not empty has a `result`, or the `error` that ends them.",
                "type": "object",
                "properties": { "result": describe(generator), "error": error },
            });
            json!({ http::NOTICES: { "x-item-schema": line } })
        }
        Ok(describe) => {
            let mut schema = describe(generator).to_value();
            if about.is_list {
                let next = "The `cursor` of the next page, if there is one.";
                schema["properties"]["next"] = json!({ "type": "string", "description": next });
            }
            json!({ "application/json": { "schema": schema } })
        }
        Err(media) => json!({ media: {} }),
    };
    let mut operation = json!({
        "operationId": about.name,
        "summary": about.summary.trim(),
        "responses": {
            "200": { "description": "It is done.", "content": reply },
            "default": { "$ref": "#/components/responses/Failure" },
        },
    });
    if about.has_query || matches!(route.method, "GET" | "DELETE") {
        parameters.extend(std::mem::take(&mut fields).into_iter().map(|(name, schema)| {
            let required = required.iter().any(|other| *other == name);
            json!({ "name": name, "in": "query", "required": required, "schema": schema })
        }));
    }
    if about.takes_bytes {
        operation["requestBody"] = json!({ "content": { "application/octet-stream": {} } });
    } else if !fields.is_empty() {
        let schema = json!({
            "type": "object", "properties": fields, "required": required, "additionalProperties": false,
        });
        let content = json!({ "application/json": { "schema": schema } });
        operation["requestBody"] = json!({ "required": !required.is_empty(), "content": content });
    }
    operation["parameters"] = parameters.into();
    match route.need {
        Need::Nothing => operation["security"] = json!([]),
        Need::Key(role) => operation["x-role"] = json!(role),
        Need::Guest | Need::Port => operation["x-role"] = json!(Role::Agent),
    }
    operation
}

#[cfg(test)]
mod tests {
    /// Clients depend on it. `cargo run --bin space openapi > space-server/openapi.json` accepts a change.
    #[test]
    fn the_document_changes_only_on_purpose() {
        let frozen: serde_json::Value =
            serde_json::from_str(include_str!("../openapi.json")).unwrap();
        let document: serde_json::Value = serde_json::from_str(&crate::Api::openapi()).unwrap();
        for part in ["/paths", "/components/schemas"] {
            let [now, then] = [&document, &frozen].map(|it| it.pointer(part).unwrap());
            for name in [now, then].into_iter().flat_map(|it| it.as_object().unwrap().keys()) {
                assert_eq!(now[name], then[name], "{name}");
            }
        }
    }
}
