//! Splits a terminal's input into the user's keys, pasted text, and the terminal's own reports.
//!
//! A guest can make the terminal send reports, and choose numbers in them. So each is read to its end as one token, and
//! nothing inside it counts as a key.

use anyhow::Result;
use sbx_base::error::hinted;
use std::fmt;
use std::str::FromStr;

const ESC: u8 = 0x1b;
/// A longer sequence is cut there.
const MAX_SEQUENCE: usize = 4096;
const PASTE_BEGIN: &[u8] = b"\x1b[200~";
const PASTE_END: &[u8] = b"\x1b[201~";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Char(char),
    /// With the character in lower case.
    Ctrl(char),
    Escape,
    Tab,
    Enter,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meaning {
    Press(Key),
    /// Some keyboard protocols report a key that is held down or let go.
    RepeatOrRelease(Key),
    Paste,
    /// A reply to a query, or news of the mouse or the focus.
    Report,
}

#[derive(Debug, PartialEq)]
pub struct Token {
    pub meaning: Meaning,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Decoder {
    pending: Vec<u8>,
    is_pasting: bool,
}

impl Decoder {
    pub fn feed(&mut self, data: &[u8]) -> Vec<Token> {
        self.pending.extend(data);
        let mut tokens = Vec::new();
        let mut rest = &self.pending[..];
        while let Some((length, meaning)) = if self.is_pasting { pasted(rest) } else { first_token(rest) } {
            let (bytes, after) = rest.split_at(length);
            self.is_pasting = bytes == PASTE_BEGIN || (self.is_pasting && bytes != PASTE_END);
            tokens.push(Token { meaning, bytes: bytes.into() });
            rest = after;
        }
        self.pending = rest.into();
        tokens
    }

    /// Whether a token has begun. Only time tells if its rest will come.
    pub fn is_unfinished(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Whether that is the Escape key, unless more comes.
    pub fn has_lone_escape(&self) -> bool {
        self.pending == [ESC] && !self.is_pasting
    }

    /// Gives up waiting for the rest of a token.
    pub fn flush(&mut self) -> Token {
        let meaning = if self.has_lone_escape() { Meaning::Press(Key::Escape) } else { Meaning::Report };
        self.is_pasting = false;
        Token { meaning, bytes: std::mem::take(&mut self.pending) }
    }
}

fn pasted(input: &[u8]) -> Option<(usize, Meaning)> {
    if input.starts_with(PASTE_END) {
        return Some((PASTE_END.len(), Meaning::Paste));
    }
    if PASTE_END.starts_with(input) {
        return None;
    }
    let length = input.iter().skip(1).position(|byte| *byte == ESC).map_or(input.len(), |at| at + 1);
    Some((length, Meaning::Paste))
}

/// Its length and meaning, or `None` if it is not whole yet.
fn first_token(input: &[u8]) -> Option<(usize, Meaning)> {
    let press = |length, key| Some((length, Meaning::Press(key)));
    let token = match input {
        [] | [ESC] | [ESC, b'O'] => None,
        [ESC, b'[', ..] => control_sequence(input),
        [ESC, b']' | b'P' | b'_' | b'^' | b'X', ..] => string(input),
        [ESC, b'O', 0x20..0x7f, ..] => press(3, Key::Other),
        [ESC, 0x20..0x7f, ..] => press(2, Key::Other),
        [ESC, ..] => press(1, Key::Escape),
        [b'\t', ..] => press(1, Key::Tab),
        [b'\r' | b'\n', ..] => press(1, Key::Enter),
        [byte @ ..0x20, ..] => press(1, Key::Ctrl(char::from(byte | 0x40).to_ascii_lowercase())),
        [byte @ ..0x7f, ..] => press(1, Key::Char(char::from(*byte))),
        _ => press(1, Key::Other),
    };
    token.or((input.len() >= MAX_SEQUENCE).then_some((input.len(), Meaning::Report)))
}

/// No reply has a control character in it, so one ends the string: Alt-] starts like one, and is a key.
fn string(input: &[u8]) -> Option<(usize, Meaning)> {
    let end = 2 + input[2..].iter().position(|byte| *byte < 0x20)?;
    match input[end..] {
        [ESC] => None,
        [ESC, b'\\', ..] => Some((end + 2, Meaning::Report)),
        [0x07, ..] => Some((end + 1, Meaning::Report)),
        _ => Some((end, Meaning::Report)),
    }
}

fn control_sequence(input: &[u8]) -> Option<(usize, Meaning)> {
    let end = 2 + input[2..].iter().position(|byte| !(0x20..0x40).contains(byte))?;
    let parameters = str::from_utf8(&input[2..end]).unwrap_or_default();
    // Old mouse reports go on with raw bytes. Under one encoding, a character takes the place of each byte.
    let mouse = |count: usize| {
        let mut length = end + 1;
        for _ in 0..count {
            length += if matches!(input.get(length..)?, [0xc2..0xe0, 0x80..0xc0, ..]) { 2 } else { 1 };
        }
        (length <= input.len()).then_some((length, Meaning::Report))
    };
    let meaning = match (parameters, input[end]) {
        (_, ..0x20 | 0x7f..) => return Some((end, Meaning::Report)),
        ("", b'M') => return mouse(3),
        ("", b't') => return mouse(2),
        ("", b'T') => return mouse(6),
        ("200", b'~') => Meaning::Paste,
        _ if !parameters.bytes().all(|byte| matches!(byte, b'0'..=b';')) => Meaning::Report,
        (_, last) => encoded_key(parameters, last),
    };
    Some((end + 1, meaning))
}

/// Reads kitty's keyboard protocol, xterm's `modifyOtherKeys` and Windows Terminal's input mode.
fn encoded_key(parameters: &str, last: u8) -> Meaning {
    let field = |at: usize, part: usize| parameters.split(';').nth(at)?.split(':').nth(part)?.parse::<u32>().ok();
    let (key, is_press) = match last {
        b'u' => {
            // On a layout of another script, the key that is in the place of the US one counts.
            let code = field(0, 0).filter(|code| *code < 0x80).or(field(0, 2)).or(field(0, 0));
            (modified(code, field(1, 0)), field(1, 1).unwrap_or(1) == 1)
        }
        b'~' if field(0, 0) == Some(27) => (modified(field(2, 0), field(1, 0)), true),
        b'_' => {
            let byte = field(2, 0).and_then(|code| u8::try_from(code).ok()).filter(|byte| *byte != 0);
            let key = match byte.and_then(|byte| first_token(&[byte, 0])) {
                Some((_, Meaning::Press(key))) => key,
                _ => Key::Other,
            };
            (key, field(3, 0) == Some(1))
        }
        b'~' | b'A'..=b'H' | b'P' | b'Q' | b'S' | b'Z' => (Key::Other, field(1, 1).unwrap_or(1) == 1),
        _ => return Meaning::Report,
    };
    if is_press { Meaning::Press(key) } else { Meaning::RepeatOrRelease(key) }
}

fn modified(code: Option<u32>, modifiers: Option<u32>) -> Key {
    const CTRL: u32 = 4;
    const LOCKS: u32 = 64 | 128;
    match (code.and_then(char::from_u32), modifiers.unwrap_or(1).saturating_sub(1) & !LOCKS) {
        (Some('\x1b'), 0) => Key::Escape,
        (Some('\t'), 0) => Key::Tab,
        (Some('\r'), 0) => Key::Enter,
        (Some(character @ ' '..='~'), 0) => Key::Char(character),
        (Some(character @ ' '..='~'), CTRL) => Key::Ctrl(character.to_ascii_lowercase()),
        _ => Key::Other,
    }
}

/// The key that opens sbx's menu.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct EscapeKey(char);

impl EscapeKey {
    pub fn key(self) -> Key {
        Key::Ctrl(self.0)
    }
}

impl Default for EscapeKey {
    fn default() -> Self {
        Self(']')
    }
}

impl fmt::Display for EscapeKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ctrl-{}", self.0.to_ascii_uppercase())
    }
}

impl FromStr for EscapeKey {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.to_ascii_lowercase().replace(' ', "");
        let key = ["ctrl-", "ctrl+", "c-", "^"].iter().find_map(|prefix| lower.strip_prefix(prefix));
        let hint = "\"ctrl-]\", \"ctrl-\\\\\", or Ctrl with a letter other than c, g, h, i, j, m and z";
        match key.unwrap_or_default().as_bytes() {
            [b'c' | b'g' | b'h' | b'i' | b'j' | b'm' | b'z' | b'['] => {
                Err(hinted(format!("`{text}` has another meaning to a terminal"), hint))
            }
            [key @ (b'a'..=b'z' | b']' | b'\\')] => Ok(Self(char::from(*key))),
            _ => Err(hinted(format!("`{text}` is not a key that can open the menu"), hint)),
        }
    }
}

impl TryFrom<String> for EscapeKey {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().map_err(|error| sbx_base::error::with_hint(&error))
    }
}

#[cfg(test)]
mod tests;
