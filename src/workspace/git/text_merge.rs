//! Three-way merges of text, by line.

use super::config::heading;
use similar::{MergeResolution, TextMerge};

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
        let core = "[core]\n\ta = 1\n";
        let mine = "[remote \"mine\"]\n\turl = m\n";
        let theirs = "[remote \"up\"]\n\turl = u\n";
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
}
