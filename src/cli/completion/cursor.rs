//! Finds the argument that the cursor is in, by having clap parse the line with a mark in its place.

use super::values::Kind;
use clap::builder::ValueParser;
use clap::{Arg, ArgMatches, Command};

const MARK: &str = "\u{1}";

pub struct Cursor {
    pub kind: Kind,
    /// What comes before the value in its word, as in `--kit=node,`.
    pub head: String,
}

/// The line is unfinished, so any value must do.
fn take_any_value(command: Command) -> Command {
    let loosen = |arg: Arg| if arg.get_action().takes_values() { arg.value_parser(ValueParser::string()) } else { arg };
    command.mut_args(loosen).mut_subcommands(take_any_value).allow_missing_positional(false)
}

fn has_value(matches: &ArgMatches, id: &str, is_wanted: impl Fn(&str) -> bool) -> bool {
    let values = matches.try_get_raw(id).ok().flatten();
    values.into_iter().flatten().any(|value| value.to_str().is_some_and(&is_wanted))
}

/// `top` is the first word after `sbx`.
fn kind_of(top: &str, arg: &Arg, matches: &ArgMatches) -> Option<Kind> {
    let is_rule = arg.get_value_names().is_some_and(|names| names.iter().any(|name| name == "RULE"));
    let is_about_packages = has_value(matches, "subject", |subject| subject.starts_with("package"));
    Some(match (top, arg.get_id().as_str()) {
        ("policy", "id") => Kind::WaitingHost,
        ("policy", "target") if !is_about_packages => Kind::Host,
        _ if is_rule && !is_about_packages => Kind::Rule,
        ("snapshot", "names") | (_, "snapshot" | "from") => Kind::Snapshot,
        ("template", "names") | (_, "template") => Kind::Template,
        ("secret" | "mcp" | "trash", "name" | "names") => return None,
        ("trash", "entry") => Kind::Removed,
        (_, "name" | "names" | "sandbox") => Kind::Sandbox,
        ("run" | "create", "agent") => Kind::Agent,
        ("kit", "kit") => Kind::Kit,
        (_, "kit") => Kind::Mixin,
        _ => return None,
    })
}

/// `None` if the values there are ones that clap's script knows, or that nobody does.
pub fn locate(command: Command, before: &[String], current: &str) -> Option<Cursor> {
    let value_start = if current.starts_with('-') { current.find('=')? + 1 } else { 0 };
    let head = &current[..current.rfind(',').map_or(0, |at| at + 1).max(value_start)];
    let marked = format!("{head}{MARK}");
    let words = ["sbx"].into_iter().chain(before.iter().map(String::as_str)).chain([marked.as_str()]);
    let parsed = take_any_value(command.clone()).ignore_errors(true).try_get_matches_from(words).ok()?;
    let mut matches = &parsed;
    let mut command = &command;
    while let Some((name, inner)) = matches.subcommand() {
        command = command.find_subcommand(name)?;
        matches = inner;
    }
    let arg = command.get_arguments().find(|arg| has_value(matches, arg.get_id().as_str(), |value| value == MARK))?;
    Some(Cursor { kind: kind_of(parsed.subcommand_name()?, arg, matches)?, head: head.into() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::CommandFactory;

    /// The cursor is at the end of `line`.
    fn kind_at(line: &str) -> Option<Kind> {
        let words = Vec::from_iter(line.split(' ').map(String::from));
        let (current, before) = words.split_last().unwrap();
        locate(crate::Cli::command(), before, current).map(|cursor| cursor.kind)
    }

    #[test]
    fn a_name_is_completed_wherever_one_goes() {
        for line in
            ["diff ", "-v undo --all b", "rm a ", "exec -u root ", "fork ", "port publish ", "secret ls --sandbox="]
        {
            assert_eq!(kind_at(line), Some(Kind::Sandbox), "{line}");
        }
    }

    #[test]
    fn paths_commands_and_flags_are_left_to_the_shell() {
        for line in
            ["", "di", "diff box ", "diff -- ", "diff --", "exec box ", "exec -- ", "run claude -- ", "secret set "]
        {
            assert_eq!(kind_at(line), None, "{line}");
        }
    }

    #[test]
    fn a_host_is_completed_only_for_the_network() {
        assert_eq!(kind_at("policy allow network a.test,"), Some(Kind::Rule));
        assert_eq!(kind_at("run claude --allow-network=@"), Some(Kind::Rule));
        assert_eq!(kind_at("policy approval respond "), Some(Kind::WaitingHost));
        assert_eq!(kind_at("policy allow package "), None);
    }

    #[test]
    fn kits_are_completed_by_their_kind() {
        assert_eq!(
            ["run ", "run claude --kit node,", "kit inspect "].map(kind_at),
            [Kind::Agent, Kind::Mixin, Kind::Kit].map(Some)
        );
    }
}
