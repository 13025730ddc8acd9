//! One command of a kit's install or start-up.

use sbx_protocol::Exec;
use serde::de::{Deserializer, Error, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use std::num::NonZeroU16;

/// Kits count on bash, and an image may have none.
const BEST_SHELL: &str = r#"exec "$(command -v bash || echo sh)" -c "$0""#;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub(crate) run: Line,
    pub(crate) user: Option<String>,
    /// Nothing waits for it to end.
    #[serde(default)]
    pub background: bool,
    /// It starts a server there. Only that one's clients wait for it to end.
    #[serde(default, deserialize_with = "port", skip_serializing_if = "Option::is_none")]
    pub port: Option<NonZeroU16>,
    pub(crate) description: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Line {
    Script(String),
    Words(Vec<String>),
}

impl Step {
    pub fn script(script: String) -> Self {
        Self { run: Line::Script(script), user: None, background: false, port: None, description: None }
    }

    pub fn background_script(script: String) -> Self {
        Self { background: true, ..Self::script(script) }
    }

    pub fn exec(&self, usual_user: &str) -> Exec {
        let command = match &self.run {
            Line::Script(script) => ["sh", "-c", BEST_SHELL, script].map(Into::into).into(),
            Line::Words(words) => words.clone(),
        };
        Exec { command, user: Some(self.user.as_deref().unwrap_or(usual_user).into()), ..Exec::default() }
    }

    /// All that it runs.
    pub fn text(&self) -> String {
        match &self.run {
            Line::Script(script) => script.trim_start_matches("set -e\n").trim().into(),
            Line::Words(words) => words.join(" "),
        }
    }

    /// All that the user agrees to.
    pub fn describe(&self) -> String {
        self.user.as_ref().map_or(self.text(), |user| format!("{}, as {user}", self.text()))
    }

    /// In one short line.
    pub fn label(&self) -> String {
        let text = self.description.as_ref().map_or(self.text(), |description| description.trim().into());
        let start: String = text.lines().next().unwrap_or_default().chars().take(100).collect();
        if start == text { start } else { format!("{start} ...") }
    }
}

/// An argument can only stand in a string.
fn port<'de, D: Deserializer<'de>>(input: D) -> Result<Option<NonZeroU16>, D::Error> {
    let written = serde_json::Value::deserialize(input)?;
    let port = written.as_str().map_or(written.to_string(), Into::into).trim().parse();
    port.map(Some).map_err(|_| D::Error::custom(format!("{written} is not a port")))
}

impl<'de> Deserialize<'de> for Line {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Line;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a script, or a list of words")
            }

            fn visit_str<E: Error>(self, script: &str) -> Result<Line, E> {
                Ok(Line::Script(script.into()))
            }

            /// YAML's reading of the program `true`.
            fn visit_bool<E: Error>(self, program: bool) -> Result<Line, E> {
                Ok(Line::Script(program.to_string()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Line, A::Error> {
                let words = std::iter::from_fn(|| list.next_element().transpose()).collect::<Result<Vec<_>, _>>()?;
                if words.is_empty() { Err(A::Error::invalid_length(0, &self)) } else { Ok(Line::Words(words)) }
            }
        }
        input.deserialize_any(Either)
    }
}
