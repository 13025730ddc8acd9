//! Waits for processes to be gone, which need not be this one's children.

use std::time::{Duration, Instant};

pub const POLL: Duration = Duration::from_millis(2);

/// A zombie has ended, once its last thread has: until then it still holds its memory and its files.
pub fn has_ended(pid: u32) -> bool {
    let Ok(status) = std::fs::read_to_string(format!("/proc/{pid}/status")) else { return true };
    status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n")
}

/// Those that the main thread of `pid` has started. None, on a kernel that does not list them.
pub fn children_of(pid: u32) -> Vec<u32> {
    let listed = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    listed.split_whitespace().filter_map(|child| child.parse().ok()).collect()
}

/// False if `timeout` passes first.
pub fn wait_until(timeout: Duration, is_done: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !is_done() {
        if start.elapsed() > timeout {
            return false;
        }
        std::thread::sleep(POLL);
    }
    true
}

pub fn wait_for_all(pids: &[u32], timeout: Duration) -> bool {
    wait_until(timeout, || pids.iter().all(|&pid| has_ended(pid)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_has_ended_once_it_is_a_zombie_and_not_before() {
        let mut child = std::process::Command::new("sleep").arg("999").spawn().unwrap();
        assert!(!has_ended(child.id()));
        child.kill().unwrap();
        assert!(wait_for_all(&[child.id()], Duration::from_secs(300)));
        child.wait().unwrap();
    }
}
