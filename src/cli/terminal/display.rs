//! The user's screen while a program in a guest has it. sbx borrows it for a banner or the menu, and puts it right afterwards.

use super::banner::Banner;
use super::output::write_all;
use sbx_protocol::WindowSize;
use sbx_terminal::Screen;
use std::io;

/// With bracketed paste, so that pasted text is not taken for keys.
const ENTER_MENU: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l\x1b[?2004h";
const LEAVE_MENU: &str = "\x1b[m\x1b[?2004l\x1b[?7h\x1b[?25h\x1b[?1049l";

#[derive(PartialEq)]
enum Owner {
    Guest,
    Menu,
    /// The user's shell, or a command of sbx's.
    Host,
}

/// Each change is queued, and [`Self::flush`] writes them at once.
pub struct Display {
    screen: Screen,
    owner: Owner,
    messages: Vec<String>,
    /// What removes the banner that is on the screen.
    erase_banner: Option<String>,
    queued: Vec<u8>,
}

impl Display {
    pub fn new(size: WindowSize, clipboard: bool) -> Self {
        let screen = Screen::new(size, 0, clipboard);
        Self { screen, owner: Owner::Guest, messages: Vec::new(), erase_banner: None, queued: Vec::new() }
    }

    pub fn screen(&self) -> &Screen {
        &self.screen
    }

    pub fn queue(&mut self, text: &str) {
        self.queued.extend(text.bytes());
    }

    /// On another thread, so that a terminal that is slow does not keep signals waiting.
    pub async fn flush(&mut self) -> io::Result<()> {
        let data = std::mem::take(&mut self.queued);
        if data.is_empty() {
            return Ok(());
        }
        let write = move || {
            sbx_host::scheduling::prefer_low_latency();
            write_all(rustix::stdio::stdout(), &data)
        };
        tokio::task::spawn_blocking(write).await?
    }

    fn erase_banner(&mut self) {
        self.queued.extend(self.erase_banner.take().unwrap_or_default().bytes());
    }

    /// Unless `is_urgent`, it waits while the program has a use for the saved cursor.
    pub fn draw_banner(&mut self, is_urgent: bool) {
        let is_due = self.owner == Owner::Guest && self.erase_banner.is_none() && !self.messages.is_empty();
        if is_due && (is_urgent || !self.screen.has_saved_cursor()) {
            let Banner { draw, erase } = Banner::over(&self.screen, &self.messages);
            self.queue(&draw);
            self.erase_banner = Some(erase);
        }
    }

    pub fn set_banner(&mut self, messages: Vec<String>) {
        if messages != self.messages {
            self.erase_banner();
            self.messages = messages;
        }
        self.draw_banner(false);
    }

    pub fn show_output(&mut self, data: &[u8]) {
        self.erase_banner();
        self.queued.extend(self.screen.feed(data).output);
    }

    pub fn resize(&mut self, size: WindowSize) {
        self.erase_banner();
        self.screen.resize(size);
    }

    /// Returns the terminal to its usual modes.
    pub fn give_back(&mut self) {
        self.erase_banner();
        match std::mem::replace(&mut self.owner, Owner::Host) {
            Owner::Guest => self.queue(&self.screen.leave()),
            Owner::Menu => self.queue(LEAVE_MENU),
            Owner::Host => {}
        }
    }

    /// Like [`Self::give_back`], and goes to a fresh line below all that the program has drawn.
    pub fn step_aside(&mut self) {
        self.give_back();
        let rows_used = self.screen.lines().iter().rposition(|line| !line.is_empty()).map_or(0, |last| last + 1);
        if !self.screen.is_full_screen() {
            self.queue(&"\r\n".repeat(rows_used.saturating_sub(self.screen.cursor_row().into())));
        }
    }

    pub fn lend_to_menu(&mut self) {
        self.give_back();
        self.owner = Owner::Menu;
        self.queue(ENTER_MENU);
    }

    /// After the menu, or after the host has had the terminal.
    pub fn return_to_guest(&mut self) {
        let drawing = match std::mem::replace(&mut self.owner, Owner::Guest) {
            Owner::Guest => return,
            Owner::Menu => format!("{LEAVE_MENU}{}", self.screen.come_back()),
            Owner::Host => self.screen.redraw(),
        };
        self.queue(&drawing);
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        self.give_back();
        // A terminal that has gone needs no resetting.
        let _ = write_all(rustix::stdio::stdout(), &self.queued);
    }
}
