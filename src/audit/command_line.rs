//! Makes a command fit for the log: without an agent's wrapper, without secrets, and readable.

use regex::{Captures, Regex};
use sbx_protocol::shell_script;
use sbx_secret_scan::detectors::REDACTED;
use sbx_secret_scan::variable::names_secret;
use std::sync::LazyLock;

/// Each has a `value`, which is secret if there is no `name` or that says so. `VALUE` stands for one shell word.
const FORMS: [&str; 7] = [
    r"\b(Bearer|Basic) (?<value>[\w.~+/=-]{8,})",
    r"(?<name>[\w.-]+)=VALUE",
    r"\bset +(?<name>[^\s=]+) +VALUE",
    r"(^|\s)--(?<name>[\w-]+) +VALUE",
    r#"(?<name>[\w-]+)\\?["']?: *(\\?["'])?(Bearer |Basic |token )?(?<value>[^\s"'\\;&|<>()`$]+)"#,
    r#"\bcurl\b[^\n;&|]*? (-u|--user|-U|--proxy-user)[ =]?["']?[^\s:"']*:(?<value>[^\s"';&|`$]+)"#,
    r"\b(sshpass -p ?|(mysql|mysqldump|mariadb)\b[^\n;&|]*? -p|login\b[^\n;&|]*? -p |redis-cli\b[^\n;&|]*? -a )VALUE",
];
/// It ends before anything that a shell would run, so that no name can hide a command.
const VALUE: &str = r#"(?<value>'[^'\n]+'|"[^"`$\n]+"|[^\s'";&|<>()`$-][^\s'";&|<>()`]*)"#;

fn compile(form: &str) -> Regex {
    // Classes of all Unicode's letters would take long to compile.
    let pattern = form.replace("VALUE", VALUE).replace(r"\w", "A-Za-z0-9_").replace(r"\b", r"(?-u:\b)");
    Regex::new(&pattern).expect("it is tested")
}

static SECRETS: LazyLock<[Regex; 7]> = LazyLock::new(|| FORMS.map(compile));
static WRAPPERS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let lines = include_str!("shell_wrappers.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| Regex::new(&format!("^(?s:{line})$")).expect("it is tested")).collect()
});

/// Puts the agent's own command in the place of its wrapper. `None` if it only sets the agent's shell up.
pub fn unwrap(mut command: Vec<String>) -> Option<Vec<String>> {
    let script = shell_script(&command);
    let text = script.map_or_else(|| command.join(" "), |at| command[at].clone());
    let Some(found) = WRAPPERS.iter().find_map(|wrapper| wrapper.captures(&text)) else { return Some(command) };
    let quoted = found.name("command")?.as_str();
    // One that was cut short lacks its last quote.
    let words = shlex::split(quoted).or_else(|| shlex::split(&format!("{quoted}'")));
    if let Some((at, words)) = script.zip(words) {
        command[at] = words.join(" ");
    }
    Some(command)
}

fn is_secret(found: &Captures<'_>) -> bool {
    found.name("name").is_none_or(|name| !["PWD", "OLDPWD"].contains(&name.as_str()) && names_secret(name.as_str()))
}

fn redact_text(mut text: String) -> String {
    for form in SECRETS.iter() {
        let mut from = 0;
        while let Some(found) = form.captures_at(&text, from) {
            let Some(value) = found.name("value").map(|value| value.range()) else { break };
            if is_secret(&found) {
                from = value.start + REDACTED.len();
                text.replace_range(value, REDACTED);
            } else {
                // Its value may hold another, as in `--env TOKEN=x`.
                from = value.start;
            }
        }
    }
    text
}

/// Replaces the values that a name, a flag or a header marks as secret. Every event loses what has a key's shape.
pub fn redact(command: Vec<String>) -> Vec<String> {
    let script = shell_script(&command);
    let program = command.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    let is_login = command.iter().any(|word| word == "login");
    let redact_word = |(at, word): (usize, &String)| {
        if Some(at) == script {
            return redact_text(word.clone());
        }
        let before = at.checked_sub(1).map_or("", |at| command[at].as_str());
        let follows_flag = match (program, before) {
            ("sshpass", "-p") | ("redis-cli", "-a") => true,
            (_, "-p") => is_login,
            _ if at > 1 && command[at - 2] == "set" && !before.contains('=') => names_secret(before),
            _ => before.starts_with("--") && !before.contains('=') && names_secret(before) && !word.starts_with('-'),
        };
        let kept = match word.split_once('=') {
            _ if follows_flag => Some(0),
            Some((name, _)) if !name.contains([' ', '/', '\n']) && names_secret(name) => Some(name.len() + 1),
            _ if program == "curl" && ["-u", "--user", "-U", "--proxy-user"].contains(&before) => {
                word.find(':').map(|at| at + 1)
            }
            _ if ["mysql", "mysqldump", "mariadb", "sshpass"].contains(&program) && word.len() > 2 => {
                word.starts_with("-p").then_some(2)
            }
            _ => None,
        };
        kept.map_or_else(|| redact_text(word.clone()), |kept| format!("{}{REDACTED}", &word[..kept]))
    };
    command.iter().enumerate().map(redact_word).collect()
}

/// On one line. Of a shell's `-c`, it is the script alone.
pub fn display(command: &[String]) -> String {
    let quote = |word: &String| {
        let is_plain = !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_.:/@=,+%[]".contains(c));
        if is_plain { word.clone() } else { sbx_base::text::shell_word(word) }
    };
    let line = match shell_script(command) {
        Some(at) if at + 1 == command.len() => command[at].trim().into(),
        _ => Vec::from_iter(command.iter().map(quote)).join(" "),
    };
    line.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn script(text: &str) -> Vec<String> {
        ["/bin/bash", "-c", text].map(Into::into).into()
    }

    fn wrapped(word: &str) -> String {
        format!(
            "source /home/agent/.claude/shell-snapshots/s-1.sh && eval {word} < /dev/null && pwd -P >| /tmp/claude-1f-cwd"
        )
    }

    fn shown(text: &str) -> Option<String> {
        unwrap(script(text)).map(|command| display(&command))
    }

    #[test]
    fn a_wrapper_is_taken_off_and_all_that_it_wraps_is_shown() {
        assert_eq!(shown(&wrapped(r#"'echo '"'"'a b'"'"' | wc'"#)).unwrap(), "echo 'a b' | wc");
        assert_eq!(shown(&wrapped("'rm x && eval ls'; id")).unwrap(), "rm x && eval ls; id");
    }

    #[test]
    fn so_is_one_that_was_cut_short() {
        assert_eq!(shown("source /a/shell-snapshots/b && eval 'cat > x\nlong ...").unwrap(), r"cat > x\nlong ...");
    }

    #[test]
    fn only_a_shells_set_up_is_left_out() {
        let own = r#"set -e; . "/home/agent/.codex/shell_snapshots/1.tmp""#;
        let more = format!("{own}; rm x");
        assert_eq!((shown(own), shown(&more)), (None, Some(more.clone())));
    }

    #[test]
    fn a_secret_goes_from_a_script_and_from_arguments_and_the_rest_stays() {
        let lines = [
            "env PGPASSWORD=hush kept",
            "env API_KEY='hush hush' kept",
            "tool --token hush kept",
            "tool --password=hush kept",
            "docker run --env TOKEN=hush kept",
            "curl -H 'Authorization: Bearer hush' kept",
            "curl -H 'X-Api-Key: hush' kept",
            r#"curl -d '{"user":"kept","password":"hush"}'"#,
            "curl -s -u kept:hush",
            "mysql -u kept -phush",
            "docker login -u kept -p hush",
            "npm config set //kept.test/:_authToken hush",
            "aws configure set aws_secret_access_key hush kept",
            "curl -H 'Authorization: token hush' kept",
        ];
        for line in lines {
            for command in [script(line), shlex::split(line).unwrap()] {
                let shown = display(&redact(command));
                assert!(!shown.contains("hush") && shown.contains("kept"), "{shown}");
            }
        }
    }

    #[test]
    fn ordinary_commands_stay_as_they_are() {
        for line in [
            "TOKEN=$(cat file) make -p x",
            "mkdir -p a && git push -u origin a:b",
            "tool --no-auth --all",
            "git commit -m 'fix token validation'",
        ] {
            assert_eq!(display(&redact(script(line))), line);
        }
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(300))]
        #[test]
        fn any_command_is_shown_on_one_line(words in prop::collection::vec("(sh|-c|-p|--key|key=|key: |é|\n|'| |x){0,6}", 0..5)) {
            prop_assert!(!display(&redact(unwrap(words).unwrap())).contains(char::is_control));
        }
    }
}
