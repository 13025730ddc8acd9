//! Turns what a program drew on a terminal into lines of text.
//!
//! A line is final once it has scrolled off. A full-screen program draws its text again one row higher instead of scrolling,
//! so that is found by comparing each screen with the one before.

use crate::emulator;
use crate::filter::{Filter, Purpose};
use sbx_protocol::WindowSize;
use vt100::capture::{BasicFormattedCaptureState, RowContents, basic_formatted_to_plain};

/// A longer line is broken there.
const MAX_LINE: usize = 64 << 10;

/// The rows that have scrolled off the main screen, and whether each goes on in the next.
#[derive(Default)]
struct Scrolled(Vec<(String, bool)>);

impl vt100::Callbacks for Scrolled {
    fn on_scroll(&mut self, row: RowContents<'_>, is_alternate_screen: bool) {
        if is_alternate_screen {
            return;
        }
        // Only a row that is not wrapped has a line break before whatever is written next. Writing to a string cannot fail.
        let (mut text, mut next, mut state) = (String::new(), String::new(), BasicFormattedCaptureState::new());
        let _ = row.write_formatted_basic(&mut text, &mut state).and(row.write_formatted_basic(&mut next, &mut state));
        self.0.push((basic_formatted_to_plain(&text).collect(), !next.starts_with('\n')));
    }
}

pub struct Transcript {
    parser: vt100::Parser<Scrolled>,
    filter: Filter,
    /// The alternate screen, when it was last seen.
    full_screen: Vec<String>,
    /// The start of a line whose rest has not scrolled off yet.
    wrapped: String,
    /// The lines that were returned before they were final.
    early: Vec<String>,
    text: String,
}

/// With no two blank lines together, and none at the end.
fn without_gaps(mut lines: Vec<String>) -> Vec<String> {
    lines.dedup_by(|line, before| line.is_empty() && before.is_empty());
    lines.pop_if(|line| line.is_empty());
    lines
}

/// How many rows have left the top of a screen: the shift under which most of its text is still there.
fn shift(before: &[String], after: &[String]) -> usize {
    let kept = |shift: usize| {
        let pairs = before[shift..].iter().zip(after).enumerate();
        // A frame or a footer that stays in place says nothing about the text within it.
        pairs.filter(|(row, (old, new))| !old.is_empty() && old == new && before[*row] != **new).count()
    };
    let changed = before.iter().zip(after).filter(|(old, new)| !old.is_empty() && old != new).count();
    let has_moved = |shift: &usize| before[..*shift].iter().zip(after).any(|(old, new)| old != new);
    let best = (1..before.len()).rev().filter(|_| changed > 1).filter(has_moved).max_by_key(|shift| kept(*shift));
    best.filter(|shift| kept(*shift) > 1 && 3 * kept(*shift) >= changed).unwrap_or(0)
}

impl Transcript {
    pub fn new(size: WindowSize) -> Self {
        let (rows, columns) = emulator::dimensions(size);
        Self {
            parser: vt100::Parser::new_with_callbacks(rows, columns, 0, Scrolled::default()),
            filter: Filter::new(Purpose::Live { clipboard: false }),
            full_screen: Vec::new(),
            wrapped: String::new(),
            early: Vec::new(),
            text: String::new(),
        }
    }

    pub fn resize(&mut self, size: WindowSize) {
        let (rows, columns) = emulator::dimensions(size);
        self.parser.set_size(rows, columns);
    }

    /// Returns the lines that have become final.
    pub fn feed(&mut self, data: &[u8]) -> String {
        for piece in emulator::pieces(&self.filter.pass(data)) {
            let was_full_screen = self.parser.screen().alternate_screen();
            let may_leave = piece.starts_with(b"\x1bc") || piece.starts_with(b"\x1b[?") && piece.contains(&b'l');
            if was_full_screen && may_leave {
                self.compare_screens();
            }
            emulator::feed(&mut self.parser, piece);
            self.take_scrolled();
            if was_full_screen && !self.parser.screen().alternate_screen() {
                let last = std::mem::take(&mut self.full_screen);
                self.add(without_gaps(last));
            }
        }
        if self.parser.screen().alternate_screen() {
            self.compare_screens();
        }
        std::mem::take(&mut self.text)
    }

    /// Returns the lines on the screen that have not been returned yet. None of them is returned again as it is.
    pub fn catch_up(&mut self) -> String {
        let screen = self.parser.screen();
        let lines = match screen.alternate_screen() {
            true => without_gaps(emulator::lines(screen)),
            false => Vec::from_iter((self.wrapped.clone() + &screen.contents()).lines().map(|it| it.trim_end().into())),
        };
        self.add(lines.clone());
        self.early = lines;
        std::mem::take(&mut self.text)
    }

    fn take_scrolled(&mut self) {
        for (text, is_wrapped) in std::mem::take(&mut self.parser.callbacks_mut().0) {
            self.wrapped += &text;
            if !is_wrapped || self.wrapped.len() > MAX_LINE {
                let line = std::mem::take(&mut self.wrapped);
                self.add([line.trim_end().into()]);
            }
        }
    }

    fn add(&mut self, lines: impl IntoIterator<Item = String>) {
        for line in lines {
            match self.early.iter().position(|early| *early == line) {
                Some(at) => drop(self.early.remove(at)),
                None => self.text += &(line + "\n"),
            }
        }
    }

    fn compare_screens(&mut self) {
        let now = emulator::lines(self.parser.screen());
        let before = std::mem::replace(&mut self.full_screen, now);
        let header = before.iter().zip(&self.full_screen).take_while(|(old, new)| old == new).count();
        let gone = shift(&before[header..], &self.full_screen[header..]);
        self.add(before.into_iter().skip(header).take(gone));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn transcript(writes: impl IntoIterator<Item = String>) -> String {
        let mut transcript = Transcript::new(WindowSize { rows: 8, columns: 20 });
        let text = String::from_iter(writes.into_iter().map(|data| transcript.feed(data.as_bytes())));
        text + &transcript.catch_up()
    }

    #[test]
    fn lines_come_out_as_they_were_left() {
        let long = "0123456789".repeat(3);
        let lines = (0..20).map(|number| format!("wait\r\x1b[K\x1b[31m{number}\x1b[m {long}\x1b[c\r\n"));
        assert_eq!(transcript(lines), String::from_iter((0..20).map(|number| format!("{number} {long}\n"))));
    }

    #[test]
    fn a_full_screen_conversation_is_there_once_and_in_order() {
        let draw = |top: usize| {
            let rows = String::from_iter((top..top + 6).map(|number| format!("said {number}\x1b[K\r\n")));
            format!("\x1b[H{rows}----\r\nspinner {top}")
        };
        let writes = ["\x1b[?1049h".into()].into_iter().chain([0, 0, 1, 3, 4, 7].map(draw));
        let said = String::from_iter((0..13).map(|number| format!("said {number}\n")));
        assert_eq!(transcript(writes), format!("{said}----\nspinner 7\n"));
    }

    #[test]
    fn a_line_that_was_caught_up_with_is_not_repeated() {
        let mut transcript = Transcript::new(WindowSize { rows: 4, columns: 20 });
        let follow = |number| transcript.feed(format!("same\r\n{number}\r\n").as_bytes()) + &transcript.catch_up();
        let text = String::from_iter((0..9).map(follow));
        assert_eq!(text, String::from_iter((0..9).map(|number| format!("same\n{number}\n"))));
    }

    #[test]
    fn the_last_full_screen_outlives_the_program() {
        assert_eq!(transcript(["\x1b[?1049h\x1b[3;2HWhich db?\x1b[?1049lbye\r\n".into()]), "\n Which db?\nbye\n");
    }
}
