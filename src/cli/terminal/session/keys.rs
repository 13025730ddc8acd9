//! Reads the user's terminal in raw mode, as keys, pastes and reports.

use crate::terminal::input::Keyboard;
use crate::terminal::raw::TermiosGuard;
use anyhow::Result;
use sbx_terminal::keys::{Decoder, Token};
use std::time::Duration;
use tokio::time::{Instant, sleep_until};

/// An escape that nothing follows within this time is the Escape key.
const ESCAPE_TIMEOUT: Duration = Duration::from_millis(30);

/// The fields are dropped in this order: stop reading, then restore and flush.
pub struct Keys {
    keyboard: Keyboard,
    decoder: Decoder,
    last_read: Instant,
    _raw_mode: TermiosGuard,
}

impl Keys {
    pub fn take() -> Result<Self> {
        let _raw_mode = TermiosGuard::raw()?;
        let last_read = Instant::now();
        Ok(Self { keyboard: Keyboard::listen()?, decoder: Decoder::default(), last_read, _raw_mode })
    }

    /// `None` if the terminal has gone. With `is_strict`, no delay makes keys out of the rest of a report.
    pub async fn next(&mut self, is_strict: bool) -> Option<Vec<Token>> {
        let times_out = if is_strict { self.decoder.has_lone_escape() } else { self.decoder.is_unfinished() };
        tokio::select! {
            biased;
            data = self.keyboard.next() => {
                self.last_read = Instant::now();
                Some(self.decoder.feed(&data?))
            }
            () = sleep_until(self.last_read + ESCAPE_TIMEOUT), if times_out => Some(vec![self.decoder.flush()]),
        }
    }
}
