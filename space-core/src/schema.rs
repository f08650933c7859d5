//! How times and durations are described in the OpenAPI document.

use schemars::JsonSchema;

/// A duration, such as `500ms`, `10m` or `1h 30m`.
#[derive(Debug, JsonSchema)]
#[schemars(example = &"10m")]
pub struct Span(pub String);

/// A time in RFC 3339, in UTC.
#[derive(Debug, JsonSchema)]
#[schemars(extend("format" = "date-time"))]
pub struct Time(pub String);
