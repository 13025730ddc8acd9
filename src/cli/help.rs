//! Lays out the help: the commands by task, and a short `-h` for the two that have fifty flags.

use clap::builder::StyledStr;
use clap::{Arg, Command};

const GROUPS: [(&str, &str); 7] = [
    ("Run an agent", "run create exec attach ssh logs wait"),
    ("Review its work", "diff apply undo history fetch cp"),
    ("Manage sandboxes", "ls inspect start stop pause resume rm trash relink fork snapshot template"),
    ("Control what they reach", "policy secret port trust kit mcp"),
    ("Watch them", "tui stats audit packages"),
    ("Serve programs", "serve"),
    ("Set up and troubleshoot", "doctor selftest prepare df prune completion man version"),
];

/// What `-h` of `run` and `create` shows, by the id of each argument. `--help` has them all.
const SHORT_HELP: [(&str, &str); 12] = [
    ("agent", "An agent, a kit or a sandbox's name"),
    ("paths", "Folders to share, as HOST[:TARGET][:ro] [default: .]"),
    ("arguments", "Arguments for the agent"),
    ("name", "The sandbox's name [default: AGENT-FOLDER]"),
    ("rm", "Remove the sandbox at the end"),
    ("detach", "Leave the agent running"),
    ("clone", "Work in a private clone, not in your folder"),
    ("allow_network", "Allow a host, or a group such as @npm"),
    ("publish", "Publish a port on loopback"),
    ("env", "Set an environment variable in the guest"),
    ("kit", "Add tools, from `sbx kit ls`"),
    ("memory", "The guest's memory, such as 4g"),
];

pub fn lay_out(top: Command) -> Command {
    let template = grouped_commands(&top);
    top.help_template(template).mut_subcommand("run", shorten).mut_subcommand("create", shorten)
}

fn grouped_commands(top: &Command) -> StyledStr {
    let header = top.get_styles().get_header();
    let literal = top.get_styles().get_literal();
    let mut text = String::from("{about-with-newline}\n{usage-heading} {usage}\n");
    for (heading, names) in GROUPS {
        text += &format!("\n{header}{heading}:{header:#}\n");
        for command in names.split(' ').filter_map(|name| top.find_subcommand(name)) {
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            text += &format!("  {literal}{:10}{literal:#}  {about}\n", command.get_name());
        }
    }
    format!("{text}\n{header}Options:{header:#}\n{{options}}{{after-help}}").into()
}

fn shorten(command: Command) -> Command {
    let shorten_argument = |argument: Arg| match SHORT_HELP.iter().find(|(id, _)| argument.get_id() == *id) {
        Some((_, short)) => {
            let long = argument.get_help().cloned().unwrap_or_default();
            argument.long_help(long).help(*short).help_heading(None)
        }
        None => argument.hide_short_help(true),
    };
    let more = "--help has the other flags: limits, network rules, packages, masks and more.";
    command.mut_args(shorten_argument).after_help(more).after_long_help("")
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::CommandFactory;

    fn run_command() -> Command {
        let mut top = lay_out(crate::Cli::command().term_width(80));
        top.build();
        top.find_subcommand("run").unwrap().clone()
    }

    #[test]
    fn every_command_is_in_one_group() {
        let top = crate::Cli::command();
        let mut visible = Vec::from_iter(top.get_subcommands().filter(|it| !it.is_hide_set()).map(Command::get_name));
        let mut grouped = Vec::from_iter(GROUPS.iter().flat_map(|(_, names)| names.split(' ')));
        visible.sort();
        grouped.sort();
        assert_eq!(grouped, visible);
    }

    #[test]
    fn the_short_help_of_run_fits_a_screen() {
        let help = run_command().render_help().to_string();
        assert!(help.lines().count() <= 24 && help.lines().all(|line| line.len() <= 80), "{help}");
        assert!(SHORT_HELP.iter().all(|(_, text)| help.contains(text)), "{help}");
    }

    #[test]
    fn the_long_help_of_run_has_the_other_flags() {
        assert!(run_command().render_long_help().to_string().contains("--max-upload"));
    }
}
