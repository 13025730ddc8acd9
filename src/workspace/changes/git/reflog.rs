//! Edits a reflog line by line. That of `refs/stash` is the list of stashes.

use gix::bstr::ByteSlice;
use std::collections::{HashMap, HashSet};
use std::fmt::Display;

/// `OLD NEW WHO WHEN\tWHY`, with its line break.
pub type Line = Vec<u8>;

pub fn lines(bytes: &[u8]) -> Vec<Line> {
    bytes.lines_with_terminator().filter(|line| line.ends_with(b"\n")).map(Into::into).collect()
}

/// The old and the new value.
pub fn ids(line: &[u8]) -> [&str; 2] {
    let mut fields = line.splitn(3, |byte| *byte == b' ').map(|field| field.to_str().unwrap_or_default());
    [(); 2].map(|()| fields.next().unwrap_or_default())
}

/// Dropping a line changes the old value of the next, which is the same line for all that.
pub fn identity(line: &[u8]) -> &[u8] {
    line.split_once_str(" ").map_or(line, |(_, rest)| rest)
}

fn identities(lines: &[Line]) -> HashSet<&[u8]> {
    lines.iter().map(|line| identity(line)).collect()
}

/// `now`, with the lines that went between `before` and `after` back in their places, if they `can_return`.
pub fn with_removed_lines(
    before: &[Line],
    after: &[Line],
    now: &[Line],
    mut can_return: impl FnMut(&[u8]) -> bool,
) -> Vec<Line> {
    let kept = identities(after);
    let present = identities(now);
    let mut returning = HashMap::<Option<&[u8]>, Vec<Line>>::new();
    let mut previous = None;
    for line in before {
        if present.contains(identity(line)) {
            previous = Some(identity(line));
        } else if !kept.contains(identity(line)) && can_return(line) {
            returning.entry(previous).or_default().push(line.clone());
        }
    }
    let mut result = returning.remove(&None).unwrap_or_default();
    for line in now {
        result.push(line.clone());
        result.extend(returning.remove(&Some(identity(line))).unwrap_or_default());
    }
    result
}

/// `now`, without the lines that came between `before` and `after`.
pub fn without_added_lines(before: &[Line], after: &[Line], now: &[Line]) -> Vec<Line> {
    let old = identities(before);
    let new = identities(after);
    now.iter().filter(|line| old.contains(identity(line)) || !new.contains(identity(line))).cloned().collect()
}

/// Each line's old value becomes the new one of the line before, as `git stash drop` leaves them.
pub fn chained(lines: &[Line]) -> Vec<Line> {
    let mut previous = lines.first().map_or(String::new(), |first| "0".repeat(ids(first)[1].len()));
    let chain = |line: &Line| {
        let old = std::mem::replace(&mut previous, ids(line)[1].into());
        [old.as_bytes(), b" ", identity(line)].concat()
    };
    lines.iter().map(chain).collect()
}

/// For a move that sbx has made.
pub fn own_line(old: impl Display, new: impl Display, why: &str) -> Line {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    format!("{old} {new} sbx <sbx@localhost> {now} +0000\tsbx {why}\n").into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_stash_returns_to_its_place_and_the_agents_own_goes() {
        let log = |names: &str| {
            chained(&Vec::from_iter(names.chars().map(|name| format!("0 {name} who\twhy\n").into_bytes())))
        };
        let before = log("abc");
        let after = log("acx");
        let now = log("acxu");
        let undone = with_removed_lines(&before, &after, &without_added_lines(&before, &after, &now), |_| true);
        assert_eq!(chained(&undone), log("abcu"));
    }
}
