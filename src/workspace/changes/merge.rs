//! Three-way merges: of text by line, and of a dotenv file by key.

use crate::guard::git_config::heading;
use anyhow::Result;
use sbx_base::text::dotenv::{self, Assignment};
use similar::{MergeResolution, TextMerge};
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq)]
pub enum Syntax {
    Text,
    /// Sections that both sides added in one place, as git does at the end, both stay.
    GitConfig,
}

/// `ours`, with the change from `base` to `theirs`. `None` if they conflict, or one is not text.
pub fn lines(base: &[u8], ours: &[u8], theirs: &[u8], syntax: Syntax) -> Option<Vec<u8>> {
    if [base, ours, theirs].iter().any(|bytes| bytes.contains(&0)) {
        return None;
    }
    let merge = TextMerge::from_lines(base, ours, theirs);
    let mut merged = Vec::new();
    for region in merge.regions() {
        let base = Vec::from_iter(region.base_range().filter_map(|at| merge.base_line(at)));
        let ours = Vec::from_iter(region.ours_range().filter_map(|at| merge.ours_line(at)));
        let theirs = Vec::from_iter(region.theirs_range().filter_map(|at| merge.theirs_line(at)));
        merged.extend(match region.resolution() {
            MergeResolution::Theirs => theirs.concat(),
            MergeResolution::Conflict if syntax == Syntax::GitConfig => merge_sections(&base, &ours, &theirs)?,
            MergeResolution::Conflict => return None,
            _ => ours.concat(),
        });
    }
    Some(merged)
}

pub fn text(base: &[u8], ours: &[u8], theirs: &[u8]) -> Option<Vec<u8>> {
    lines(base, ours, theirs, Syntax::Text)
}

/// If all that we did was to add whole sections after `base`, they follow their version of it.
fn merge_sections(base: &[&[u8]], ours: &[&[u8]], theirs: &[&[u8]]) -> Option<Vec<u8>> {
    let is_heading = |line: &&[u8]| heading(String::from_utf8_lossy(line).trim_end()).is_some();
    let is_whole =
        |lines: &[&[u8]]| lines.first().is_none_or(is_heading) && lines.iter().all(|line| line.ends_with(b"\n"));
    let added = ours.strip_prefix(base).filter(|added| is_whole(added));
    match added {
        Some(added) if theirs.last().is_none_or(|line| line.ends_with(b"\n")) => {
            Some([theirs, added].concat().concat())
        }
        // Or keys to the section before it, if theirs is whole sections.
        _ => {
            let added = ours
                .strip_suffix(base)
                .filter(|_| is_whole(base) && is_whole(theirs) && ours.concat().ends_with(b"\n"))?;
            Some([added, theirs].concat().concat())
        }
    }
}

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
    let (_, seen) = parse(seen, "its stand-in")?;
    let ((users_text, users_keys), (guests_text, guests_keys)) =
        (parse(users, "your file")?, parse(guests, "the agent's file")?);
    // The last assignment to a name counts.
    let by_name =
        |all| BTreeMap::<&str, &Assignment>::from_iter(<[Assignment]>::iter(all).map(|one| (&*one.name, one)));
    let (seen, users_by_name, guests_by_name) = (by_name(&seen), by_name(&users_keys), by_name(&guests_keys));
    let value = |assignment: &Assignment| assignment.value.as_ref().map(|(meant, _)| meant.clone());
    let line_break = if users_text.contains("\r\n") { "\r\n" } else { "\n" };
    let guests_lines = dotenv::lines(&guests_text);
    let mut lines = Vec::from_iter(dotenv::lines(&users_text).into_iter().map(Some));
    lines.pop_if(|last| *last == Some(""));
    let (mut replacements, mut kept) = (BTreeMap::new(), Vec::new());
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

    fn merged(base: &str, ours: &str, theirs: &str, syntax: Syntax) -> Option<String> {
        lines(base.as_bytes(), ours.as_bytes(), theirs.as_bytes(), syntax)
            .map(|bytes| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn edits_apart_merge_and_edits_that_touch_do_not() {
        assert_eq!(merged("a\r\nb\r\nc", "A\r\nb\r\nc", "a\r\nb\r\nC", Syntax::Text).unwrap(), "A\r\nb\r\nC");
        assert_eq!(merged("a\nb\n", "A\nb\n", "a\nB\n", Syntax::Text), None);
        assert_eq!(merged("a\nb\nc\n\0", "A\nb\nc\n\0", "a\nb\nC\n\0", Syntax::Text), None);
        assert_eq!(lines(b"\xe9\nb\nc\n", b"\xe8\nb\nc\n", b"\xe9\nb\nC\n", Syntax::Text).unwrap(), b"\xe8\nb\nC\n");
    }

    #[test]
    fn sections_that_both_sides_add_to_a_git_config_both_stay_and_keys_keep_their_section() {
        let (core, mine, theirs) =
            ("[core]\n\ta = 1\n", "[remote \"mine\"]\n\turl = m\n", "[remote \"up\"]\n\turl = u\n");
        let config = |base: &[&str], ours: &[&str], theirs: &[&str]| {
            merged(&base.concat(), &ours.concat(), &theirs.concat(), Syntax::GitConfig)
        };
        assert_eq!(config(&[core], &[core, mine], &[core, theirs]).unwrap(), [core, theirs, mine].concat());
        assert_eq!(
            config(&[core], &[core, "\tb = 2\n"], &[core, theirs]).unwrap(),
            [core, "\tb = 2\n", theirs].concat()
        );
        assert_eq!(config(&[core, theirs], &[core, theirs, mine], &[core]).unwrap(), [core, mine].concat());
        assert_eq!(config(&[core, theirs], &[core, theirs, "\tb = 2\n"], &[core]), None);
        assert_eq!(config(&[core], &[core, "\tb = 2\n"], &[core, "\tb = 3\n"]), None);
    }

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
        assert!(keys(b"", b"KEY='open\n", b"A=1\n").is_err());
    }

    #[test]
    fn a_placeholder_never_replaces_its_key_but_a_setting_that_was_shown_changes() {
        let (text, kept) = by_key("KEY=ph\nPORT=1\n", "PORT=1\nKEY=real # why\n", "KEY=ph\nPORT=2\n");
        assert_eq!((text.as_str(), kept), ("PORT=2\nKEY=real # why\n", vec![]));
    }
}
