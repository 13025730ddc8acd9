//! Writes the log of a detached job: its output and the changes of its terminal's size, as frames.

use crate::model::sandbox::Sandbox;
use sbx_protocol::WindowSize;
use sbx_protocol::frame::Frame;
use std::fs::File;
use std::io::{self, Write};

/// Past it, a log starts anew and the one before is dropped. So between one and two times as much is kept.
const MAX_LOG: u64 = 32 << 20;

/// Each file begins with `size`. A full disk loses output, and does not hold the job up.
pub fn append(sandbox: &Sandbox, job: u32, frame: &Frame, size: Option<WindowSize>) {
    if let Err(error) = try_append(sandbox, job, frame, size) {
        tracing::warn!("some output of job {job} is lost: {error}");
    }
}

fn try_append(sandbox: &Sandbox, job: u32, frame: &Frame, size: Option<WindowSize>) -> io::Result<()> {
    let [older, newer] = sandbox.job_logs(job);
    if newer.metadata().is_ok_and(|found| found.len() > MAX_LOG) {
        std::fs::rename(&newer, older)?;
    }
    let mut log = File::options().create(true).append(true).open(newer)?;
    let length = log.metadata()?.len();
    let first = size.filter(|_| length == 0).map(|size| Frame::Resize(size).encode());
    let written = log.write_all(&[first.unwrap_or_default(), frame.encode()].concat());
    if written.is_err() {
        // Half a frame would make the rest of the log unreadable.
        log.set_len(length)?;
    }
    written
}
