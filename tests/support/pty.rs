//! Runs a command on a pseudo-terminal, as a user's terminal would.

use super::rig;
use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

pub struct Pty {
    pub child: Child,
    keyboard: File,
    /// The side that programs have.
    pub device: File,
    screen: Arc<Mutex<Vec<u8>>>,
}

/// Returns the process, the terminal's side and the program's side.
#[allow(unsafe_code)]
pub fn spawn(mut command: Command) -> (Child, File, File) {
    #[cfg(target_os = "linux")]
    let keyboard = File::from(pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap());
    #[cfg(not(target_os = "linux"))]
    let keyboard = File::from(pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap());
    rustix::io::fcntl_setfd(&keyboard, rustix::io::FdFlags::CLOEXEC).unwrap();
    pty::grantpt(&keyboard).and(pty::unlockpt(&keyboard)).unwrap();
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let path = pty::ptsname(&keyboard, Vec::new()).unwrap();
    let device = File::from(rustix::fs::open(path, flags, Mode::empty()).unwrap());
    termios::tcsetwinsize(&device, Winsize { ws_row: 30, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    let lead = || {
        // A terminal's program gets these even if the tests were started ignoring them, as under `nohup`.
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
            // SAFETY: no handler is installed.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        Ok(rustix::process::setsid().and_then(|_| rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()))?)
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(lead) };
    let end = || device.try_clone().unwrap();
    let child = command.env("TERM", "xterm-256color").stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
    (child, keyboard, device)
}

impl Pty {
    pub fn start(command: Command) -> Self {
        let (child, keyboard, device) = spawn(command);
        let screen = Arc::new(Mutex::new(Vec::new()));
        let mut output = keyboard.try_clone().unwrap();
        let shown = screen.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut buffer) {
                shown.lock().unwrap().extend(&buffer[..count]);
            }
        });
        Self { child, keyboard, device, screen }
    }

    pub fn press(&self, keys: &str) {
        (&self.keyboard).write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        termios::tcsetwinsize(&self.keyboard, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
    }

    pub fn screen(&self) -> String {
        String::from_utf8_lossy(&self.screen.lock().unwrap()).into_owned()
    }

    #[track_caller]
    pub fn expect(&self, text: &str) {
        let wait = || rig::eventually(text, || self.screen().contains(text));
        let is_shown = std::panic::catch_unwind(std::panic::AssertUnwindSafe(wait)).is_ok();
        assert!(is_shown, "the terminal never showed {text:?}, but {:?}", self.screen());
    }

    pub fn is_cooked(&self) -> bool {
        termios::tcgetattr(&self.device)
            .unwrap()
            .local_modes
            .contains(termios::LocalModes::ICANON | termios::LocalModes::ECHO)
    }
}

impl Drop for Pty {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the terminal shows: {:?}", self.screen());
        }
        rig::report_boot_retries(&rig::test_name(), &self.screen());
        // It may have ended already.
        let _ = (self.child.kill(), self.child.wait());
    }
}
