//! Lists the commands in groups, which clap cannot do by itself.

use std::fmt::Write;

use clap::{Command, CommandFactory};

use crate::arguments::Arguments;

const GROUPS: [(&str, &str); 9] = [
    ("Sandboxes", "run create ls inspect update rm pause resume suspend stop events"),
    ("Inside a sandbox", "exec ps attach cp forward browser"),
    ("Checkpoints and forks", "checkpoint timeline changes rewind fork"),
    ("Templates", "template pool"),
    ("Network and secrets", "policy secret approvals audit"),
    ("Git and teamwork", "workspace submit sync diff apply note agent handoff"),
    ("Moving sandboxes", "export import push pull relocate"),
    ("Serving", "serve connect shutdown mcp key token quota node openapi"),
    ("This host", "setup doctor completions"),
];

/// The command line, with a first page of help that has those groups.
pub(crate) fn command() -> Command {
    let command = Arguments::command();
    let styles = command.get_styles();
    let header = styles.get_header();
    let literal = styles.get_literal();
    let mut template = String::from("{about-with-newline}\n{usage-heading} {usage}\n");
    for (heading, names) in GROUPS {
        let _ = write!(template, "\n{header}{heading}:{header:#}\n");
        for member in names.split(' ').filter_map(|name| command.find_subcommand(name)) {
            let about = member.get_about().cloned().unwrap_or_default();
            let _ = writeln!(template, "  {literal}{:12}{literal:#} {about}", member.get_name());
        }
    }
    let _ = write!(template, "\n{header}Global options:{header:#}\n{{options}}");
    command.help_template(template)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_well_formed() {
        command().debug_assert();
    }

    #[test]
    fn every_argument_has_help() {
        let mut commands = vec![command()];
        while let Some(command) = commands.pop() {
            for argument in command.get_arguments().filter(|it| !it.is_hide_set()) {
                assert!(argument.get_help().is_some(), "{command}: {}", argument.get_id());
            }
            commands.extend(command.get_subcommands().cloned());
        }
    }

    #[test]
    fn every_command_is_in_one_group() {
        let mut grouped = Vec::from_iter(GROUPS.iter().flat_map(|(_, names)| names.split(' ')));
        let command = command();
        let mut all = Vec::from_iter(command.get_subcommands().map(Command::get_name));
        grouped.sort_unstable();
        all.sort_unstable();
        assert_eq!(grouped, all);
    }

    #[test]
    fn a_command_lists_the_global_options_after_its_own() {
        let help =
            command().try_get_matches_from(["space", "rewind", "--help"]).unwrap_err().to_string();
        let (own, global) = help.split_once("Global options:").unwrap();
        assert!(own.contains("--discard") && !own.contains("--namespace"), "{help}");
        assert!(global.contains("--namespace") && global.contains("--home"), "{help}");
    }
}
