//! Generates the man pages from the commands' help.

use anyhow::{Context, Result};
use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use sbx_base::error::Hinted;
use std::path::Path;

/// What holds for every command, and so is in no command's help: each heading, with its terms and their meanings.
pub const GENERAL: [(&str, &[(&str, &str)]); 2] = [
    (
        "Environment",
        &[
            (
                "SBX_HOME",
                "Holds the settings, sandboxes, logs and secrets, in place of the XDG folders and the keychain",
            ),
            ("SBX_CACHE_DIR", "Holds what can be downloaded or built again"),
            ("SBX_BACKEND", "The default for --backend"),
            ("SBX_LOG", "What to log on stderr: a level, or a filter such as info,sbx_proxy=debug"),
            ("SBX_API_TOKEN", "The token that callers of sbx serve need"),
            ("NO_COLOR", "Turns colour off"),
        ],
    ),
    (
        "Exit status",
        &[
            ("0", "Success. But run, exec and attach exit with the status of the guest's command"),
            ("1", "A failure, a failed check or a declined prompt"),
            ("2", "Wrong usage"),
            ("124", "A time limit ended the guest's command"),
            ("125", "sbx itself failed in run, exec or attach"),
        ],
    ),
];

/// Every command that help shows, each before its own subcommands.
pub fn commands(top: Command) -> Vec<Command> {
    fn add(command: &Command, all: &mut Vec<Command>) {
        all.push(command.clone());
        for inner in command.get_subcommands().filter(|inner| !inner.is_hide_set()) {
            add(inner, all);
        }
    }
    let mut top = top.disable_help_subcommand(true);
    top.build();
    let mut all = Vec::new();
    add(&top, &mut all);
    all
}

/// The ways to call it, as its help has them.
pub fn usage(command: &Command) -> String {
    let usage = command.clone().render_usage().to_string();
    Vec::from_iter(usage.trim_start_matches("Usage:").lines().map(str::trim)).join("\n")
}

/// The file's name and its content.
fn page(command: Command) -> Result<(String, Vec<u8>)> {
    // The synopsis would otherwise spell out every flag, and `run` has fifty.
    let usage = usage(&command);
    let is_top = command.get_bin_name() == Some("sbx");
    let man = Man::new(command.override_usage(usage).after_help(None::<&str>));
    // A date that is left out would have the other fields move up into its place.
    let man = man.date("\"\"").source(concat!("sbx ", env!("CARGO_PKG_VERSION"))).manual("sbx manual");
    let mut text = Vec::new();
    let mut end = Roff::new();
    man.render(&mut text)?;
    if is_top {
        for (heading, terms) in GENERAL {
            end.control("SH", [heading.to_uppercase().as_str()]);
            for &(term, meaning) in terms {
                end.control("TP", []).text([bold(term)]).text([roman(meaning)]);
            }
        }
    } else {
        end.control("SH", ["SEE ALSO"]).text([bold("sbx"), roman("(1)")]);
    }
    end.to_writer(&mut text)?;
    Ok((man.get_filename(), text))
}

/// Returns how many there are.
pub fn write(top: Command, folder: &Path) -> Result<usize> {
    let pages = commands(top).into_iter().map(page).collect::<Result<Vec<_>>>()?;
    std::fs::create_dir_all(folder)
        .and_then(|()| pages.iter().try_for_each(|(name, text)| std::fs::write(folder.join(name), text)))
        .with_context(|| format!("cannot write the man pages in {}", folder.display()))
        .hint("a folder that you can write, such as ~/.local/share/man/man1")?;
    Ok(pages.len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Cli;
    use clap::CommandFactory;

    #[test]
    fn each_visible_command_has_a_page() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("man/man1");
        assert_eq!(write(Cli::command(), &folder).unwrap(), folder.read_dir().unwrap().count());
        let read = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap().replace("\\-", "-");
        assert!(["sbx-run(1)", "SBX_HOME", "EXIT STATUS"].iter().all(|part| read("sbx.1").contains(part)));
        assert!(read("sbx-run.1").contains(r#".TH sbx-run 1 "" "sbx "#));
        assert!(read("sbx-run.1").contains("--allow-network"));
        assert!(read("sbx-policy-approval-respond.1").contains("sbx policy approval respond"));
        assert!(!folder.join("sbx-upload-pack.1").exists() && !folder.join("sbx-help.1").exists());
    }

    #[test]
    fn a_folder_that_cannot_be_made_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let error = sbx_base::error::causes(&write(Cli::command(), file.path()).unwrap_err());
        assert!(error.contains(file.path().to_str().unwrap()), "{error}");
    }
}
