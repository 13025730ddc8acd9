//! Checks a change to a git config.
//!
//! It does not try to read the file as git would. It knows a few very plain kinds of line, and
//! all other lines must stay exactly as they were, in the same sections and the same order.

use super::LISTS;
use crate::git::config::{heading, is_word};
use sbx_base::path_patterns::glob;

pub fn is_allowed_key(key: &str) -> bool {
    LISTS.git_keys.iter().any(|known| glob(known, key))
}

/// A URL would let the guest choose where the user's next push goes, so only its own repositories get one.
fn is_allowed(section: &str, line: &str, may_have_remotes: bool) -> bool {
    let Some((name, value)) = line.split_once('=').map(|(name, value)| (name.trim_matches([' ', '\t']), value.trim()))
    else {
        return false;
    };
    let key = format!("{section}.{}", name.to_ascii_lowercase());
    let is_plain = |extra: &str| value.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c));
    is_word(name)
        && match &key {
            key if glob("branch.*.remote", key) => is_plain("._-"),
            key if glob("remote.*.url", key) => {
                may_have_remotes && !value.contains("::") && !value.starts_with('-') && is_plain("._-/:@~+")
            }
            key => is_allowed_key(key),
        }
}

/// The lines that are not known to be harmless, each with its section.
fn others(text: &str, may_have_remotes: bool) -> Vec<(Option<String>, &str)> {
    let mut others = Vec::new();
    let mut section = None;
    let mut is_continued = false;
    for line in text.split('\n') {
        let bare = line.trim_matches([' ', '\t', '\r']);
        let continues = line.trim_end_matches('\r').ends_with('\\');
        let is_simple = !std::mem::replace(&mut is_continued, continues)
            && !continues
            && !bare.contains(|c: char| c.is_control() && c != '\t');
        match heading(line).filter(|_| is_simple) {
            Some(name) => section = Some(name),
            None if is_simple && (bare.is_empty() || bare.starts_with(['#', ';'])) => {}
            None if is_simple
                && section.as_ref().is_some_and(|section| is_allowed(section, bare, may_have_remotes)) => {}
            None => {
                others.push((section.clone(), line));
                // It may have begun a section that we cannot name.
                section = section.filter(|_| !bare.starts_with(['[', '\u{feff}']));
            }
        }
    }
    others
}

pub fn is_harmless(old: &str, new: &str, is_guests_own: bool) -> bool {
    others(old, is_guests_own) == others(new, is_guests_own)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const OLD: &str = "[core]\n\tbare = false\n\thooksPath = mine\n[remote \"origin\"]\n\turl = https://a.test/r\n";

    #[test]
    fn everyday_changes_pass() {
        assert!(is_harmless(
            OLD,
            &format!(
                "{OLD}[branch \"a/b.c\"]\n\tremote = origin\n\tmerge = refs/heads/x\n[User]\r\n\tname = \"A; é\"\r\n"
            ),
            false
        ));
        assert!(is_harmless("", "[remote \"origin\"]\n\turl = git@a.test:r.git\n", true));
    }

    #[test]
    fn programs_addresses_and_removals_do_not() {
        for added in [
            "[core]\nfsmonitor = x\n",
            "[core] pager = x\n",
            "[include]\npath = x\n",
            "[remote \"b\"]\nurl = https://b.test\n",
            "[branch \"m\"]\nremote = https://b.test\n",
            "[user]\nname = a\r[core]\rpager = x\n",
        ] {
            assert!(!is_harmless(OLD, &format!("{OLD}{added}"), false), "{added}");
        }
        assert!(!is_harmless(OLD, &OLD.replace("\thooksPath = mine\n", ""), false));
        assert!(!is_harmless("", "[remote \"o\"]\nurl = ext::sh\n", true));
    }

    const LINES: [&str; 14] = [
        "[core]",
        "[user]",
        "[alias]",
        "[color \"x\"]",
        "[core] [alias]",
        "[color] [alias]",
        "name = x",
        "ui = !x",
        "bare = \\",
        "pager = x",
        "# c \\",
        "name = \"",
        "\"",
        "",
    ];

    /// What another parser takes the file to mean, apart from allowed keys.
    fn meaning(text: &str) -> Option<Vec<(String, String)>> {
        let mut entries = crate::git::config::entries(text.as_bytes())?;
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        Some(entries.into_iter().filter(|(key, _)| !is_allowed_key(key)).collect())
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(20_000))]
        #[test]
        fn what_passes_changes_only_allowed_keys(
            mut lines in prop::collection::vec(prop::sample::select(&LINES[..]), 1..6),
            added in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(&LINES[..])), 1..3),
        ) {
            let old = lines.join("\n") + "\n";
            for (place, line) in added { lines.insert(place.index(lines.len() + 1), line); }
            let new = lines.join("\n") + "\n";
            if let (true, Some(old), Some(new)) = (is_harmless(&old, &new, false), meaning(&old), meaning(&new)) {
                prop_assert_eq!(old, new);
            }
        }
    }
}
