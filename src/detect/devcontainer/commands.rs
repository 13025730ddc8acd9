//! Turns each form of a lifecycle command into a script for `sh`.

use super::DevContainer;
use super::variables::Variables;
use crate::formats::scalar;
use sbx_base::text::shell_word;
use serde_json::Value;
use std::collections::BTreeMap;

const WAIT_FOR_ALL: &str = r#"status=0; for job in $jobs; do wait "$job" || status=$?; done; exit "$status""#;

impl DevContainer {
    pub(super) fn scripts(&mut self, settings: &Value, keys: &[&str], variables: &Variables) -> Vec<String> {
        let mut scripts = Vec::new();
        for key in keys {
            let commands = match &settings[key] {
                Value::Null => continue,
                Value::Object(named) => {
                    named.iter().map(|(name, command)| (format!("{key}.{name}"), command)).collect()
                }
                command => vec![(key.to_string(), command)],
            };
            let mut parts = Vec::new();
            for (name, command) in commands {
                match script(command, variables) {
                    Some(script) if script.trim().is_empty() => {}
                    Some(script) => parts.push(script),
                    None => self.ignore(&name),
                }
            }
            scripts.extend(if parts.len() > 1 { Some(in_parallel(&parts)) } else { parts.pop() });
        }
        scripts
    }
}

/// A string is for a shell, and a list is a program and its arguments.
fn script(command: &Value, variables: &Variables) -> Option<String> {
    match command {
        Value::String(script) => variables.substitute(script, Some(&BTreeMap::new())),
        Value::Array(words) => {
            let quote = |word| Some(shell_word(variables.substitute(&scalar(word)?, None)?));
            Some(words.iter().map(quote).collect::<Option<Vec<_>>>()?.join(" "))
        }
        _ => None,
    }
}

/// It fails if any of them does.
fn in_parallel(scripts: &[String]) -> String {
    let start = |script| format!("sh -c {} & jobs=\"$jobs $!\"\n", shell_word(script));
    format!("jobs=\n{}{WAIT_FOR_ALL}", String::from_iter(scripts.iter().map(start)))
}
