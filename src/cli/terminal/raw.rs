//! Changes to the terminal's line settings, which last as long as a value does.

use super::input::Keyboard;
use super::signals::Signals;
use anyhow::{Context, Result, bail};
use rustix::stdio::stdin;
use rustix::termios::{LocalModes, OptionalActions, SpecialCodeIndex, Termios, tcgetattr, tcsetattr};
use std::io::Write;
use std::ops::ControlFlow;

const CONTROL_D: u8 = 0x04;
const BACKSPACE: u8 = 0x08;
const CONTROL_U: u8 = 0x15;
const CONTROL_W: u8 = 0x17;
const DELETE: u8 = 0x7f;

pub struct TermiosGuard(Termios);

impl TermiosGuard {
    fn by(change: impl FnOnce(&mut Termios)) -> Result<Self> {
        let before = tcgetattr(stdin()).context("cannot read the terminal's settings")?;
        let mut after = before.clone();
        change(&mut after);
        tcsetattr(stdin(), OptionalActions::Drain, &after).context("cannot change the terminal's settings")?;
        Ok(Self(before))
    }

    pub fn raw() -> Result<Self> {
        Self::by(Termios::make_raw)
    }
}

impl Drop for TermiosGuard {
    /// Unread input is dropped: it was meant for the guest, or is the terminal's response to it,
    /// and the user's shell would run it.
    fn drop(&mut self) {
        if let Err(error) = tcsetattr(stdin(), OptionalActions::Flush, &self.0) {
            tracing::warn!("cannot restore the terminal's settings: {error}");
        }
    }
}

/// One line, without echo.
pub fn read_hidden(prompt: &str) -> Result<String> {
    sbx_base::runtime::block_on(async {
        let mut signals = Signals::catch()?;
        // The terminal's own line editor holds 1 KiB on macOS and 4 KiB on Linux, and a token can be longer.
        let _quiet = TermiosGuard::by(|settings| {
            settings.local_modes.remove(LocalModes::ECHO | LocalModes::ICANON);
            settings.special_codes[SpecialCodeIndex::VMIN] = 1;
            settings.special_codes[SpecialCodeIndex::VTIME] = 0;
        })?;
        let mut keyboard = Keyboard::listen()?;
        write!(std::io::stderr(), "{prompt}")?;
        let typing = async {
            let mut line = Vec::new();
            while keyboard.next().await.is_some_and(|keys| edit_line(&mut line, &keys).is_continue()) {}
            line
        };
        let line = tokio::select! {
            line = typing => Some(line),
            _ = signals.ending() => None,
        };
        writeln!(std::io::stderr())?;
        let Some(line) = line else { bail!("interrupted; nothing was stored") };
        Ok(String::from_utf8_lossy(&line).into_owned())
    })
}

/// Breaks at the end of the line.
fn edit_line(line: &mut Vec<u8>, keys: &[u8]) -> ControlFlow<()> {
    for &key in keys {
        match key {
            b'\n' | b'\r' | CONTROL_D => return ControlFlow::Break(()),
            // A character may have several bytes.
            BACKSPACE | DELETE => while line.pop().is_some_and(|byte| byte & 0xc0 == 0x80) {},
            CONTROL_W => {
                line.truncate(line.trim_ascii_end().iter().rposition(|&byte| byte == b' ').map_or(0, |at| at + 1))
            }
            CONTROL_U => line.clear(),
            _ => line.push(key),
        }
    }
    ControlFlow::Continue(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hidden_line_is_edited_as_the_terminal_would() {
        for (keys, left) in
            [("ab\x7fc\nrest", "ac"), ("\x08aé\x08\r", "a"), ("ab\x15c\x04", "c"), ("a bc \x17\n", "a ")]
        {
            let mut line = Vec::new();
            assert!(edit_line(&mut line, keys.as_bytes()).is_break());
            assert_eq!(line, left.as_bytes(), "{keys:?}");
        }
        assert!(edit_line(&mut Vec::new(), &[b'k'; 8192]).is_continue());
    }
}
