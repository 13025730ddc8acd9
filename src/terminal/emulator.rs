//! Drives the `vt100` emulator with filtered output, and reads its cells back.

use sbx_protocol::WindowSize;
use std::num::NonZeroU16;
use vt100::{Cell, Color};

/// Beyond this many rows or columns, a screen is modelled only in part.
const MAX_SIDE: u16 = 1000;

pub fn dimensions(size: WindowSize) -> (NonZeroU16, NonZeroU16) {
    // A wide character needs two columns, and a line that wraps needs two rows.
    let side = |length: u16| NonZeroU16::new(length.clamp(2, MAX_SIDE)).unwrap_or(NonZeroU16::MIN);
    (side(size.rows), side(size.columns))
}

/// Splits filtered output before each escape. So each piece starts with a whole sequence, or has none.
pub fn pieces(filtered: &[u8]) -> impl Iterator<Item = &[u8]> {
    filtered.chunk_by(|_, next| *next != 0x1b)
}

/// Feeds one of [`pieces`], in the spelling that the emulator knows.
pub fn feed(parser: &mut vt100::Parser<impl vt100::Callbacks>, piece: &[u8]) {
    const SYNONYMS: [(&[u8], &[u8]); 6] = [
        (b"\x1bD", b"\n"),
        (b"\x1bE", b"\r\n"),
        (b"\x1b[s", b"\x1b7"),
        (b"\x1b[u", b"\x1b8"),
        (b"\x1b[?1047h", b"\x1b[?47h\x1b[2J"),
        (b"\x1b[?1047l", b"\x1b[?47l"),
    ];
    match SYNONYMS.iter().find_map(|(unknown, known)| Some((known, piece.strip_prefix(*unknown)?))) {
        Some((known, rest)) => parser.process(&[known, rest].concat()),
        None => parser.process(piece),
    }
}

/// The text of each row.
pub fn lines(screen: &vt100::Screen) -> Vec<String> {
    Vec::from_iter(screen.rows(0, screen.size().1.get()).map(|row| row.trim_end().to_owned()))
}

fn style(cell: &Cell) -> String {
    let flags = [(cell.bold(), 1), (cell.dim(), 2), (cell.italic(), 3), (cell.underline(), 4), (cell.inverse(), 7)];
    let flags = String::from_iter(flags.iter().filter(|(is_on, _)| *is_on).map(|(_, code)| format!(";{code}")));
    let colour = |colour, base: u8| match colour {
        Color::Default => String::new(),
        Color::Idx(index @ ..8) => format!(";{}", base + index),
        Color::Idx(index @ ..16) => format!(";{}", base + 52 + index),
        Color::Idx(index) => format!(";{};5;{index}", base + 8),
        Color::Rgb(red, green, blue) => format!(";{};2;{red};{green};{blue}", base + 8),
    };
    format!("\x1b[0{flags}{}{}m", colour(cell.fgcolor(), 30), colour(cell.bgcolor(), 40))
}

/// Paints a row over the one that the cursor is in.
pub fn paint_row(screen: &vt100::Screen, row: u16) -> String {
    const PLAIN: &str = "\x1b[0m";
    let cells = (0..screen.size().1.get()).filter_map(|column| screen.cell(row, column));
    let mut cells = Vec::from_iter(cells.filter(|cell| !cell.is_wide_continuation()).map(|cell| (cell, style(cell))));
    while cells.pop_if(|(cell, style)| !cell.has_contents() && style == PLAIN).is_some() {}
    let mut output = format!("\r{PLAIN}\x1b[K");
    let mut current = PLAIN;
    for (cell, style) in &cells {
        if style != current {
            output += style;
            current = style;
        }
        output += if cell.has_contents() { cell.contents() } else { " " };
    }
    output + PLAIN
}
