//! Filters a guest's output to the user's terminal: it may draw, but not reach the clipboard, files,
//! a printer or a multiplexer, nor make the terminal type text of the guest's choosing.
//!
//! A sequence is held until it is whole, then passed unchanged or dropped. So the terminal is never
//! left inside one, and cannot read the bytes differently than we did.

use super::modes::Modes;

const ESC: u8 = 0x1b;
const BELL: u8 = 0x07;
/// Asks the terminal to type its answerback message.
const ENQUIRY: u8 = 0x05;
const CANCEL: u8 = 0x18;
const SUBSTITUTE: u8 = 0x1a;
const MAX_CONTROL: usize = 256;
/// The longest operating-system command, which is the most that can be copied at once.
const MAX_COMMAND: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Text,
    /// Inside a UTF-8 character.
    Character,
    Escape,
    Control,
    Command,
    /// `ESC` was seen inside a command.
    CommandEnd,
    /// Device control, application commands and the like, up to the next `ESC`.
    Discard,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The guest's program has the terminal, and reads its responses.
    Live { clipboard: bool },
    /// Earlier output is shown as text. A response would be typed into the user's shell, and a second screen would vanish.
    Replay,
}

pub struct Filter {
    state: State,
    held: Vec<u8>,
    purpose: Purpose,
    pub(crate) modes: Modes,
}

impl Filter {
    pub fn new(purpose: Purpose) -> Self {
        Self { state: State::Text, held: Vec::new(), purpose, modes: Modes::default() }
    }

    pub fn pass(&mut self, data: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(data.len());
        for &byte in data {
            self.take(byte, &mut output);
        }
        output
    }

    /// Switches off what the output so far has left switched on.
    pub fn reset(&self) -> String {
        self.modes.undo()
    }

    /// The start of a sequence or a character whose rest is still to come.
    pub(crate) fn unfinished(&self) -> Vec<u8> {
        let (before, after): (&[u8], &[u8]) = match self.state {
            State::Text | State::Character => (b"", b""),
            State::Escape => (b"\x1b", b""),
            State::Control => (b"\x1b[", b""),
            State::Command => (b"\x1b]", b""),
            State::CommandEnd => (b"\x1b]", b"\x1b"),
            State::Discard => (b"\x1bP", b""),
        };
        [before, &self.held, after].concat()
    }

    fn enter(&mut self, state: State) {
        self.state = state;
        self.held.clear();
    }

    fn hold(&mut self, byte: u8, limit: usize) {
        if self.held.len() <= limit {
            self.held.push(byte);
        }
    }

    fn take(&mut self, byte: u8, output: &mut Vec<u8>) {
        use State::*;
        match (self.state, byte) {
            (Character, 0x80..=0xbf) => self.continue_character(byte, output),
            (Character, _) => {
                output.extend("\u{fffd}".as_bytes());
                self.enter(Text);
                self.take(byte, output);
            }
            (Command, BELL) => self.end_command(b"\x07", output),
            (Command, ESC) => self.state = CommandEnd,
            (CommandEnd, b'\\') => self.end_command(b"\x1b\\", output),
            (CommandEnd, _) => {
                self.enter(Escape);
                self.take(byte, output);
            }
            (_, ESC) => self.enter(Escape),
            (_, CANCEL | SUBSTITUTE) | (Discard, BELL) => self.enter(Text),
            (Command, _) => self.hold(byte, MAX_COMMAND),
            (Discard, _) | (_, ENQUIRY | 0x7f) => {}
            (_, ..0x20) | (Text, ..0x80) => {
                if matches!(byte, 0x0e | 0x0f) {
                    self.modes.shift(byte == 0x0e);
                }
                output.push(byte);
            }
            (_, 0x80..) => {
                self.enter(Character);
                self.continue_character(byte, output);
            }
            (Escape, b'[') if self.held.is_empty() => self.enter(Control),
            (Escape, b']') if self.held.is_empty() => self.enter(Command),
            (Escape, b'P' | b'X' | b'^' | b'_' | b'k') if self.held.is_empty() => self.enter(Discard),
            (Escape, ..0x30) | (Control, ..0x40) => self.hold(byte, MAX_CONTROL),
            (Escape | Control, _) => self.end_sequence(byte, output),
        }
    }

    /// Terminals disagree on what broken UTF-8 and C1 controls mean, so none gets through.
    fn continue_character(&mut self, byte: u8, output: &mut Vec<u8>) {
        self.held.push(byte);
        match std::str::from_utf8(&self.held) {
            Err(error) if error.error_len().is_none() => return,
            Ok(text) if !text.starts_with(char::is_control) => output.extend(&self.held),
            _ => output.extend("\u{fffd}".as_bytes()),
        }
        self.enter(State::Text);
    }

    fn end_sequence(&mut self, last: u8, output: &mut Vec<u8>) {
        self.held.push(last);
        let sequence = std::str::from_utf8(&self.held).ok().filter(|sequence| sequence.len() <= MAX_CONTROL);
        let is_replay = self.purpose == Purpose::Replay;
        match (self.state, sequence) {
            (State::Control, Some(sequence)) if is_replay && !is_within_text(sequence) => {
                // What a full-screen program puts in another place gets a line of its own.
                let moves_cursor = sequence.ends_with(['H', 'f', 'd']);
                if moves_cursor {
                    output.extend(b"\r\n");
                }
            }
            (State::Escape, Some(sequence)) if is_replay && !sequence.starts_with(['(', ')']) => {}
            (State::Control, Some(sequence)) if allows_control(sequence) => {
                self.modes.control(sequence);
                output.extend([b"\x1b[", sequence.as_bytes()].concat());
            }
            (State::Escape, Some(sequence)) if allows_escape(sequence) => {
                self.modes.escape(sequence);
                output.extend([b"\x1b", sequence.as_bytes()].concat());
            }
            _ => {}
        }
        self.enter(State::Text);
    }

    fn end_command(&mut self, terminator: &[u8], output: &mut Vec<u8>) {
        let is_plain = |command: &&str| command.len() <= MAX_COMMAND && !command.contains(char::is_control);
        if let Some(command) = std::str::from_utf8(&self.held).ok().filter(is_plain)
            && match self.purpose {
                Purpose::Live { clipboard } => allows_command(command, clipboard),
                Purpose::Replay => command.starts_with("8;"),
            }
        {
            self.modes.command(command);
            output.extend([b"\x1b]", command.as_bytes(), terminator].concat());
        }
        self.enter(State::Text);
    }
}

/// Cursor, scrolling, tabs, keypad, reset, and line-drawing characters.
fn allows_escape(sequence: &str) -> bool {
    matches!(
        sequence.as_bytes(),
        [b'7' | b'8' | b'=' | b'>' | b'D' | b'E' | b'H' | b'M' | b'c'] | [b'(' | b')', b'0' | b'B']
    )
}

/// Colours, and what it takes to redraw the last few lines.
fn is_within_text(sequence: &str) -> bool {
    let parameters = sequence.strip_suffix(['m', 'A', 'B', 'C', 'D', 'G', 'K']);
    matches!(sequence, "J" | "0J")
        || parameters.is_some_and(|text| text.bytes().all(|byte| byte.is_ascii_digit() || b";:".contains(&byte)))
}

fn allows_control(sequence: &str) -> bool {
    let mut numbers = sequence.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse::<u32>().ok());
    match sequence.as_bytes() {
        // Printing, and a checksum that reads the screen.
        [.., b'i'] | [.., b'*', b'y'] => false,
        // A conformance level, under which replies would not start with an escape.
        [.., b'"', b'p'] => false,
        // Each repeat costs the host time, and no screen is wider.
        [.., b'b'] => numbers.all(|count| count <= 1000),
        // Sizes and the title stack; not moving the window, nor typing its title back.
        [.., b't'] => {
            sequence.starts_with(|c: char| c.is_ascii_digit()) && matches!(numbers.next(), Some(14 | 16 | 18 | 22 | 23))
        }
        // VT52 and Tektronix modes read escapes differently, and 46 starts a log file.
        [b'?', .., b'h' | b'l'] => !numbers.any(|mode| matches!(mode, 2 | 38 | 46)),
        // Locking the keyboard, showing controls instead of obeying them, and local echo.
        [.., b'h' | b'l'] => !numbers.any(|mode| matches!(mode, 2 | 3 | 12)),
        _ => true,
    }
}

fn allows_command(command: &str, clipboard: bool) -> bool {
    let (number, rest) = command.split_once(';').unwrap_or((command, ""));
    match number {
        // Titles, colours, links and prompt marks.
        "0" | "1" | "2" | "4" | "8" | "10" | "11" | "12" | "104" | "110" | "111" | "112" | "133" => true,
        // Notifications and progress. With another number first, some terminals run a program.
        "9" => rest.starts_with("4;") || !rest.starts_with(|c: char| c.is_ascii_digit()),
        // These options make the terminal respond with text from the request.
        "99" => !["report", "alive", "p=?", "c=1"].iter().any(|option| rest.contains(option)),
        "777" => rest.starts_with("notify;"),
        "52" => clipboard && !rest.contains('?'),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const LIVE: Purpose = Purpose::Live { clipboard: false };

    fn filtered(text: &str) -> String {
        String::from_utf8(Filter::new(LIVE).pass(text.as_bytes())).unwrap()
    }

    #[test]
    fn drawing_passes_unchanged() {
        let text = "é漢🙂\r\n\x07\x1b[38:2::1:2:3m\x1b[?2004h\x1b[2 q\x1b(0\x1b7\x1b]0;tïtle\x07\x1b]8;;https://a.test\x1b\\\x1b[>1u";
        assert_eq!(filtered(text), text);
    }

    #[test]
    fn clipboard_files_and_passthrough_are_dropped() {
        for hostile in [
            "\x1b]52;c;aGk=\x07",
            "\x1b]052;c;?\x1b\\",
            "\x1b]1337;File=name=eA==:eA==\x07",
            "\x1b]5113;ac=send\x1b\\",
            "\x1bPtmux;\x1b\x1b]52;c;aGk=\x07\x1b\\",
            "\x1b_Gt=f;L2V0Yw==\x1b\\",
            "\x1b[21t\x1b[5i\x05",
            "\x1b[62;0\"p\x1b[2h\x1b[65535b",
        ] {
            assert_eq!(filtered(&format!("a{hostile}b")), "ab", "{hostile:?}");
        }
    }

    #[test]
    fn opting_in_lets_the_clipboard_be_set_but_never_read() {
        assert_eq!(
            Filter::new(Purpose::Live { clipboard: true }).pass(b"\x1b]52;c;aGk=\x07\x1b]52;c;?\x07"),
            b"\x1b]52;c;aGk=\x07"
        );
    }

    #[test]
    fn a_replay_keeps_text_and_colours_and_asks_the_terminal_nothing() {
        let asking = "\x1b[?1049h\x1b[2J\x1b[>0q\x1b[c\x1b[6n\x1b[?u\x1b[?4m\x1b[?2026$p\x1b[18t\x1b]11;?\x07\x1b[?1004h\x1bZ\x1bc\x05";
        let shown =
            Filter::new(Purpose::Replay).pass(format!("{asking}\x1b[31mWhich db?\x1b[m\x1b[5;1Hnext").as_bytes());
        assert_eq!(shown, b"\x1b[31mWhich db?\x1b[m\r\nnext");
    }

    #[test]
    fn only_what_was_left_switched_on_is_undone() {
        let mut filter = Filter::new(LIVE);
        filter.pass(b"\x1b[?2004h\x1b[?1049h\x1b[>1u\x1b[?25l\x1b[?1000;1006h\x1b[31m\x1b[?1006;2004l");
        assert_eq!(filter.modes.undo(), "\x1b[<1u\x1b[?1049l\x1b[?25h\x1b[?1000l\x1b[m");
        filter.pass(filter.reset().as_bytes());
        assert_eq!(filter.reset(), "");
    }

    /// An independent parser, standing in for the terminal.
    struct Terminal;

    impl vte::Perform for Terminal {
        fn osc_dispatch(&mut self, parameters: &[&[u8]], _: bool) {
            assert_eq!(parameters[0], b"0");
        }

        fn hook(&mut self, _: &vte::Params, _: &[u8], _: bool, _: char) {
            panic!("a device control string got through");
        }

        fn execute(&mut self, byte: u8) {
            assert!(byte < 0x20 && byte != ENQUIRY);
        }
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(5000))]
        #[test]
        fn no_mixture_or_split_smuggles_a_command(
            pieces in prop::collection::vec(prop::sample::select(vec![
                &b"\x1b"[..], b"]", b"\x1b]", b"52;c;", b"0;", b"\x07", b"\\", b"P", b"[", b"q", b"\x18", b"\n", b"\x05", b"\x7f",
                b"\xc2", b"\x9d", b"\x9c", b"\xe2\x80", b"(", b"%",
            ]), 0..14),
        ) {
            let mut filter = Filter::new(LIVE);
            let output: Vec<u8> = pieces.iter().flat_map(|piece| filter.pass(piece)).collect();
            prop_assert_eq!(&output, &Filter::new(LIVE).pass(&pieces.concat()));
            prop_assert_eq!(&output, &Filter::new(LIVE).pass(&output));
            vte::Parser::new().advance(&mut Terminal, &output);
        }
    }
}
