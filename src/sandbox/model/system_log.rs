//! `supervisor.log`: a supervisor's standard error, with its starts, its ends and how each of its children exited.

use crate::Sandbox;
use anyhow::{Context, Result};
use sbx_base::time::Timestamp;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// Past this, the log is cut to its last half of that.
const MAX_BYTES: u64 = 256 << 10;

/// Adds a line. Only for a supervisor.
pub fn log(message: impl Display) {
    let line = format!("{} {}\n", Timestamp::now(), sbx_base::text::printable(&message.to_string()));
    // There is nowhere else to say that the log cannot be written.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// In place, since the supervisor has it open for appending.
fn trim(path: &Path) -> io::Result<()> {
    let length = path.metadata()?.len();
    if length <= MAX_BYTES {
        return Ok(());
    }
    let file = File::options().read(true).write(true).open(path)?;
    let mut tail = vec![0; MAX_BYTES as usize / 2];
    file.read_exact_at(&mut tail, length - MAX_BYTES / 2)?;
    let first_line = memchr::memchr(b'\n', &tail).map_or(0, |end| end + 1);
    file.write_all_at(&tail[first_line..], 0)?;
    file.set_len((tail.len() - first_line) as u64)
}

impl Sandbox {
    pub fn system_log_path(&self) -> PathBuf {
        self.folder.join("supervisor.log")
    }

    pub(crate) fn open_system_log(&self) -> Result<File> {
        let path = self.system_log_path();
        let file = File::options().create(true).append(true).mode(0o600).open(&path);
        file.with_context(|| format!("cannot open {}", path.display()))
    }

    /// Only for its supervisor.
    pub(crate) fn trim_system_log(&self) {
        // A log that is gone needs no trimming, and a complaint would only lengthen one that cannot be trimmed.
        let _ = trim(&self.system_log_path());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_log_keeps_its_newest_whole_lines_and_its_writer() {
        let folder = tempfile::tempdir().unwrap();
        let sandbox = Sandbox { name: "box".parse().unwrap(), folder: folder.path().into() };
        let mut writer = sandbox.open_system_log().unwrap();
        writer.write_all(String::from_iter((0..50_000).map(|number| format!("line {number}\n"))).as_bytes()).unwrap();
        sandbox.trim_system_log();
        writer.write_all(b"after\n").unwrap();
        let text = std::fs::read_to_string(sandbox.system_log_path()).unwrap();
        assert!(text.len() as u64 <= MAX_BYTES && text.starts_with("line "));
        assert!(text.ends_with("\nline 49999\nafter\n"));
    }
}
