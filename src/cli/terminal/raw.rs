//! Changes to the terminal's line settings, which last as long as a value does.

use super::input::Keyboard;
use super::signals::Signals;
use anyhow::{Context, Result, bail};
use rustix::stdio::stdin;
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};
use std::io::Write;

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
        let _quiet = TermiosGuard::by(|settings| settings.local_modes.remove(LocalModes::ECHO))?;
        let mut keyboard = Keyboard::listen()?;
        write!(std::io::stderr(), "{prompt}")?;
        let line = tokio::select! {
            line = keyboard.next() => Some(line.unwrap_or_default()),
            _ = signals.ending() => None,
        };
        writeln!(std::io::stderr())?;
        let Some(line) = line else { bail!("interrupted; nothing was stored") };
        Ok(String::from_utf8_lossy(&line).into_owned())
    })
}
