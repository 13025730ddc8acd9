//! Remembers what a guest has switched on in the terminal, so that it can be switched off, and on again.

use std::collections::BTreeMap;

/// Private modes that a terminal starts with on: wrapping, key repeat and the cursor.
const ON_AT_FIRST: [u16; 3] = [7, 8, 25];
const ALTERNATE_SCREENS: [u16; 3] = [47, 1047, 1049];
/// Terminals drop the oldest entry from a stack of keyboard modes at about this depth.
const MAX_KEYBOARD_DEPTH: usize = 16;
/// The longest command that is repeated.
const MAX_COMMAND: usize = 256;

/// In the order in which they are undone: each screen has its own stack of keyboard modes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Mode {
    AlternateKeyboard,
    Margins,
    Screen(u16),
    Keyboard,
    KeyboardFlags,
    OtherKeys,
    Private(u16),
    Insert,
    Keypad,
    CursorShape,
    CharacterSet,
    Shifted,
    Style,
    Link,
    /// By the number of the command that sets it.
    Colour(u8),
}

struct Change {
    redo: String,
    undo: String,
}

#[derive(Default)]
pub struct Modes {
    changed: BTreeMap<Mode, Change>,
    /// The flags that were pushed, on the main and the alternate screen.
    keyboard_stacks: [Vec<u16>; 2],
}

impl Modes {
    fn set(&mut self, mode: Mode, is_changed: bool, redo: impl Into<String>, undo: impl Into<String>) {
        if is_changed {
            self.changed.insert(mode, Change { redo: redo.into(), undo: undo.into() });
        } else {
            self.changed.remove(&mode);
        }
    }

    /// `sequence` follows `ESC [`, and is ASCII.
    pub fn control(&mut self, sequence: &str) {
        let (body, last) = sequence.split_at(sequence.len().saturating_sub(1));
        let (marker, parameters) = body.split_at(usize::from(body.starts_with(['?', '>', '<', '='])));
        let mut numbers = parameters.split(';').map(|number| number.trim_end().parse::<u16>().ok());
        let same = || format!("\x1b[{sequence}");
        match (marker, last) {
            ("?", "h" | "l") => {
                for number in numbers.flatten() {
                    self.private(number, last == "h");
                }
            }
            ("", "h" | "l") if numbers.any(|mode| mode == Some(4)) => {
                self.set(Mode::Insert, last == "h", "\x1b[4h", "\x1b[4l")
            }
            // The model of the screen knows the style in force.
            ("", "m") => self.set(Mode::Style, !matches!(parameters, "" | "0" | "00"), "", "\x1b[m"),
            ("", "r") => {
                self.set(Mode::Margins, !parameters.is_empty(), format!("\x1b7{}\x1b8", same()), "\x1b7\x1b[r\x1b8")
            }
            ("", "q") if parameters.ends_with(' ') => {
                self.set(Mode::CursorShape, numbers.any(|shape| shape > Some(0)), same(), "\x1b[0 q")
            }
            (">", "m") => self.set(Mode::OtherKeys, numbers.nth(1).flatten() > Some(0), same(), "\x1b[>4m"),
            ("=", "u") => self.set(Mode::KeyboardFlags, numbers.next().flatten() > Some(0), same(), "\x1b[=0u"),
            (">" | "<", "u") => self.keyboard(marker == ">", numbers.next().flatten()),
            _ => {}
        }
    }

    fn keyboard(&mut self, is_push: bool, number: Option<u16>) {
        let is_alternate = self.changed.keys().any(|mode| matches!(mode, Mode::Screen(_)));
        let stack = &mut self.keyboard_stacks[usize::from(is_alternate)];
        if is_push {
            stack.push(number.unwrap_or(0));
            stack.drain(..stack.len().saturating_sub(MAX_KEYBOARD_DEPTH));
        } else {
            stack.truncate(stack.len().saturating_sub(number.unwrap_or(1).into()));
        }
        let redo = String::from_iter(stack.iter().map(|flags| format!("\x1b[>{flags}u")));
        let depth = stack.len();
        let mode = if is_alternate { Mode::AlternateKeyboard } else { Mode::Keyboard };
        self.set(mode, depth > 0, redo, format!("\x1b[<{depth}u"));
    }

    fn private(&mut self, number: u16, is_on: bool) {
        let was_on = ON_AT_FIRST.contains(&number);
        let mode = if ALTERNATE_SCREENS.contains(&number) { Mode::Screen(number) } else { Mode::Private(number) };
        let switch = |is_on| format!("\x1b[?{number}{}", if is_on { 'h' } else { 'l' });
        self.set(mode, is_on != was_on, switch(is_on), switch(was_on));
    }

    /// `sequence` follows `ESC`.
    pub fn escape(&mut self, sequence: &str) {
        match sequence {
            "c" => *self = Self::default(),
            "=" | ">" => self.set(Mode::Keypad, sequence == "=", "\x1b=", "\x1b>"),
            _ if sequence.starts_with('(') => self.set(Mode::CharacterSet, sequence != "(B", "\x1b(0", "\x1b(B"),
            _ => {}
        }
    }

    pub fn shift(&mut self, is_out: bool) {
        self.set(Mode::Shifted, is_out, "\x0e", "\x0f");
    }

    /// `command` follows `ESC ]`.
    pub fn command(&mut self, command: &str) {
        let (number, rest) = command.split_once(';').unwrap_or((command, ""));
        let asks = rest.contains('?') || command.len() > MAX_COMMAND;
        let redo = if asks { String::new() } else { format!("\x1b]{command}\x07") };
        match number.parse::<u8>() {
            Ok(8) => {
                let is_open = rest.split_once(';').is_some_and(|(_, url)| !url.is_empty());
                self.set(Mode::Link, is_open, "", "\x1b]8;;\x1b\\");
            }
            Ok(4) if rest.split(';').skip(1).step_by(2).any(|colour| colour != "?") => {
                self.set(Mode::Colour(4), true, redo, "\x1b]104\x07")
            }
            // One command may go on to set the colours after its own.
            Ok(first @ 10..=12) => {
                for (number, _) in (first..=12).zip(rest.split(';')).filter(|(_, colour)| *colour != "?") {
                    self.set(Mode::Colour(number), true, &*redo, format!("\x1b]1{number}\x07"));
                }
            }
            Ok(number @ (104 | 110..=112)) if rest.is_empty() => self.set(Mode::Colour(number - 100), false, "", ""),
            _ => {}
        }
    }

    /// A terminal drops them when it is resized.
    pub fn forget_margins(&mut self) {
        self.changed.remove(&Mode::Margins);
    }

    /// Empty if the guest tidied up after itself.
    pub fn undo(&self) -> String {
        self.changed.values().map(|change| change.undo.as_str()).collect()
    }

    /// The reverse of [`Self::undo`], in two parts: what must come before the screen is painted, and what would disturb that.
    pub fn redo(&self) -> [String; 2] {
        let part = |is_first: bool| {
            let changes = self
                .changed
                .iter()
                .filter(move |(mode, _)| matches!(mode, Mode::Keyboard | Mode::Screen(_)) == is_first);
            changes.map(|(_, change)| change.redo.as_str())
        };
        [part(true).rev().collect(), part(false).collect()]
    }
}
