//! Lets a signal, or a freeze, reach a program that waits for a lock on a share.
//!
//! The virtio-fs driver cannot cancel a request. When a signal comes, its thread only goes from interruptible to
//! uninterruptible sleep. So init looks out for that, and tells the file server, which ends the wait.

use rustix::fs::{Gid, Mode, OFlags};
use sbx_protocol::group_for_signal;
use std::collections::HashMap;
use std::fs;
use std::sync::LazyLock;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(100);

/// A thread that has begun a call that may wait for a lock.
pub struct Wait {
    pub thread: u32,
    pub call: i64,
    pub descriptor: i32,
}

pub fn watch(wait: Wait) {
    static WAITS: LazyLock<Sender<Wait>> = LazyLock::new(|| {
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || follow(&receiver));
        sender
    });
    // The receiving thread never ends.
    let _ = WAITS.send(wait);
}

fn follow(new: &Receiver<Wait>) {
    while let Ok(first) = new.recv() {
        let mut waits = HashMap::from([(first.thread, first)]);
        while !waits.is_empty() {
            std::thread::sleep(INTERVAL);
            waits.extend(new.try_iter().map(|wait| (wait.thread, wait)));
            waits.retain(|_, wait| wait.check().is_some());
        }
    }
}

impl Wait {
    /// `None` once the call is over.
    fn check(&self) -> Option<()> {
        let read = |name: &str| fs::read_to_string(format!("/proc/{}/{name}", self.thread)).ok();
        let doing = read("syscall")?;
        let call = doing.split_whitespace().next()?;
        if call != "running" && call.parse() != Ok(self.call) {
            return None;
        }
        if read("status")?.lines().any(|line| line.starts_with("State:\tD")) {
            self.report_signal()?;
        }
        Some(())
    }

    /// The file server finds the thread in the group id of a `statfs`, which any other file system handles as usual.
    fn report_signal(&self) -> Option<()> {
        let path = format!("/proc/{}/fd/{}", self.thread, self.descriptor);
        let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        rustix::thread::set_thread_gid(Gid::from_raw(group_for_signal(self.thread))).ok()?;
        // Only the request matters, and not its result.
        let _ = rustix::fs::fstatfs(file);
        rustix::thread::set_thread_gid(Gid::ROOT).ok()
    }
}
