//! The arguments of the commands that run something in a sandbox: `NAME COMMAND...` or `[NAME] -- COMMAND...`.

use crate::{Ui, default_name};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::text::shell_word;
use sbx_sandbox::Sandbox;

#[derive(clap::Args)]
pub struct NameAndCommand {
    /// The sandbox [default: this folder's]
    #[arg(index = 1)]
    pub name: Option<String>,
    /// The command and its arguments
    #[arg(index = 2, allow_hyphen_values = true, value_name = "COMMAND")]
    command: Vec<String>,
    /// The command, when no name comes before it
    #[arg(index = 3, last = true, value_name = "COMMAND")]
    last_command: Vec<String>,
}

impl NameAndCommand {
    /// `verb` is for the hint, in case the first word is a command.
    pub fn resolve(self, ui: &Ui, verb: &str) -> Result<(Sandbox, Vec<String>)> {
        let store = crate::store()?;
        let flag = self.command.first().filter(|first| first.starts_with('-')).cloned();
        let command = [self.command, self.last_command].concat();
        let Some(word) = self.name else { return Ok((default_name::sandbox(ui, None)?, command)) };
        let words = Vec::from_iter([&word].into_iter().chain(&command).map(shell_word));
        let instead = format!("sbx {verb} -- {}", words.join(" "));
        let sandbox = default_name::find_first_word(&word, |name| store.get(name), "the command", &instead)?;
        match flag {
            Some(flag) => Err(hinted(format!("`sbx {verb}` has no flag {flag}"), format!("sbx {verb} --help"))),
            None => Ok((sandbox, command)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::Parser;

    #[derive(Parser)]
    struct Line {
        #[arg(short)]
        tty: bool,
        #[command(flatten)]
        target: NameAndCommand,
    }

    fn parsed(line: &str) -> (Option<String>, String, bool) {
        let Line { tty, target } = Line::parse_from(line.split(' '));
        (target.name, [target.command, target.last_command].concat().join(" "), tty)
    }

    #[test]
    fn a_command_keeps_its_own_flags_and_dashes() {
        for line in ["exec box git -t -- a", "exec box -- git -t -- a"] {
            assert_eq!(parsed(line), (Some("box".into()), "git -t -- a".into(), false));
        }
    }

    #[test]
    fn a_flag_before_the_command_is_sbxs() {
        assert_eq!(parsed("exec box -t ls -h"), (Some("box".into()), "ls -h".into(), true));
    }

    #[test]
    fn no_name_follows_the_dashes() {
        assert_eq!(parsed("exec -t -- make all"), (None, "make all".into(), true));
    }
}
