//! Applies the host's edits to files in the guest, keeping what the user or the agent put there.

use anyhow::{Context, Result};
use sbx_protocol::{AGENT_HOME, AGENT_ID, Content, FileEdit};
use serde_json::Value;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub fn apply(edit: &FileEdit) -> Result<()> {
    let path = fs::canonicalize(&edit.path).unwrap_or_else(|_| edit.path.clone().into());
    let old = fs::read(&path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).ok();
    if let Content::Own { text, mode, only_if_missing } = &edit.content {
        if old.is_some() && *only_if_missing {
            return Ok(());
        }
        let written = if old.as_ref() == Some(text) { Ok(()) } else { replace(&path, text) }
            .and_then(|()| std::os::unix::fs::chown(&path, Some(AGENT_ID), Some(AGENT_ID)))
            .and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(*mode)));
        return written.with_context(|| format!("cannot write {}", edit.path));
    }
    let new =
        edited(old.as_deref().unwrap_or_default(), edit).with_context(|| format!("cannot update {}", edit.path))?;
    if Some(&new) == old.as_ref()
        || (old.is_none() && new.is_empty() && matches!(edit.content, Content::Entries { .. }))
    {
        return Ok(());
    }
    // Under emulation, making a file is a large part of a start. These are written whole at each one anyway.
    if old.is_some() && matches!(edit.content, Content::Text(_)) || edit.path == "/etc/hosts" {
        let file = fs::File::options().write(true).create(true).truncate(false).open(&path);
        let written = file.and_then(|mut file| {
            file.write_all(new.as_bytes())?;
            if file.metadata()?.len() > new.len() as u64 { file.set_len(new.len() as u64) } else { Ok(()) }
        });
        return written.with_context(|| format!("cannot write {}", edit.path));
    }
    replace(&path, &new).with_context(|| format!("cannot write {}", edit.path))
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
    missing
        .into_iter()
        .rev()
        .try_for_each(|folder| crate::seccomp_notify::make_folder(folder).and_then(|()| give_to_owner(folder)))
}

fn give_to_owner(path: &Path) -> io::Result<()> {
    if path.starts_with(AGENT_HOME) { std::os::unix::fs::chown(path, Some(AGENT_ID), Some(AGENT_ID)) } else { Ok(()) }
}

fn edited(old: &str, edit: &FileEdit) -> Result<String> {
    let changed = |is_toml: bool, change: &dyn Fn(&mut Value)| {
        let before: Value = match is_toml {
            true => toml::from_str(old)?,
            false if old.trim().is_empty() => Value::Null,
            false => serde_json::from_str(old)?,
        };
        let mut after = before.clone();
        change(&mut after);
        anyhow::Ok(match is_toml {
            _ if after == before => old.to_owned(),
            true => toml::to_string(&after)?,
            false => format!("{after:#}\n"),
        })
    };
    Ok(match &edit.content {
        Content::Text(text) | Content::Own { text, .. } => text.clone(),
        Content::Section(text) => {
            let (rest, [begin, end]) = (without_section(old, &edit.path), markers(&edit.path));
            format!("{begin}\n{}\n{end}\n{rest}", text.trim_end())
        }
        Content::Json(keys) => changed(false, &|value| merge(value, keys))?,
        Content::Toml(keys) => changed(true, &|value| merge(value, keys))?,
        Content::Entries { marks, entries, .. }
            if entries.is_empty() && !marks.iter().any(|mark| old.contains(mark)) =>
        {
            old.into()
        }
        Content::Entries { table, marks, entries } => changed(edit.path.ends_with(".toml"), &|value| {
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
            keys.iter().for_each(|(key, value)| merge(target.entry(key).or_insert(Value::Null), value));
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
    fn merging_keeps_other_keys_and_leaves_a_satisfied_file_alone() {
        let new = edit(r#"{"a":{"x":1},"l":[1]}"#, Content::Json(json!({"a":{"y":2},"l":[1,2]}))).unwrap();
        assert_eq!(serde_json::from_str::<Value>(&new).unwrap(), json!({"a":{"x":1,"y":2},"l":[1,2]}));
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
    fn a_file_that_does_not_parse_is_not_overwritten() {
        assert!(edit("{oops", Content::Json(json!({"a":1}))).is_err());
    }
}
