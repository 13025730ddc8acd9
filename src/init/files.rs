//! Applies the host's edits to files in the guest, keeping what the user or the agent put there.

use anyhow::{Context, Result, anyhow, bail};
use sbx_protocol::{AGENT_HOME, AGENT_ID, Content, FileEdit};
use serde_json::Value;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub fn apply(edit: &FileEdit) -> Result<()> {
    let cannot_write = || format!("cannot write {}", edit.path);
    if let Content::Symlink { target, fallback } = &edit.content {
        return link(Path::new(&edit.path), Path::new(target), fallback).with_context(cannot_write);
    }
    let path = fs::canonicalize(&edit.path).unwrap_or_else(|_| edit.path.clone().into());
    let old = fs::read(&path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).ok();
    if let Content::Own { text, mode, only_if_missing } = &edit.content {
        if old.is_some() && *only_if_missing {
            return Ok(());
        }
        if old.as_ref() != Some(text) {
            replace(&path, text).with_context(cannot_write)?;
        }
        std::os::unix::fs::chown(&path, Some(AGENT_ID), Some(AGENT_ID)).with_context(cannot_write)?;
        return fs::set_permissions(&path, fs::Permissions::from_mode(*mode)).with_context(cannot_write);
    }
    // One that was written in place may end in zeros after a crash.
    let new = edited(old.as_deref().unwrap_or_default().trim_end_matches('\0'), edit)
        .with_context(|| format!("cannot update {}", edit.path))?;
    if Some(&new) == old.as_ref()
        || (old.is_none() && new.is_empty() && matches!(edit.content, Content::Entries { .. }))
    {
        return Ok(());
    }
    // Under emulation, making and renaming a file is a large part of a start. These are written whole at each one anyway.
    if matches!(edit.content, Content::Text(_)) || edit.path == "/etc/hosts" {
        return if old.is_some() { overwrite(&path, &new) } else { create(&path, &new) }.with_context(cannot_write);
    }
    replace(&path, &new).with_context(cannot_write)
}

fn link(path: &Path, target: &Path, fallback: &[u8]) -> io::Result<()> {
    if !target.exists() {
        create_folders(target.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
        fs::write(target, fallback)?;
    }
    if path.read_link().is_ok_and(|old| old == target) {
        return Ok(());
    }
    if path.symlink_metadata().is_ok() {
        fs::remove_file(path)?;
    }
    std::os::unix::fs::symlink(target, path)
}

fn overwrite(path: &Path, content: &str) -> io::Result<()> {
    let mut file = fs::File::options().write(true).create(true).truncate(false).open(path)?;
    file.write_all(content.as_bytes())?;
    cut_to(&file, content.len())
}

/// To set a file's length is slow even if that stays as it is.
pub fn cut_to(file: &fs::File, length: usize) -> io::Result<()> {
    if file.metadata()?.len() > length as u64 { file.set_len(length as u64) } else { Ok(()) }
}

fn create(path: &Path, content: &str) -> io::Result<()> {
    create_folders(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
    overwrite(path, content)?;
    give_to_owner(path)
}

fn replace(path: &Path, content: &str) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    create_folders(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content.as_bytes())?;
    let permissions = fs::metadata(path).map_or(fs::Permissions::from_mode(0o644), |old| old.permissions());
    file.as_file().set_permissions(permissions)?;
    file.persist(path)?;
    give_to_owner(path)
}

pub fn create_folders(path: &Path) -> io::Result<()> {
    let missing: Vec<&Path> = path.ancestors().take_while(|folder| !folder.exists()).collect();
    for folder in missing.into_iter().rev() {
        crate::seccomp_notify::make_folder(folder)?;
        give_to_owner(folder)?;
    }
    Ok(())
}

fn give_to_owner(path: &Path) -> io::Result<()> {
    if path.starts_with(AGENT_HOME) { std::os::unix::fs::chown(path, Some(AGENT_ID), Some(AGENT_ID)) } else { Ok(()) }
}

#[derive(Clone, Copy)]
enum Format {
    Json,
    Toml,
}

impl Format {
    fn of(path: &str) -> Self {
        if path.ends_with(".toml") { Self::Toml } else { Self::Json }
    }

    /// If `change` changes nothing, the text stays as it is, with its comments.
    fn update(self, old: &str, change: impl FnOnce(&mut Value)) -> Result<String> {
        let before: Value = match self {
            // The whole error would quote the file's line, which may hold a secret.
            Self::Toml => toml::from_str(old).map_err(|error| anyhow!("it is not valid TOML: {}", error.message()))?,
            Self::Json if old.trim().is_empty() => Value::Null,
            Self::Json => serde_json::from_str(old)?,
        };
        let mut after = before.clone();
        change(&mut after);
        Ok(match self {
            _ if after == before => old.to_owned(),
            Self::Toml => toml::to_string(&after)?,
            Self::Json => format!("{after:#}\n"),
        })
    }
}

fn edited(old: &str, edit: &FileEdit) -> Result<String> {
    Ok(match &edit.content {
        Content::Text(text) | Content::Own { text, .. } => text.clone(),
        Content::Symlink { .. } => bail!("a symlink has no text"),
        Content::Section(text) => {
            let rest = without_section(old, &edit.path);
            let [begin, end] = markers(&edit.path);
            format!("{begin}\n{}\n{end}\n{rest}", text.trim_end())
        }
        Content::Json(keys) => Format::Json.update(old, |value| merge(value, keys))?,
        Content::Toml(keys) => Format::Toml.update(old, |value| merge(value, keys))?,
        Content::Entries { marks, entries, .. }
            if entries.is_empty() && !marks.iter().any(|mark| old.contains(mark)) =>
        {
            old.into()
        }
        Content::Entries { table, marks, entries } => Format::of(&edit.path).update(old, |value| {
            let is_ours = |entry: &Value| marks.iter().any(|mark| entry.to_string().contains(mark));
            if let Some(Value::Object(known)) = value.get_mut(table) {
                known.retain(|name, entry| entries.get(name).map_or(!is_ours(entry), |new| new == entry));
            }
            if !entries.is_empty() {
                merge(value, &serde_json::json!({ table: entries }));
            }
        })?,
    })
}

pub fn markers(path: &str) -> [&'static str; 2] {
    if path.ends_with(".md") {
        ["<!-- begin sbx: rewritten at each start -->", "<!-- end sbx -->"]
    } else {
        ["# begin sbx: rewritten at each start", "# end sbx"]
    }
}

/// What the file at `path` holds besides our section.
pub fn without_section(text: &str, path: &str) -> String {
    let [begin, end] = markers(path);
    match text.split_once(begin).and_then(|(before, rest)| Some((before, rest.split_once(end)?.1))) {
        Some((before, after)) => format!("{before}{}", after.strip_prefix('\n').unwrap_or(after)),
        None => text.to_owned(),
    }
}

/// Tables merge, lists gain what they lack, and anything else is replaced.
fn merge(target: &mut Value, keys: &Value) {
    match (target, keys) {
        (Value::Object(target), Value::Object(keys)) => {
            for (key, value) in keys {
                merge(target.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(target), Value::Array(items)) => {
            let new: Vec<Value> = items.iter().filter(|item| !target.contains(item)).cloned().collect();
            target.extend(new);
        }
        (target, value) => *target = value.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn edit(old: &str, content: Content) -> Result<String> {
        edited(old, &FileEdit { path: "/f".into(), content })
    }

    #[test]
    fn a_section_is_replaced_and_the_rest_is_kept() {
        let first = edit("mine\n", Content::Section("one".into())).unwrap();
        let second = edit(&format!("{first}more\n"), Content::Section("two\n".into())).unwrap();
        assert_eq!(second, "# begin sbx: rewritten at each start\ntwo\n# end sbx\nmine\nmore\n");
    }

    #[test]
    fn merging_keeps_other_keys() {
        let new = edit(r#"{"a":{"x":1},"l":[1]}"#, Content::Json(json!({"a":{"y":2},"l":[1,2]}))).unwrap();
        assert_eq!(serde_json::from_str::<Value>(&new).unwrap(), json!({"a":{"x":1,"y":2},"l":[1,2]}));
    }

    #[test]
    fn a_file_that_has_the_keys_is_left_alone() {
        let toml = "# mine\n[p.\"/a b\"]\nt = true\n";
        assert_eq!(edit(toml, Content::Toml(json!({"p":{"/a b":{"t":true}}}))).unwrap(), toml);
    }

    #[test]
    fn our_old_entries_go_and_the_users_stay() {
        let entries = json!({"new": "ours/2"}).as_object().unwrap().clone();
        let content = Content::Entries { table: "t".into(), marks: vec!["ours/".into()], entries };
        let new = edit(r#"{"t":{"old":{"c":"ours/1"},"new":{"a":1},"mine":1}}"#, content).unwrap();
        assert_eq!(serde_json::from_str::<Value>(&new).unwrap(), json!({"t":{"mine":1,"new":"ours/2"}}));
    }

    #[test]
    fn the_error_for_broken_toml_does_not_quote_the_file() {
        let error = edit("token = 'canary", Content::Toml(json!({"a":1}))).unwrap_err();
        assert!(!format!("{error:#}").contains("canary"), "{error:#}");
    }

    #[test]
    fn a_file_that_does_not_parse_is_not_overwritten() {
        assert!(edit("{oops", Content::Json(json!({"a":1}))).is_err());
    }
}
