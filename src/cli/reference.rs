//! Keeps `docs/cli.md` the same as the help, and the help in one style.

use crate::Cli;
use crate::man_pages::{GENERAL, commands, usage};
use clap::{Arg, Command, CommandFactory};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/cli.md");
const OPENING: &str = "\
<!-- Generated from the help. To bring it up to date: SBX_UPDATE_DOCS=1 cargo test -p sbx-cli --lib reference -->

# The command line

`sbx COMMAND --help` and the pages from `sbx man DIR` say the same. Results go to stdout, and progress and errors to
stderr. Sizes are written like `512m` or `4GiB`, and times like `90s` or `1h30m`.
";

fn name(command: &Command) -> &str {
    command.get_bin_name().unwrap()
}

fn about(command: &Command) -> String {
    command.get_about().map(ToString::to_string).unwrap_or_default()
}

fn help(argument: &Arg) -> String {
    argument.get_help().map(ToString::to_string).unwrap_or_default()
}

/// Those that help shows, without clap's own.
fn arguments(command: &Command) -> impl Iterator<Item = &Arg> {
    let is_ours =
        |argument: &&Arg| !argument.is_hide_set() && !["help", "version"].contains(&argument.get_id().as_str());
    command.get_positionals().chain(command.get_arguments().filter(|it| !it.is_positional())).filter(is_ours)
}

fn link(command: &Command) -> String {
    format!("[`{}`](#{})", name(command), name(command).replace(' ', "-"))
}

/// Help is plain text, but for its backquotes.
fn escape(text: &str) -> String {
    let plain = |part: &str| part.replace('*', "\\*").replace('<', "\\<").replace('~', "\\~");
    let parts = text.split('`').enumerate().map(|(index, part)| if index % 2 == 0 { plain(part) } else { part.into() });
    Vec::from_iter(parts).join("`")
}

fn table(heading: &str, rows: impl Iterator<Item = (String, String)>) -> String {
    let cell = |text: &str| text.replace('|', "\\|");
    let rows: String = rows.map(|(term, meaning)| format!("| {} | {} |\n", cell(&term), cell(&meaning))).collect();
    if rows.is_empty() { rows } else { format!("\n| {heading} | Meaning |\n|---|---|\n{rows}") }
}

fn row(argument: &Arg) -> (String, String) {
    let mut meaning = escape(&help(argument));
    if argument.get_action().takes_values() {
        for default in argument.get_default_values() {
            meaning += &format!(" [default: {}]", default.display());
        }
        let values = argument.get_possible_values();
        for value in values.iter().filter(|value| !value.is_hide_set() && !argument.is_hide_possible_values_set()) {
            meaning += &match value.get_help() {
                Some(help) => format!("<br>`{}`: {}", value.get_name(), escape(&help.to_string())),
                None if meaning.ends_with('`') => format!(", `{}`", value.get_name()),
                None => format!("<br>`{}`", value.get_name()),
            };
        }
    }
    let short = argument.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
    (format!("`{short}{argument}`"), meaning)
}

fn subcommands(command: &Command) -> String {
    let visible = command.get_subcommands().filter(|inner| !inner.is_hide_set());
    table("Command", visible.map(|inner| (link(inner), escape(&about(inner)))))
}

/// It leaves out the arguments of `base`, if it has all of them.
fn section(command: &Command, base: &Command) -> String {
    let level = if name(command).split(' ').count() == 2 { "##" } else { "###" };
    let about = escape(&about(command));
    let mut text = format!("\n{level} {}\n\n{about}.\n\n```text\n{}\n```\n", name(command), usage(command));
    let mut own = Vec::from_iter(arguments(command));
    let shared = Vec::from_iter(arguments(base).map(row));
    if name(command) != name(base) && shared.iter().all(|shared| own.iter().any(|it| row(it) == *shared)) {
        own.retain(|argument| !shared.contains(&row(argument)));
        text += &format!("\nIt takes all the arguments of {}, and these:\n", link(base));
    }
    while let Some(heading) = own.first().map(|first| first.get_help_heading()) {
        let group = own.extract_if(.., |argument| argument.get_help_heading() == heading);
        text += &table(heading.unwrap_or("Argument"), group.map(row));
    }
    text + &subcommands(command)
}

fn page() -> String {
    let all = commands(Cli::command());
    let create = all.iter().find(|command| name(command) == "sbx create").unwrap();
    let top = &all[0];
    let mut text = format!("{OPENING}{}", subcommands(top));
    text += &table("Flag, before the command", arguments(top).map(row));
    for (heading, terms) in GENERAL {
        text += &table(heading, terms.iter().map(|(term, meaning)| (format!("`{term}`"), escape(meaning))));
    }
    text.extend(all[1..].iter().map(|command| section(command, create)));
    text
}

#[test]
fn the_reference_is_what_the_help_says() {
    let page = page();
    if std::env::var_os("SBX_UPDATE_DOCS").is_some_and(|value| value == "1") {
        std::fs::write(PAGE, &page).unwrap();
    }
    let kept = std::fs::read_to_string(PAGE).unwrap();
    let first = kept.lines().zip(page.lines()).find(|(kept, wanted)| kept != wanted);
    assert!(
        kept == page,
        "docs/cli.md differs at {first:?}; try: SBX_UPDATE_DOCS=1 cargo test -p sbx-cli --lib reference"
    );
}

fn fault(text: &str) -> Option<&'static str> {
    match text {
        "" => Some("has no help"),
        _ if !text.starts_with(|first: char| first.is_ascii_uppercase()) => Some("should start with a capital"),
        _ if text.ends_with('.') => Some("should end without a full stop"),
        _ if text.contains("[default") && !text.ends_with(']') => Some("should have its default last"),
        _ if ["The same", "Such as"].iter().any(|start| text.starts_with(start)) => Some("should say what it is"),
        _ if text.len() > 200 => Some("should leave the details to docs/"),
        _ => None,
    }
}

#[test]
fn every_command_and_argument_has_help_in_one_style() {
    let mut faults = Vec::new();
    for command in commands(Cli::command()) {
        faults.extend(fault(&about(&command)).map(|fault| format!("{} {fault}", name(&command))));
        for argument in arguments(&command) {
            let is_odd = argument.get_long() == Some("json") && !help(argument).starts_with("Print JSON");
            let fault = fault(&help(argument)).or(is_odd.then_some("should start with `Print JSON`"));
            faults.extend(fault.map(|fault| format!("{} {argument} {fault}", name(&command))));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
