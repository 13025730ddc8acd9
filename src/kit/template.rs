//! Fills `${workspace}` and `${sandbox}` into a kit's files.

use crate::protocol::{AGENT_HOME, Content, FileEdit};
use serde_json::Value;

pub struct Values<'a> {
    pub workspace: &'a str,
    pub sandbox: &'a str,
}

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

    /// The workspace goes in last, because its name could hold anything.
    fn text(&self, text: &str) -> String {
        text.replace("${sandbox}", self.sandbox).replace("${workspace}", self.workspace)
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
        let edit =
            Values { workspace, sandbox: "s" }.edit("~/f", &Content::Json(json!({"${workspace}": ["${sandbox}"]})));
        assert_eq!(edit, FileEdit { path: "/home/agent/f".into(), content: Content::Json(json!({workspace: ["s"]})) });
    }
}
