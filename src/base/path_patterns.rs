//! Lists of path patterns, matched so that no spelling that a file system treats as the same gets past them.

use gix_glob::{wildmatch, wildmatch::Mode};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use unicode_normalization::UnicodeNormalization;

/// A name as the most forgiving file system reads it: without case, in one Unicode form, without the invisible
/// characters that HFS+ and ext4 skip, and without the endings and the short name that Windows adds or drops.
pub fn fold(name: &[u8]) -> String {
    let name = String::from_utf8_lossy(name);
    let is_skipped = |c| matches!(c, '\u{ad}' | '\u{34f}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{fe00}'..='\u{fe0f}' | '\u{feff}');
    let mut folded = if name.is_ascii() {
        name.to_ascii_lowercase()
    } else {
        name.replace(is_skipped, "").to_uppercase().to_lowercase().nfc().collect()
    };
    folded.truncate(folded.trim_end_matches(['.', ' ']).len());
    if folded == "git~1" { ".git".into() } else { folded }
}

pub fn folded(path: &Path) -> Vec<String> {
    path.components()
        .filter(|part| matches!(part, Component::Normal(_)))
        .map(|part| fold(part.as_os_str().as_bytes()))
        .collect()
}

struct Pattern {
    parts: Vec<String>,
    is_anchored: bool,
    is_exception: bool,
}

pub struct Patterns {
    all: Vec<Pattern>,
    /// Which of them a name can match: by its first byte, then by its last, and at the end those that any name can.
    candidates: Vec<Vec<usize>>,
}

const BY_LAST_BYTE: usize = 256;
const BY_NOTHING: usize = 512;

fn is_literal(byte: &&u8) -> bool {
    !b"*?[]\\".contains(byte)
}

/// Whether `name` matches `pattern`, which has git's wildcards. A `*` also matches a slash.
pub fn glob(pattern: &str, name: &str) -> bool {
    let wanted = pattern.as_bytes();
    let given = name.as_bytes();
    // Nearly every name is ruled out by one of its ends.
    let differ = |wanted: Option<&u8>, given| wanted != given && wanted.is_none_or(|byte| !b"*?[]\\".contains(byte));
    if differ(wanted.first(), given.first()) || differ(wanted.last(), given.last()) {
        false
    } else if pattern.contains(['*', '?', '[']) {
        wildmatch(pattern.into(), name.into(), Mode::empty())
    } else {
        pattern == name
    }
}

fn ends_with(names: &[String], parts: &[String], is_anchored: bool) -> bool {
    match (parts.split_last(), names.split_last()) {
        (None, _) => !is_anchored || names.is_empty(),
        (Some((last, parts)), _) if last == "**" => {
            (0..=names.len()).any(|kept| ends_with(&names[..kept], parts, is_anchored))
        }
        (Some((part, parts)), Some((name, names))) => glob(part, name) && ends_with(names, parts, is_anchored),
        (Some(_), None) => false,
    }
}

impl Patterns {
    pub fn new<'a>(texts: impl IntoIterator<Item = &'a String>) -> Self {
        let parse = |text: &String| {
            let (body, is_exception) = text.trim().strip_prefix('!').map_or((text.trim(), false), |body| (body, true));
            let is_anchored = body.starts_with('/') || body.starts_with("./");
            let parts = folded(Path::new(body.trim_start_matches("**/").trim_end_matches("/**")));
            (!parts.is_empty()).then_some(Pattern { parts, is_anchored, is_exception })
        };
        let all = Vec::from_iter(texts.into_iter().filter_map(parse));
        let mut candidates = vec![Vec::new(); BY_NOTHING + 1];
        for (index, pattern) in all.iter().enumerate() {
            let name = pattern.parts.last().map_or(&[][..], String::as_bytes);
            let by_first = name.first().filter(is_literal).map(|byte| usize::from(*byte));
            let by_last = name.last().filter(is_literal).map(|byte| BY_LAST_BYTE + usize::from(*byte));
            candidates[by_first.or(by_last).unwrap_or(BY_NOTHING)].push(index);
        }
        Self { all, candidates }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn matches(&self, names: &[String]) -> bool {
        self.depth_of_match(names).is_some()
    }

    /// Whether a pattern with `!` has the last word.
    pub fn excepts(&self, names: &[String]) -> bool {
        self.last_match(names).is_some_and(|pattern| pattern.is_exception)
    }

    /// How many of the last `names` the pattern that matches them has.
    pub fn depth_of_match(&self, names: &[String]) -> Option<usize> {
        self.last_match(names).filter(|pattern| !pattern.is_exception).map(|pattern| pattern.parts.len())
    }

    fn last_match(&self, names: &[String]) -> Option<&Pattern> {
        let name = names.last().filter(|_| !self.is_empty())?.as_bytes();
        let [first, last] = [name.first(), name.last()].map(|byte| usize::from(byte.copied().unwrap_or(0)));
        let candidates = [first, BY_LAST_BYTE + last, BY_NOTHING].into_iter().flat_map(|list| &self.candidates[list]);
        let fits = |index: &&usize| ends_with(names, &self.all[**index].parts, self.all[**index].is_anchored);
        self.all.get(*candidates.filter(fits).max()?)
    }

    /// It matches, or a folder above it does.
    pub fn covers(&self, names: &[String]) -> bool {
        !self.is_empty() && (1..=names.len()).any(|depth| self.matches(&names[..depth]))
    }

    /// A pattern goes on from here, so a link here would send it elsewhere.
    pub fn pass_through(&self, names: &[String]) -> bool {
        self.all.iter().any(|pattern| {
            (1..pattern.parts.len()).any(|depth| ends_with(names, &pattern.parts[..depth], pattern.is_anchored))
        })
    }

    /// What the last name of a match can be.
    pub fn last_parts(&self) -> impl Iterator<Item = String> {
        self.all.iter().filter(|pattern| !pattern.is_exception).filter_map(|pattern| pattern.parts.last().cloned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn covers(patterns: &[&str], path: &str) -> bool {
        Patterns::new(&Vec::from_iter(patterns.iter().map(ToString::to_string))).covers(&folded(Path::new(path)))
    }

    #[test]
    fn a_pattern_matches_at_any_depth_unless_it_is_anchored() {
        assert!(covers(&["a/b"], "x/a/b/c") && !covers(&["a/b"], "a"));
        assert!(covers(&[" ./a/ "], "a/b") && !covers(&["/a"], "x/a"));
    }

    #[test]
    fn two_stars_stand_for_any_number_of_folders() {
        assert!(covers(&["a/**/z"], "a/b/c/z") && covers(&["**/a/**"], "x/a"));
    }

    #[test]
    fn a_later_exception_wins() {
        assert!(!covers(&["*.env", "!my.*"], "my.env"));
    }

    #[test]
    fn an_empty_pattern_covers_nothing() {
        assert!(!covers(&["", "/"], "a"));
    }

    #[test]
    fn spellings_that_a_folding_file_system_accepts_are_the_same() {
        for path in [".GIT/Hooks", ".g\u{200c}it/hoo\u{212a}\u{17f}", "GIT~1/hooks. "] {
            assert!(covers(&[".git/hooks"], path), "{path}");
        }
        assert!(covers(&["config"], "con\u{fb01}g"));
        assert!(covers(&["caf\u{e9}"], "CAFE\u{301}") && covers(&["cafe\u{301}"], "Caf\u{c9}"));
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(1000))]
        #[test]
        fn the_short_cut_changes_no_match(pattern in r"[ab*?\[\]!\\]{0,3}[*?\[][ab*?\[\]\\]{0,3}", name in r"[ab\]\\]{0,3}") {
            prop_assert_eq!(glob(&pattern, &name), wildmatch(pattern.as_str().into(), name.as_str().into(), Mode::empty()));
        }

        #[test]
        fn case_depth_and_descent_never_uncover(pattern in "[ab*]{1,2}(/[ab*]{1,2})?", path in "[ab]{1,2}(/[ab]{1,2}){0,2}") {
            let moved = format!("c/{}/d", path.to_uppercase());
            prop_assert!(!covers(&[&pattern], &path) || covers(&[&pattern], &moved));
        }
    }
}
