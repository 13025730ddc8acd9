//! sbx's own lines over a program's screen, and the terminal's bell and notification.

use sbx_base::env::Env;
use sbx_base::text::printable;
use sbx_terminal::Screen;
use unicode_width::UnicodeWidthChar;

/// Cuts text into rows of at most this many columns, after a space where there is one. Nothing in them can move the cursor.
pub fn wrap(text: &str, columns: u16) -> Vec<String> {
    let mut rows = vec![String::new()];
    let width = |text: &str| text.chars().filter_map(UnicodeWidthChar::width).sum::<usize>();
    let mut used = 0;
    for word in printable(text).replace(['\n', '\t'], " ").split_inclusive(' ') {
        let fits_alone = width(word.trim_end()) <= columns.into();
        let mut is_full = fits_alone && used + width(word.trim_end()) > columns.into();
        for character in word.chars() {
            let width = character.width().unwrap_or(0);
            is_full |= used + width > columns.into();
            if is_full && character == ' ' {
                continue;
            }
            if std::mem::take(&mut is_full) {
                rows.push(String::new());
                used = 0;
            }
            rows.last_mut().into_iter().for_each(|row| row.push(character));
            used += width;
        }
    }
    rows
}

/// A row in reverse video, across the whole width.
pub fn bar(text: &str, columns: u16) -> String {
    format!("\r\x1b[0;7m{}\r{text}\x1b[m", " ".repeat(columns.into()))
}

/// Covers some rows of a screen, and knows how to uncover them as long as the program has drawn nothing meanwhile.
pub struct Banner {
    pub draw: String,
    pub erase: String,
}

impl Banner {
    /// A full-screen program loses its top rows. Of the main screen, only the rows around the cursor are known.
    pub fn over(screen: &Screen, messages: &[String]) -> Self {
        let size = screen.size();
        let mut rows = Vec::from_iter(messages.iter().flat_map(|text| wrap(&format!("sbx: {text}"), size.columns)));
        let cursor = screen.cursor_row();
        let places = if screen.is_full_screen() {
            rows.truncate((size.rows / 2).into());
            Vec::from_iter((0..rows.len() as u16).map(|row| (row, format!("\x1b[{}H", row + 1))))
        } else if cursor > 0 && screen.lines().get(usize::from(cursor)).is_some_and(|line| !line.is_empty()) {
            vec![(cursor - 1, "\x1b[A".into())]
        } else {
            vec![(cursor, String::new())]
        };
        // Saving the cursor also saves the style and the character set.
        let around = |rows: String| format!("\x1b7\x1b(B{rows}\x1b8");
        let covered = || places.iter().zip(&rows);
        Self {
            draw: around(covered().map(|((_, go), text)| format!("{go}{}", bar(text, size.columns))).collect()),
            erase: around(covered().map(|((row, go), _)| format!("{go}{}", screen.paint_row(*row))).collect()),
        }
    }
}

/// Rings the bell, and asks for a desktop notification in the dialect that this terminal speaks.
pub fn alert(env: &Env, text: &str) -> String {
    let text = wrap(text, 200).swap_remove(0).replace(';', ",");
    let is = |variable, names: &[&str]| env.var(variable).is_some_and(|value| names.contains(&value.as_str()));
    if is("TERM", &["xterm-kitty"]) {
        format!("\x07\x1b]99;;sbx: {text}\x1b\\")
    } else if is("TERM_PROGRAM", &["iTerm.app"]) || is("LC_TERMINAL", &["iTerm2"]) {
        format!("\x07\x1b]9;sbx: {text}\x1b\\")
    } else {
        format!("\x07\x1b]777;notify;sbx;{text}\x1b\\")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sbx_protocol::WindowSize;

    #[test]
    fn text_is_wrapped_whole_and_as_text() {
        assert_eq!(wrap("ab cd efghijklm 漢漢漢", 5), ["ab cd", "efghi", "jklm ", "漢漢", "漢"]);
        assert_eq!(wrap("a\x1b[2J\r\nb", 20), ["a\u{fffd}[2J b"]);
    }

    #[test]
    fn a_banner_leaves_no_trace() {
        let size = WindowSize { rows: 6, columns: 20 };
        for (before, output) in
            [("old\r\n", "$ curl\r\n"), ("old\r\n", "one\r\n\x1b[31m$ ls"), ("", "\x1b[?1049ha\r\nb\r\nc")]
        {
            let [mut model, mut terminal] = [(); 2].map(|()| Screen::new(size, 0, false));
            model.feed(output.as_bytes());
            terminal.feed(format!("{before}{output}").as_bytes());
            let untouched = terminal.redraw();
            let banner = Banner::over(&model, &["a.test waits for you to answer".into()]);
            terminal.feed(banner.draw.as_bytes());
            assert!(terminal.lines().iter().any(|line| line.starts_with("sbx: a.test")), "{output:?}");
            terminal.feed(banner.erase.as_bytes());
            assert_eq!(terminal.redraw(), untouched);
        }
    }
}
