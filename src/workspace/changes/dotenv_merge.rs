//! Merges a dotenv file by key.

use anyhow::Result;
use sbx_base::text::dotenv::{self, Assignment};
use std::collections::BTreeMap;

pub struct MergedKeys {
    pub text: Vec<u8>,
    /// Those to which the guest gave another value than the user's, which it could not see. The user's stays.
    pub kept: Vec<String>,
}

/// Adds the keys that the guest set to the user's dotenv file. `seen` is what it was shown in place of that.
pub fn keys(seen: &[u8], users: &[u8], guests: &[u8]) -> Result<MergedKeys> {
    let parse = |bytes: &[u8], whose: &str| {
        let text = sbx_base::text::decode(bytes.into(), whose)?;
        let assignments = anyhow::Context::context(dotenv::parse(&text), whose.to_owned())?;
        anyhow::Ok((text, assignments))
    };
    let (_, seen) = parse(seen, "its placeholder file")?;
    let (users_text, users_keys) = parse(users, "your file")?;
    let (guests_text, guests_keys) = parse(guests, "the agent's file")?;
    // The last assignment to a name counts.
    let by_name =
        |all| BTreeMap::<&str, &Assignment>::from_iter(<[Assignment]>::iter(all).map(|one| (&*one.name, one)));
    let seen = by_name(&seen);
    let users_by_name = by_name(&users_keys);
    let guests_by_name = by_name(&guests_keys);
    let value = |assignment: &Assignment| assignment.value.as_ref().map(|(meant, _)| meant.clone());
    let line_break = if users_text.contains("\r\n") { "\r\n" } else { "\n" };
    let guests_lines = dotenv::lines(&guests_text);
    let mut lines = Vec::from_iter(dotenv::lines(&users_text).into_iter().map(Some));
    lines.pop_if(|last| *last == Some(""));
    let mut replacements = BTreeMap::new();
    let mut kept = Vec::new();
    for new in guests_keys.iter().filter(|one| std::ptr::eq(guests_by_name[&*one.name], *one)) {
        let was_shown = seen.get(&*new.name).map(|old| value(old));
        let written = &guests_lines[new.lines.clone()];
        match users_by_name.get(&*new.name) {
            _ if was_shown == Some(value(new)) => {}
            None => lines.extend(written.iter().copied().map(Some)),
            Some(own) if value(own) == value(new) => {}
            Some(own) if was_shown == Some(value(own)) => {
                lines[own.lines.clone()].fill(None);
                replacements.insert(own.lines.start, written);
            }
            Some(_) => kept.push(new.name.clone()),
        }
    }
    let mut text = String::from(if users.starts_with("\u{feff}".as_bytes()) { "\u{feff}" } else { "" });
    for (at, line) in lines.iter().enumerate() {
        for line in replacements.get(&at).copied().unwrap_or_default().iter().chain(line) {
            text += line;
            text += line_break;
        }
    }
    Ok(MergedKeys { text: text.into_bytes(), kept })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by_key(seen: &str, users: &str, guests: &str) -> (String, Vec<String>) {
        let merged = keys(seen.as_bytes(), users.as_bytes(), guests.as_bytes()).unwrap();
        (String::from_utf8(merged.text).unwrap(), merged.kept)
    }

    #[test]
    fn a_dotenv_file_gains_new_keys_and_keeps_every_value_that_was_hidden() {
        let (text, kept) = by_key("", "\u{feff}# mine\r\nKEY=real\r\nPORT=1", "KEY=changeme\nPORT=1\nNEW='a\nb'\n");
        assert_eq!(
            (text.as_str(), kept),
            ("\u{feff}# mine\r\nKEY=real\r\nPORT=1\r\nNEW='a\r\nb'\r\n", vec!["KEY".into()])
        );
    }

    #[test]
    fn a_file_that_does_not_parse_is_not_merged() {
        assert!(keys(b"", b"KEY='open\n", b"A=1\n").is_err());
    }

    #[test]
    fn a_placeholder_never_replaces_its_key_but_a_setting_that_was_shown_changes() {
        let (text, kept) = by_key("KEY=ph\nPORT=1\n", "PORT=1\nKEY=real # why\n", "KEY=ph\nPORT=2\n");
        assert_eq!((text.as_str(), kept), ("PORT=2\nKEY=real # why\n", vec![]));
    }
}
