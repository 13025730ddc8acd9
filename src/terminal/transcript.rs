//! Turns what a program drew on a terminal into lines of text.
//!
//! A line is final once it has scrolled off. A full-screen program draws its text again one row higher instead of scrolling,
//! so that is found by comparing each screen with the one before.

use crate::emulator;
use crate::filter::{Filter, Purpose};
use sbx_protocol::WindowSize;
use vt100::capture::{BasicFormattedCaptureState, RowContents, basic_formatted_to_plain};

/// The rows that have scrolled off the main screen, with their colours.
#[derive(Default)]
struct Scrolled {
    text: String,
    state: BasicFormattedCaptureState,
    /// The last row's line break comes with the next row.
    has_open_line: bool,
}

impl vt100::Callbacks for Scrolled {
    fn on_scroll(&mut self, row: RowContents<'_>, is_alternate_screen: bool) {
        if !is_alternate_screen {
            // Writing to a string cannot fail.
            let _ = row.write_formatted_basic(&mut self.text, &mut self.state);
            self.has_open_line = true;
        }
    }
}

pub struct Transcript {
    parser: vt100::Parser<Scrolled>,
    filter: Filter,
    /// The alternate screen, when it was last seen.
    full_screen: Vec<String>,
    text: String,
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
            text: String::new(),
        }
    }

    pub fn resize(&mut self, size: WindowSize) {
        let (rows, columns) = emulator::dimensions(size);
        self.parser.set_size(rows, columns);
    }

    /// Returns the text that has become final.
    pub fn feed(&mut self, data: &[u8]) -> String {
        for piece in emulator::pieces(&self.filter.pass(data)) {
            let was_full_screen = self.parser.screen().alternate_screen();
            let may_leave = piece.starts_with(b"\x1bc") || piece.starts_with(b"\x1b[?") && piece.contains(&b'l');
            if was_full_screen && may_leave {
                self.compare_screens();
            }
            emulator::feed(&mut self.parser, piece);
            if was_full_screen && !self.parser.screen().alternate_screen() {
                let last = std::mem::take(&mut self.full_screen);
                self.add(&last);
            }
        }
        if self.parser.screen().alternate_screen() {
            self.compare_screens();
        }
        self.take_scrolled();
        std::mem::take(&mut self.text)
    }

    /// The rest: what is on the screen.
    pub fn finish(mut self) -> String {
        let screen = self.parser.screen();
        let mut lines = emulator::lines(screen);
        while lines.pop_if(|line| line.is_empty()).is_some() {}
        if !screen.alternate_screen() {
            // Scrolling them off joins the rows of a long line.
            let count = lines.len();
            lines.clear();
            if count > 0 {
                self.parser.process(format!("\x1b[r\x1b[{count}S").as_bytes());
            }
        }
        self.add(&lines);
        self.text
    }

    fn take_scrolled(&mut self) {
        let scrolled = std::mem::take(&mut self.parser.callbacks_mut().text);
        self.text.extend(basic_formatted_to_plain(&scrolled));
    }

    /// Adds whole lines, with no two blank ones together.
    fn add(&mut self, lines: &[String]) {
        self.take_scrolled();
        if std::mem::take(self.parser.callbacks_mut()).has_open_line {
            self.text.push('\n');
        }
        let mut lines = lines.to_vec();
        lines.dedup_by(|line, before| line.is_empty() && before.is_empty());
        self.text.extend(lines.iter().map(|line| format!("{line}\n")));
    }

    fn compare_screens(&mut self) {
        let now = emulator::lines(self.parser.screen());
        let before = std::mem::replace(&mut self.full_screen, now);
        let header = before.iter().zip(&self.full_screen).take_while(|(old, new)| old == new).count();
        let gone = shift(&before[header..], &self.full_screen[header..]);
        if gone > 0 {
            self.add(&before[header..header + gone]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn transcript(writes: impl IntoIterator<Item = String>) -> String {
        let mut transcript = Transcript::new(WindowSize { rows: 8, columns: 20 });
        let text = String::from_iter(writes.into_iter().map(|data| transcript.feed(data.as_bytes())));
        text + &transcript.finish()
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
    fn the_last_full_screen_outlives_the_program() {
        assert_eq!(transcript(["\x1b[?1049h\x1b[3;2HWhich db?\x1b[?1049lbye\r\n".into()]), "\n Which db?\n\nbye\n");
    }
}
