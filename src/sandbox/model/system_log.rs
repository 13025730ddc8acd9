//! `supervisor.log`, which `sbx logs --system` prints. It is the supervisor's standard error, where `tracing` writes.

use super::sandbox::Sandbox;
use anyhow::{Context as _, Result};
use sbx_base::time::Timestamp;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

/// Past this, the log is cut to its last half of that.
const MAX_BYTES: u64 = 256 << 10;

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

pub(crate) fn open(sandbox: &Sandbox) -> Result<File> {
    let path = sandbox.system_log_path();
    let file = File::options().create(true).append(true).mode(0o600).open(&path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

/// For a command that knows something which the supervisor could not log.
pub(crate) fn append(sandbox: &Sandbox, message: &str) {
    let line = format!("{} WARN  sbx: {message}\n", Timestamp::now());
    if let Err(error) = open(sandbox).and_then(|mut log| Ok(log.write_all(line.as_bytes())?)) {
        tracing::warn!("{message}, and that cannot be logged: {error}");
    }
}

/// Only for its supervisor.
pub(crate) fn trim_log(sandbox: &Sandbox) {
    // A log that is gone needs no trimming, and a complaint would only lengthen one that cannot be trimmed.
    let _ = trim(&sandbox.system_log_path());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_log_keeps_its_newest_whole_lines_and_its_writer() {
        let folder = tempfile::tempdir().unwrap();
        let sandbox = Sandbox { name: "box".parse().unwrap(), folder: folder.path().into() };
        let mut writer = open(&sandbox).unwrap();
        writer.write_all(String::from_iter((0..50_000).map(|number| format!("line {number}\n"))).as_bytes()).unwrap();
        trim_log(&sandbox);
        writer.write_all(b"after\n").unwrap();
        let text = std::fs::read_to_string(sandbox.system_log_path()).unwrap();
        assert!(text.len() as u64 <= MAX_BYTES && text.starts_with("line "));
        assert!(text.ends_with("\nline 49999\nafter\n"));
    }
}
