//! Remembers what a guest has switched on in the terminal, so that it can be switched off again.

use std::collections::BTreeMap;

/// Private modes that a terminal starts with on: wrapping, key repeat and the cursor.
const ON_AT_FIRST: [u16; 3] = [7, 8, 25];
const ALTERNATE_SCREENS: [u16; 3] = [47, 1047, 1049];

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
}

#[derive(Default)]
pub struct Modes {
    /// How to undo each.
    changed: BTreeMap<Mode, String>,
    /// On the main and the alternate screen.
    keyboard_depth: [u16; 2],
}

impl Modes {
    fn set(&mut self, mode: Mode, is_changed: bool, undo: impl Into<String>) {
        if is_changed {
            self.changed.insert(mode, undo.into());
        } else {
            self.changed.remove(&mode);
        }
    }

    /// `sequence` follows `ESC [`, and is ASCII.
    pub fn control(&mut self, sequence: &str) {
        let (body, last) = sequence.split_at(sequence.len().saturating_sub(1));
        let (marker, parameters) = body.split_at(usize::from(body.starts_with(['?', '>', '<', '='])));
        let mut numbers = parameters.split(';').map(|number| number.trim_end().parse::<u16>().ok());
        match (marker, last) {
            ("?", "h" | "l") => {
                for number in numbers.flatten() {
                    self.private(number, last == "h");
                }
            }
            ("", "h" | "l") if parameters == "4" => self.set(Mode::Insert, last == "h", "\x1b[4l"),
            ("", "m") => self.set(Mode::Style, !matches!(parameters, "" | "0" | "00"), "\x1b[m"),
            ("", "r") => self.set(Mode::Margins, !parameters.is_empty(), "\x1b7\x1b[r\x1b8"),
            ("", "q") if parameters.ends_with(' ') => {
                self.set(Mode::CursorShape, numbers.any(|shape| shape > Some(0)), "\x1b[0 q")
            }
            (">", "m") => self.set(Mode::OtherKeys, numbers.nth(1).flatten() > Some(0), "\x1b[>4m"),
            ("=", "u") => self.set(Mode::KeyboardFlags, numbers.next().flatten() > Some(0), "\x1b[=0u"),
            (">" | "<", "u") => {
                let is_alternate = self.changed.keys().any(|mode| matches!(mode, Mode::Screen(_)));
                let depth = &mut self.keyboard_depth[usize::from(is_alternate)];
                *depth = if marker == ">" {
                    depth.saturating_add(1)
                } else {
                    depth.saturating_sub(numbers.next().flatten().unwrap_or(1))
                };
                let depth = *depth;
                self.set(
                    if is_alternate { Mode::AlternateKeyboard } else { Mode::Keyboard },
                    depth > 0,
                    format!("\x1b[<{depth}u"),
                );
            }
            _ => {}
        }
    }

    fn private(&mut self, number: u16, is_on: bool) {
        let was_on = ON_AT_FIRST.contains(&number);
        let mode = if ALTERNATE_SCREENS.contains(&number) { Mode::Screen(number) } else { Mode::Private(number) };
        self.set(mode, is_on != was_on, format!("\x1b[?{number}{}", if was_on { 'h' } else { 'l' }));
    }

    /// `sequence` follows `ESC`.
    pub fn escape(&mut self, sequence: &str) {
        match sequence {
            "c" => *self = Self::default(),
            "=" | ">" => self.set(Mode::Keypad, sequence == "=", "\x1b>"),
            _ if sequence.starts_with('(') => self.set(Mode::CharacterSet, sequence != "(B", "\x1b(B"),
            _ => {}
        }
    }

    pub fn shift(&mut self, is_out: bool) {
        self.set(Mode::Shifted, is_out, "\x0f");
    }

    pub fn link(&mut self, is_open: bool) {
        self.set(Mode::Link, is_open, "\x1b]8;;\x1b\\");
    }

    /// Empty if the guest tidied up after itself.
    pub fn undo(&self) -> String {
        self.changed.values().map(String::as_str).collect()
    }
}
