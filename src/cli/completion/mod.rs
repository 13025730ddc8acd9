//! Shell completion. clap's script knows the commands and flags. For values that change, such as the names of
//! sandboxes, a function in front of it asks `sbx completion SHELL -- WORD...`.

mod cursor;
mod values;

use crate::commands::Cli;
use clap::CommandFactory;
use clap_complete::Shell;

/// The start of the function that clap's scripts for bash and zsh register.
const ENTRY: &str = "_sbx() {";

pub fn script(shell: Shell) -> String {
    let mut generated = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sbx", &mut generated);
    let generated = String::from_utf8_lossy(&generated);
    let in_front = |function: &str| generated.replacen(ENTRY, &format!("{function}\n_sbx_static() {{"), 1);
    match shell {
        Shell::Bash => in_front(include_str!("values.bash")),
        Shell::Zsh => in_front(include_str!("values.zsh")),
        // After a flag that requires a value, fish looks only at that flag's own line.
        Shell::Fish => generated.replace(" -r\n", " -r -a '(__fish_sbx_values)'\n") + include_str!("values.fish"),
        _ => generated.into(),
    }
}

/// The values that the last of `words` may become. Bash adds a further word: the end of that one which it will replace.
pub fn complete(shell: Shell, words: &[String]) -> Vec<String> {
    match (shell, words) {
        (Shell::Bash, [pieces @ .., replaced]) => {
            let mut words = rejoin(pieces);
            let typed = words.pop().unwrap_or_default();
            let kept = typed.strip_suffix(replaced.as_str()).unwrap_or_default();
            words.push(typed.replace('\\', ""));
            let values = complete(Shell::Zsh, &words).into_iter().map(|value| escape(&value));
            values.filter_map(|value| value.strip_prefix(kept).map(Into::into)).collect()
        }
        (_, [before @ .., current]) => {
            let Some(cursor) = cursor::locate(Cli::command(), before, current) else { return Vec::new() };
            let all = values::of(cursor.kind).into_iter().map(|value| format!("{}{value}", cursor.head));
            all.filter(|value| value.starts_with(current.as_str()) && !value.contains(char::is_control)).collect()
        }
        _ => Vec::new(),
    }
}

/// Bash cuts words at `=`, `:` and `@`.
fn rejoin(pieces: &[String]) -> Vec<String> {
    let mut words = Vec::<String>::new();
    for piece in pieces {
        match words.last_mut() {
            Some(last) if piece.starts_with(['=', ':']) || last.ends_with(['=', ':', '@']) => last.push_str(piece),
            Some(last) if piece.starts_with('@') && last.ends_with(',') => last.push_str(piece),
            _ => words.push(piece.clone()),
        }
    }
    words
}

/// Bash inserts a value as it is, so one such as `*.example.com` needs quoting.
fn escape(value: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "-_.:/@,=".contains(c);
    value.chars().flat_map(|c| (!is_plain(c)).then_some('\\').into_iter().chain([c])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_bash_has_cut_is_joined_again() {
        let joined = |line: &str| rejoin(&Vec::from_iter(line.split(' ').map(String::from))).join(" ");
        assert_eq!(joined("--kit = no"), "--kit=no");
        assert_eq!(joined("network @ np a.test : 4"), "network @np a.test:4");
        assert_eq!(joined("--allow-network =@ npm, @ py"), "--allow-network=@npm,@py");
    }

    #[test]
    fn each_script_asks_for_values() {
        for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
            assert!(script(shell).contains(&format!("sbx completion {shell} --")), "{shell}");
        }
    }
}
