//! A model of what a guest's program has on its terminal, from which that can be drawn again.

use crate::emulator;
use crate::filter::{Filter, Purpose};
use sbx_protocol::WindowSize;
use vt100::capture::{BasicFormattedCaptureRange, BasicFormattedCaptureState};

/// In characters.
const MAX_TITLE: usize = 200;

pub struct Screen {
    parser: vt100::Parser,
    filter: Filter,
    title: String,
    has_saved_cursor: bool,
}

pub struct Passed {
    /// What a terminal may be sent.
    pub output: Vec<u8>,
    /// What a terminal would answer to the queries without which programs do not start.
    pub replies: Vec<u8>,
}

impl Screen {
    /// It keeps `history` rows that have scrolled off.
    pub fn new(size: WindowSize, history: usize, clipboard: bool) -> Self {
        let (rows, columns) = emulator::dimensions(size);
        Self {
            parser: vt100::Parser::new(rows, columns, history),
            filter: Filter::new(Purpose::Live { clipboard }),
            title: String::new(),
            has_saved_cursor: false,
        }
    }

    pub fn feed(&mut self, data: &[u8]) -> Passed {
        let output = self.filter.pass(data);
        let mut replies = Vec::new();
        for piece in emulator::pieces(&output) {
            match piece.strip_prefix(b"\x1b").unwrap_or_default() {
                [b'7', ..] | [b'[', b's', ..] => self.has_saved_cursor = true,
                [b'8', ..] | [b'[', b'u', ..] => self.has_saved_cursor = false,
                [b'[', b'c', ..] | [b'[', b'0', b'c', ..] => replies.extend(b"\x1b[?62;22c"),
                [b'[', b'5', b'n', ..] => replies.extend(b"\x1b[0n"),
                [b'[', b'6', b'n', ..] => {
                    let (row, column) = self.parser.screen().cursor_position();
                    replies.extend(format!("\x1b[{};{}R", row + 1, (column + 1).min(self.size().columns)).bytes());
                }
                [b']', b'0' | b'2', b';', rest @ ..] => {
                    let text = String::from_utf8_lossy(rest);
                    self.title = text.chars().take_while(|c| *c != '\x07').take(MAX_TITLE).collect();
                }
                _ => {}
            }
            emulator::feed(&mut self.parser, piece);
        }
        Passed { output, replies }
    }

    pub fn size(&self) -> WindowSize {
        let (rows, columns) = self.parser.screen().size();
        WindowSize { rows: rows.get(), columns: columns.get() }
    }

    pub fn resize(&mut self, size: WindowSize) {
        let (rows, columns) = emulator::dimensions(size);
        if (rows, columns) != self.parser.screen().size() {
            self.parser.set_size(rows, columns);
            self.filter.modes.forget_margins();
        }
    }

    pub fn title(&self) -> &str {
        &self.title
    }

    /// The text of each row.
    pub fn lines(&self) -> Vec<String> {
        emulator::lines(self.parser.screen())
    }

    /// Whether the program is on the alternate screen. All of that is known, whereas the main screen also has what was there before.
    pub fn is_full_screen(&self) -> bool {
        self.parser.screen().alternate_screen()
    }

    pub fn cursor_row(&self) -> u16 {
        self.parser.screen().cursor_position().0
    }

    /// Whether the program has saved the cursor, and is yet to restore it. A terminal has only one place for that.
    pub fn has_saved_cursor(&self) -> bool {
        self.has_saved_cursor
    }

    /// Paints a row over the one that the terminal's cursor is in.
    pub fn paint_row(&self, row: u16) -> String {
        emulator::paint_row(self.parser.screen(), row)
    }

    /// Gives the terminal back: it switches off all that the program has switched on.
    pub fn leave(&self) -> String {
        self.filter.modes.undo()
    }

    /// Reverses [`Self::leave`], on a terminal whose main screen and cursor are as they were then.
    pub fn come_back(&self) -> String {
        if self.is_full_screen() {
            return self.redraw();
        }
        let [first, last] = self.filter.modes.redo();
        format!("{first}{last}{}", self.parser.screen().attributes_formatted())
    }

    /// Puts a terminal that is in its usual modes into the program's state. What was on it scrolls away.
    pub fn redraw(&self) -> String {
        let screen = self.parser.screen();
        let [mut output, last] = self.filter.modes.redo();
        if !self.is_full_screen() {
            let mut history = String::new();
            let mut state = BasicFormattedCaptureState::new();
            // Writing to a string cannot fail.
            let _ = screen.write_contents_formatted_basic(&mut history, BasicFormattedCaptureRange::Full(&mut state));
            output += &history.replace('\n', "\r\n");
        }
        // Where the terminal takes a character to be wider than the model does, only that row suffers.
        output += "\x1b[?7l";
        for row in 0..self.size().rows {
            output += &format!("\x1b[{}H{}", row + 1, self.paint_row(row));
        }
        output += &format!("\x1b[?7h{}{last}{}", screen.cursor_state_formatted(), screen.attributes_formatted());
        if !self.title.is_empty() {
            output += &format!("\x1b]0;{}\x07", self.title);
        }
        output
    }

    /// Stands in for all the output so far, so that the rest can follow it, even from the middle of a sequence.
    pub fn snapshot(&self) -> Vec<u8> {
        [self.redraw().into_bytes(), self.filter.unfinished()].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const SIZE: WindowSize = WindowSize { rows: 6, columns: 12 };

    fn screen_of(output: impl AsRef<[u8]>) -> Screen {
        let mut screen = Screen::new(SIZE, 50, false);
        screen.feed(output.as_ref());
        screen
    }

    fn state(screen: &Screen) -> impl PartialEq + std::fmt::Debug + use<> {
        // A cell that was never written is painted as a space.
        let rows = Vec::from_iter((0..screen.size().rows).map(|row| screen.paint_row(row).replace(' ', "")));
        let model = screen.parser.screen();
        let modes = screen.filter.modes.redo();
        (rows, screen.lines(), model.cursor_position(), model.attributes_formatted(), modes, screen.title.clone())
    }

    #[test]
    fn a_snapshot_has_the_modes_however_long_ago_they_were_set() {
        let output = format!("\x1b[?1049h\x1b[>5u\x1b[>4;2m\x1b[?2004h\x1b]0;task\x07{}", "x".repeat(100_000));
        let redrawn = screen_of(output).redraw();
        assert!(redrawn.starts_with("\x1b[?1049h") && redrawn.len() < 1000, "{redrawn:?}");
        for sequence in ["\x1b[>5u", "\x1b[>4;2m", "\x1b[?2004h", "\x1b]0;task\x07"] {
            assert!(redrawn.contains(sequence), "{sequence:?}");
        }
    }

    #[test]
    fn a_snapshot_asks_the_terminal_nothing() {
        let mut screen = Screen::new(SIZE, 0, false);
        assert_eq!(screen.feed(b"ab\x1b[6n\x1b[c\x1b[?u\x1b]11;?\x07").replies, b"\x1b[1;3R\x1b[?62;22c");
        assert!(!["6n", "[c", "?u", ";?"].iter().any(|query| screen.redraw().contains(query)));
    }

    #[test]
    fn a_snapshot_has_the_rows_that_scrolled_off() {
        assert!(screen_of(format!("first{}", "\r\n.".repeat(20))).redraw().starts_with("first\r\n."));
    }

    fn output() -> impl Strategy<Value = Vec<u8>> {
        let piece = prop::sample::select(vec![
            "word ",
            "漢",
            "e\u{301}",
            "\r\n",
            "\r",
            "\x1b[H",
            "\x1b[3;5H",
            "\x1b[2A",
            "\x1b[K",
            "\x1b[2J",
            "\x1b[31m",
            "\x1b[1;48;2;1;2;3m",
            "\x1b[93m",
            "\x1b[m",
            "\x1b[?25l",
            "\x1b[?25h",
            "\x1b[?1000h",
            "\x1b[>1u",
            "\x1b[<u",
            "\x1b[2;5r",
            "\x1b[r",
            "\x1bM",
            "\x1b[L",
            "\x1b]0;tïtle\x07",
            "\x1b]52;c;aGk=\x07",
        ]);
        (any::<bool>(), prop::collection::vec(piece, 0..30)).prop_map(|(is_full, pieces)| {
            format!("{}{}", if is_full { "\x1b[?1049h" } else { "" }, pieces.concat()).into()
        })
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(1500))]
        #[test]
        fn a_terminal_that_joins_at_any_byte_ends_up_the_same(output in output(), at in any::<prop::sample::Index>()) {
            let (before, after) = output.split_at(at.index(output.len() + 1));
            let mut joined = screen_of(screen_of(before).snapshot());
            joined.feed(after);
            prop_assert_eq!(state(&joined), state(&screen_of(&output)));
        }

        #[test]
        fn a_terminal_is_as_it_was_after_something_else_has_had_it(output in output()) {
            let model = screen_of(&output);
            let mut terminal = screen_of(&output);
            terminal.feed(model.leave().as_bytes());
            prop_assert_eq!(terminal.leave(), "");
            terminal.feed(format!("\x1b[?1049h\x1b[7mmenu\x1b[m\x1b[?1049l{}", model.come_back()).as_bytes());
            prop_assert_eq!(state(&terminal), state(&model));
        }

        #[test]
        fn no_output_or_size_causes_a_panic(
            steps in prop::collection::vec((output(), 0u16..9, 0u16..9, "(\x1b\\[[0-9;?]{0,7}[@-~]|\x1b[78DEMc]|漢){0,9}"), 0..4),
        ) {
            let mut screen = screen_of("");
            for (output, rows, columns, odd) in steps {
                screen.feed(&output);
                screen.resize(WindowSize { rows, columns });
                screen.feed(odd.as_bytes());
                screen.snapshot();
            }
        }
    }
}
