//! One thing that happened. Whatever goes into it is cut to length and cleared of keys and query values.

use regex::Regex;
use sbx_secret_scan::detectors;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use std::sync::LazyLock;

const MAX_TEXT: usize = 2048;
const MAX_ITEMS: usize = 100;
/// The keys that every record has.
pub(crate) const COMMON_KEYS: [&str; 10] =
    ["version", "seq", "time", "sandbox", "kind", "action", "decision", "source", "prev", "mac"];
static QUERY_VALUE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"([?&][A-Za-z0-9_.%$:\[\]-]+=)[^&\x00-\x20'"]+"#).expect("it is tested"));

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Lifecycle,
    Mount,
    Command,
    File,
    Lookup,
    Connection,
    Request,
    Secret,
    Package,
    Mcp,
    Policy,
    Approval,
    Alert,
    Log,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    Allow,
    #[value(alias = "block", alias = "blocked", alias = "denied")]
    Deny,
    Hold,
    /// Nothing was decided.
    Note,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
enum Source {
    Host,
    Guest,
}

#[derive(Clone, Debug, Serialize)]
pub struct Event {
    pub kind: Kind,
    action: &'static str,
    pub decision: Decision,
    source: Source,
    #[serde(flatten, serialize_with = "as_map")]
    fields: Vec<(&'static str, Value)>,
}

fn as_map<S: Serializer>(fields: &[(&'static str, Value)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(fields.iter().map(|(key, value)| (key, value)))
}

fn clean(value: Value) -> Value {
    match value {
        Value::String(text) => {
            // An escape just before a token hides where that starts.
            let decoded = percent_encoding::percent_decode_str(&text).decode_utf8_lossy();
            let mut text = detectors::redact(if decoded != text && detectors::has_token(decoded.as_bytes()) {
                decoded.into()
            } else {
                text
            });
            if text.contains('=') {
                text = QUERY_VALUE.replace_all(&text, "${1}...").into();
            }
            if text.len() > MAX_TEXT {
                text.truncate(text.floor_char_boundary(MAX_TEXT));
                text.push_str("...");
            }
            text.into()
        }
        Value::Array(items) => {
            let more = (items.len() > MAX_ITEMS).then(|| format!("... and {} more", items.len() - MAX_ITEMS).into());
            items.into_iter().take(MAX_ITEMS).map(clean).chain(more).collect()
        }
        Value::Object(fields) => {
            fields.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key, clean(value))).collect()
        }
        other => other,
    }
}

impl Event {
    pub fn new(kind: Kind, action: &'static str) -> Self {
        Self { kind, action, decision: Decision::Note, source: Source::Host, fields: Vec::new() }
    }

    pub fn decided(self, decision: Decision) -> Self {
        Self { decision, ..self }
    }

    pub fn allowed_by(self, rule: &str) -> Self {
        self.decided(Decision::Allow).with("rule", rule)
    }

    pub fn denied(self, reason: impl std::fmt::Display) -> Self {
        self.decided(Decision::Deny).with("reason", reason.to_string())
    }

    /// The guest is the only witness, and may lie.
    pub fn by_guest(self) -> Self {
        Self { source: Source::Guest, ..self }
    }

    /// What is absent or an empty list is left out.
    pub fn with(mut self, key: &'static str, value: impl Serialize) -> Self {
        debug_assert!(!COMMON_KEYS.contains(&key), "every record has a {key} already");
        let value = serde_json::to_value(value).unwrap_or_default();
        if !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty()) {
            match self.fields.iter_mut().find(|(known, _)| *known == key) {
                Some((_, old)) => *old = clean(value),
                None => self.fields.push((key, clean(value))),
            }
        }
        self
    }

    pub(crate) fn is_guests_command(&self) -> bool {
        (self.kind, self.action) == (Kind::Command, "run")
    }

    pub(crate) fn text(&self, key: &str) -> Option<&str> {
        self.fields.iter().find(|(known, _)| *known == key)?.1.as_str()
    }

    /// What a flood of its like is counted by.
    pub(crate) fn subject(&self) -> &str {
        let keys = ["name", "host", "server", "path", "program"];
        keys.into_iter().find_map(|key| self.text(key)).unwrap_or_default()
    }

    /// Stands for many like it.
    pub(crate) fn summed(&self) -> Self {
        Self { action: "summed", fields: Vec::new(), ..*self }
    }
}
