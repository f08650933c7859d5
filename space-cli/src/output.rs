//! Results on standard output, as text or as JSON.

use std::{fmt::Display, io::Write, time::SystemTime};

use serde::Serialize;
use serde_json::json;
use space_sandbox::{Error, Sandbox, SandboxInfo};

use crate::progress::Reporter;

pub(crate) struct Output {
    pub(crate) json: bool,
    pub(crate) reporter: Reporter,
}

impl Output {
    /// Prints one of the two. Text that is empty takes no line.
    pub(crate) fn show(&self, value: &impl Serialize, text: impl Display) {
        self.reporter.clear();
        let text = if self.json { json!(value).to_string() } else { text.to_string() };
        if !text.is_empty() {
            print(text);
        }
    }

    /// Prints a sandbox's unread notices on standard error.
    pub(crate) async fn notices(&self, sandbox: &Sandbox) {
        // They stay for the next caller if they cannot be had.
        for notice in sandbox.take_notices().await.unwrap_or_default() {
            self.about(sandbox, notice);
        }
    }

    /// Says something of a sandbox on standard error, a line at a time.
    pub(crate) fn about(&self, sandbox: &Sandbox, text: impl Display) {
        self.reporter.clear();
        let name = sandbox.name().map_or(sandbox.id().to_string(), String::from);
        plain_lines(text).lines().for_each(|line| remark(format!("{name}: {line}")));
    }

    pub(crate) fn error(&self, error: &Error) {
        self.reporter.clear();
        if self.json { print(json!({ "error": error })) } else { remark(plain_lines(error)) }
    }
}

/// A reader that has gone, as `head` does, is no failure.
pub(crate) fn print(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

pub(crate) fn remark(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "space: {line}");
}

pub(crate) fn table<const N: usize>(
    heads: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = [heads.map(String::from)]
        .into_iter()
        .chain(rows)
        .map(|row| row.map(|cell| plain(&cell)))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        row.iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect::<String>()
            .trim_end()
            .to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Escapes control characters, so that untrusted text cannot inject terminal escape sequences.
pub(crate) fn plain(text: &str) -> String {
    text.chars()
        .flat_map(|c| if c.is_control() { c.escape_default().collect() } else { vec![c] })
        .collect()
}

/// The same for text of many lines, which keeps its tabs.
pub(crate) fn plain_lines(text: impl Display) -> String {
    let line = |line: &str| Vec::from_iter(line.split('\t').map(plain)).join("\t");
    Vec::from_iter(text.to_string().lines().map(line)).join("\n")
}

pub(crate) fn date(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

pub(crate) fn name(info: &SandboxInfo) -> String {
    info.name.clone().unwrap_or_else(|| info.id.to_string())
}
