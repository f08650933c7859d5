//! Lines for a guest's shell, in which a client's text stays text.

const START: &str = "set -- ";
const END: &str = "; exec \"$(command -v bash || echo sh)\" -c \"$1\"";

pub(crate) fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Has Bash run a line, or `sh` in an image that has no Bash.
pub(crate) fn in_bash(line: &str) -> String {
    format!("{START}{}{END}", quote(line))
}

/// The line in a command that [`in_bash`] has made, to show it. Any other command stays as it is.
pub(crate) fn line_in(command: &str) -> String {
    let Some((_, rest)) = command.split_once(START) else { return command.into() };
    let quoted = rest.strip_suffix(END).unwrap_or(rest);
    let line = quoted.strip_prefix('\'').unwrap_or(quoted);
    line.strip_suffix('\'').unwrap_or(line).replace(r"'\''", "'")
}
