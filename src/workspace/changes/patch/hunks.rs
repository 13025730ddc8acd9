//! The lines in which two texts differ, grouped into hunks. A line is any bytes up to a line feed.

use similar::{Algorithm, DiffTag};
use std::io::{self, Write};
use std::ops::Range;
use std::time::{Duration, Instant};

/// After this, the diff is still correct, but may not be minimal.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

/// Old lines that give way to new ones, with unchanged lines on both sides.
pub(super) struct Edit {
    pub old: Range<usize>,
    pub new: Range<usize>,
}

pub struct LineDiff<'a> {
    old: Vec<&'a [u8]>,
    pub(super) new: Vec<&'a [u8]>,
    pub(super) edits: Vec<Edit>,
    context: usize,
}

/// Edits that are shown together, by their places in a [`LineDiff`].
#[derive(Clone, Debug)]
pub struct Hunk(Range<usize>);

impl Hunk {
    /// One for each of its edits.
    pub fn split(&self) -> Vec<Self> {
        self.0.clone().map(|at| Self(at..at + 1)).collect()
    }
}

pub(super) fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|byte| *byte == b'\n').collect()
}

fn write_lines(out: &mut dyn Write, mark: u8, lines: &[&[u8]]) -> io::Result<()> {
    for line in lines {
        out.write_all(&[mark])?;
        out.write_all(line)?;
        if !line.ends_with(b"\n") {
            out.write_all(b"\n\\ No newline at end of file\n")?;
        }
    }
    Ok(())
}

fn position(lines: &Range<usize>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => lines.end.to_string(),
        count => format!("{},{count}", lines.start + 1),
    }
}

impl<'a> LineDiff<'a> {
    /// Each hunk gets `context` unchanged lines on each side.
    pub fn new(old: &'a [u8], new: &'a [u8], context: usize) -> Self {
        let (old, new) = (lines(old), lines(new));
        let deadline = Instant::now() + DIFF_TIMEOUT;
        let mut edits = Vec::<Edit>::new();
        let (mut old_at, mut new_at) = (0, 0);
        for operation in similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(deadline)) {
            let old_end = old_at + operation.old_range().len();
            let new_end = new_at + operation.new_range().len();
            match edits.last_mut() {
                _ if operation.tag() == DiffTag::Equal => {}
                Some(last) if last.old.end == old_at => {
                    last.old.end = old_end;
                    last.new.end = new_end;
                }
                _ => edits.push(Edit { old: old_at..old_end, new: new_at..new_end }),
            }
            (old_at, new_at) = (old_end, new_end);
        }
        Self { old, new, edits, context }
    }

    pub fn hunks(&self) -> Vec<Hunk> {
        let mut hunks = Vec::<Hunk>::new();
        for (at, edit) in self.edits.iter().enumerate() {
            match hunks.last_mut() {
                Some(last) if edit.old.start - self.edits[at - 1].old.end <= 2 * self.context => last.0.end = at + 1,
                _ => hunks.push(Hunk(at..at + 1)),
            }
        }
        hunks
    }

    /// All the lines of a hunk. Its context stops short of any other edit.
    fn extent(&self, Hunk(places): &Hunk) -> Edit {
        let first = &self.edits[places.start];
        let last = &self.edits[places.end - 1];
        let previous_end = self.edits[..places.start].last().map_or(0, |edit| edit.old.end);
        let next_start = self.edits.get(places.end).map_or(self.old.len(), |edit| edit.old.start);
        let above = self.context.min(first.old.start - previous_end);
        let below = self.context.min(next_start - last.old.end);
        Edit { old: first.old.start - above..last.old.end + below, new: first.new.start - above..last.new.end + below }
    }

    /// Whether `text` has the new side of every hunk, with its context.
    pub(super) fn is_found_in(&self, text: &[u8]) -> bool {
        let is_found = |hunk| memchr::memmem::find(text, &self.new[self.extent(hunk).new].concat()).is_some();
        self.hunks().iter().all(is_found)
    }

    /// In the unified format, from its `@@` on.
    pub fn write_hunk(&self, out: &mut dyn Write, hunk: &Hunk) -> io::Result<()> {
        let extent = self.extent(hunk);
        writeln!(out, "@@ -{} +{} @@", position(&extent.old), position(&extent.new))?;
        let mut at = extent.old.start;
        for edit in &self.edits[hunk.0.clone()] {
            write_lines(out, b' ', &self.old[at..edit.old.start])?;
            write_lines(out, b'-', &self.old[edit.old.clone()])?;
            write_lines(out, b'+', &self.new[edit.new.clone()])?;
            at = edit.old.end;
        }
        write_lines(out, b' ', &self.old[at..extent.old.end])
    }

    /// The new text without these hunks, which are in order.
    pub(in crate::changes) fn without(&self, hunks: &[Hunk]) -> Vec<u8> {
        let mut text = Vec::<&[u8]>::new();
        let mut at = 0;
        for edit in hunks.iter().flat_map(|hunk| &self.edits[hunk.0.clone()]) {
            text.extend(&self.new[at..edit.new.start]);
            text.extend(&self.old[edit.old.clone()]);
            at = edit.new.end;
        }
        text.extend(&self.new[at..]);
        text.concat()
    }
}
