//! A pattern for a place in a JSON document.

use anyhow::ensure;
use std::fmt;
use std::str::FromStr;

/// Keys joined by dots, where `**` is any number of them and lists do not count. `=TEXT` after
/// them asks for a value that starts so, and `!=TEXT` for one that does not.
#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    written: String,
    keys: Vec<String>,
    start: Option<(bool, String)>,
}

/// Servers take `file_uri`, `fileUri` and `FILEURI` for one key.
pub fn fold_key(key: &str) -> String {
    key.replace('_', "").to_uppercase().to_lowercase()
}

fn matches(keys: &[String], path: &[String]) -> bool {
    match keys.split_last() {
        None => path.is_empty(),
        Some((key, [])) if key == "**" => true,
        Some((key, before)) if key == "**" => (0..=path.len()).any(|end| matches(before, &path[..end])),
        Some((key, before)) => path.split_last().is_some_and(|(last, rest)| last == key && matches(before, rest)),
    }
}

impl Field {
    /// `path` is of folded keys. `text` is absent for a value that is no string.
    pub fn matches(&self, path: &[String], text: Option<&str>) -> bool {
        let starts = |text: &str, start: &str| {
            text.trim_start().get(..start.len()).is_some_and(|head| head.eq_ignore_ascii_case(start))
        };
        matches(&self.keys, path)
            && self.start.as_ref().is_none_or(|(wanted, start)| text.is_some_and(|text| starts(text, start) == *wanted))
    }
}

impl FromStr for Field {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (keys, start) = match text.split_once('=') {
            Some((keys, start)) => (keys.trim_end_matches('!'), Some((!keys.ends_with('!'), start.into()))),
            None => (text, None),
        };
        ensure!(keys.split('.').all(|key| !key.is_empty()), "`{text}` is not a field");
        Ok(Self { written: text.into(), keys: keys.split('.').map(fold_key).collect(), start })
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

sbx_base::serde_as_text!(Field);
