//! Joins several edits of the guest's to one text, with the user's between them, into one that has only the guest's.

use super::hunks::{LineDiff, lines};

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Kept,
    AddedByGuest,
    RemovedByGuest,
}

type Line<'a> = (&'a [u8], Fate);

/// Follows each line from the text `old` to `new`. `added` is the fate of the lines that are new.
fn follow<'a>(known: Vec<Line<'a>>, old: &'a [u8], new: &'a [u8], added: Fate) -> Vec<Line<'a>> {
    let diff = LineDiff::new(old, new, 0);
    let mut edits = diff.edits.iter().peekable();
    let mut followed = Vec::new();
    let mut at = 0;
    for (text, fate) in known {
        if fate == Fate::RemovedByGuest {
            followed.push((text, fate));
            continue;
        }
        if let Some(edit) = edits.next_if(|edit| edit.old.end == at) {
            followed.extend(diff.new[edit.new.clone()].iter().map(|text| (*text, added)));
        }
        if !edits.peek().is_some_and(|edit| edit.old.contains(&at)) {
            followed.push((text, fate));
        } else if added == Fate::AddedByGuest && fate == Fate::Kept {
            followed.push((text, Fate::RemovedByGuest));
        }
        at += 1;
    }
    followed.extend(edits.flat_map(|edit| &diff.new[edit.new.clone()]).map(|text| (*text, added)));
    followed
}

/// What the text after the last of `edits` would be without any of them.
pub fn without_guests_edits(edits: &[[&[u8]; 2]]) -> Vec<u8> {
    let mut latest = edits.first().map_or(&[][..], |[before, _]| before);
    let mut known = Vec::from_iter(lines(latest).into_iter().map(|text| (text, Fate::Kept)));
    for [before, after] in edits {
        known = follow(known, latest, before, Fate::Kept);
        known = follow(known, before, after, Fate::AddedByGuest);
        latest = after;
    }
    let mut text = Vec::new();
    for (line, _) in known.into_iter().filter(|(_, fate)| *fate != Fate::AddedByGuest) {
        // A line that was once the last may be followed by the user's now.
        if text.last().is_some_and(|last| *last != b'\n') {
            text.push(b'\n');
        }
        text.extend(line);
    }
    text
}
