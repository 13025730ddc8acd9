//! A user's shell in tmux, which is the terminal emulator that shows what they would see.

use super::rig::{self, Rig};
use std::path::{Path, PathBuf};
use std::process::Command;

pub const PROMPT: &str = "host$";

pub struct Tmux {
    socket: PathBuf,
}

impl Tmux {
    /// With sbx on its `PATH`, in the rig's workspace.
    pub fn start(rig: &Rig) -> Self {
        let socket = tempfile::tempdir_in(&rig.root).unwrap().keep().join("tmux");
        let path = format!("{}:{}", Path::new(rig::SBX).parent().unwrap().display(), std::env::var("PATH").unwrap());
        let mut tmux = rig.program("tmux");
        tmux.env("PATH", path).env("LANG", "C.UTF-8").env_remove("TMUX").env("SHELL", "/bin/sh").arg("-S").arg(&socket);
        let shell = format!("PS1='{PROMPT} ' HISTFILE= exec bash --norc");
        let started = tmux.args(["-u", "-f", "/dev/null", "new", "-d", "-x", "100", "-y", "30", &shell]).status();
        assert!(started.expect("the tests need tmux").success());
        let terminal = Self { socket };
        terminal.expect(PROMPT);
        terminal
    }

    pub fn command(&self, arguments: &[&str]) -> String {
        let output = Command::new("tmux").args(["-u", "-S"]).arg(&self.socket).args(arguments).output().unwrap();
        String::from_utf8_lossy(&output.stdout).into()
    }

    /// A key by tmux's name for it, such as `C-z` or `Escape`.
    pub fn press(&self, key: &str) {
        self.command(&["send-keys", key]);
    }

    pub fn type_text(&self, text: &str) {
        self.command(&["send-keys", "-l", "--", text]);
    }

    pub fn enter(&self, line: &str) {
        self.type_text(line);
        self.press("Enter");
    }

    pub fn screen(&self) -> String {
        self.command(&["capture-pane", "-p"])
    }

    /// One of tmux's formats, such as `#{alternate_on}`.
    pub fn state(&self, format: &str) -> String {
        self.command(&["display", "-p", format]).trim_end().into()
    }

    /// All that a user would notice: the text, the cursor, and the modes.
    pub fn picture(&self) -> String {
        let flags =
            "#{cursor_x},#{cursor_y} #{cursor_flag} #{alternate_on} #{mouse_any_flag} #{mouse_sgr_flag} #{wrap_flag}";
        format!("{}{}", self.screen(), self.state(flags))
    }

    /// The picture, once it has stood still for two seconds.
    pub fn settled_picture(&self) -> String {
        let mut last = String::new();
        rig::eventually("the screen stands still", || {
            std::thread::sleep(std::time::Duration::from_secs(2));
            std::mem::replace(&mut last, self.picture()) == last
        });
        last
    }

    #[track_caller]
    fn wait_for(&self, what: &str, is_shown: impl Fn() -> bool) {
        let wait = std::panic::AssertUnwindSafe(|| rig::eventually(what, &is_shown));
        assert!(std::panic::catch_unwind(wait).is_ok(), "tmux never showed\n{what}\nbut\n{}", self.picture());
    }

    #[track_caller]
    pub fn expect(&self, text: &str) {
        self.wait_for(text, || self.screen().contains(text));
    }

    #[track_caller]
    pub fn expect_picture(&self, picture: &str) {
        self.wait_for(picture, || self.picture() == picture);
    }

    #[track_caller]
    pub fn expect_prompt(&self) {
        self.wait_for("the user's prompt", || self.screen().trim_end().ends_with(PROMPT));
    }

    #[track_caller]
    pub fn open_menu(&self) {
        self.press("C-]");
        self.expect("Esc back");
    }

    /// Presses a key in the menu, after the time that it takes to read `text` there.
    #[track_caller]
    pub fn choose(&self, text: &str, key: &str) {
        self.expect(text);
        std::thread::sleep(std::time::Duration::from_secs(1));
        self.press(key);
    }
}

impl Drop for Tmux {
    fn drop(&mut self) {
        rig::report_boot_retries(&rig::test_name(), &self.command(&["capture-pane", "-p", "-J", "-S", "-"]));
        self.command(&["kill-server"]);
    }
}
