//! Fills `${workspace}`, `${sandbox}` and the like into a kit's files.

use crate::protocol::{AGENT_HOME, Content, FileEdit};
use serde_json::Value;

/// By name.
pub struct Values<'a>(pub &'a [(&'a str, String)]);

impl Values<'_> {
    /// Structured files are filled key by key, so that no folder name can break their syntax.
    pub(super) fn edit(&self, path: &str, content: &Content) -> FileEdit {
        let content = match content {
            Content::Text(text) => Content::Text(self.text(text)),
            Content::Section(text) => Content::Section(self.text(text)),
            Content::Json(keys) => Content::Json(self.value(keys)),
            Content::Toml(keys) => Content::Toml(self.value(keys)),
        };
        FileEdit { path: path.strip_prefix("~/").map_or(path.into(), |rest| format!("{AGENT_HOME}/{rest}")), content }
    }

    /// In one pass, because a folder's name could hold anything.
    fn text(&self, text: &str) -> String {
        let mut parts = text.split("${");
        let start = parts.next().unwrap_or_default().to_owned();
        parts.fold(start, |done, part| {
            let filled =
                |(name, value): &(&str, String)| Some(value.clone() + part.strip_prefix(name)?.strip_prefix('}')?);
            done + &self.0.iter().find_map(filled).unwrap_or(format!("${{{part}"))
        })
    }

    fn value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.value(item)).collect(),
            Value::Object(table) => table.iter().map(|(key, value)| (self.text(key), self.value(value))).collect(),
            other => other.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_folder_name_stays_text() {
        let workspace = "/a \"b\"/${sandbox}";
        let edit = Values(&[("workspace", workspace.into()), ("sandbox", "s".into())])
            .edit("~/f", &Content::Json(json!({"${workspace}": ["${sandbox}"]})));
        assert_eq!(edit, FileEdit { path: "/home/agent/f".into(), content: Content::Json(json!({workspace: ["s"]})) });
    }
}
