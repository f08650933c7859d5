//! `space doctor`.

use serde_json::json;
use space_sandbox::{Result, RuntimeBuilder, Severity};

use crate::output::print;

/// Exits with 1 if sandboxes cannot run.
pub(crate) async fn doctor(builder: &RuntimeBuilder, json: bool) -> Result<u8> {
    let findings = builder.doctor().await?;
    if json {
        print(json!(findings));
    }
    for finding in findings.iter().filter(|_| !json) {
        let mark = format!("{:?}", finding.severity).to_lowercase();
        print(format_args!("{mark:8}{:17}{}", finding.subject, finding.detail));
        if let Some(remedy) = &finding.remedy {
            print(format_args!("{:25}remedy: {remedy}", ""));
        }
    }
    Ok(findings.iter().any(|finding| finding.severity == Severity::Error).into())
}
