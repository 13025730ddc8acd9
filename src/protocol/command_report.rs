//! The guest's own account of the commands that its programs have run.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const SHELLS: [&str; 7] = ["sh", "bash", "dash", "zsh", "ash", "ksh", "fish"];

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct CommandReport {
    pub commands: Vec<RanCommand>,
    /// How often each program was started as a part of a command, or in a flood.
    pub others: BTreeMap<String, u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RanCommand {
    pub command: Vec<String>,
    pub folder: Option<String>,
}

impl CommandReport {
    /// The most that the host accepts.
    pub const MAX_BYTES: usize = 96 << 10;
    /// So much text fits into that, although JSON may take six bytes for one.
    pub const MAX_TEXT: usize = 12 << 10;

    pub fn is_empty(&self) -> bool {
        self.commands.is_empty() && self.others.is_empty()
    }
}

/// A login shell's name starts with a dash.
pub fn is_shell(program: &str) -> bool {
    SHELLS.contains(&program.rsplit('/').next().unwrap_or_default().trim_start_matches('-'))
}

/// The place of the script in a command such as `bash -lc SCRIPT`.
pub fn shell_script(command: &[String]) -> Option<usize> {
    let (program, rest) = command.split_first()?;
    let mut has_script = false;
    let mut words = rest.iter().enumerate().filter(|_| is_shell(program));
    loop {
        let (at, word) = words.next()?;
        let Some(letters) = word.strip_prefix('-') else { return has_script.then_some(at + 1) };
        if !letters.starts_with('-') {
            has_script |= letters.contains('c');
            // As in `-euo pipefail`.
            if letters.ends_with(['o', 'O']) {
                words.next();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_script_follows_a_shells_options() {
        let place = |line: &str| shell_script(&Vec::from_iter(line.split(' ').map(String::from)));
        let lines =
            ["/bin/bash -c -l x", "sh -euo pipefail -c x y", "bash --norc x", "bash x -c y", "gcc -c x", "sh -c"];
        assert_eq!(lines.map(place), [Some(3), Some(4), None, None, None, None]);
    }
}
