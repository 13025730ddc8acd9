//! Makes a new folder guest-only once it turns out to ignore itself, as a `.venv` or a `.mypy_cache` does.
//!
//! When such a folder is made, git does not ignore it yet, and it may be source, so it starts out shared. Its tool then
//! writes a `.gitignore` in it. Init moves it at the tool's next `mkdir` or `symlink`, while the tool waits; failing
//! that, when the command ends or after [`FRESH_FOR`].

use super::{contents, moves};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

/// A folder that ignores itself only later may have work in it, and stays shared.
const FRESH_FOR: Duration = Duration::from_secs(30);
/// So does one that is in use for this long.
const MAX_WAIT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const MAX_FOLDERS: usize = 64;

/// One thread has the list and makes the moves. The thread that answers intercepted calls starts it, so its own calls
/// are not intercepted.
static WORKER: OnceLock<mpsc::Sender<Message>> = OnceLock::new();
static IS_WAITING: AtomicBool = AtomicBool::new(false);

enum Message {
    Made(PathBuf),
    /// Looks at the folders above this path, or at all. The sender is dropped afterwards.
    Check(Option<PathBuf>, mpsc::Sender<()>),
}

struct Fresh {
    path: PathBuf,
    made: Instant,
}

pub fn is_waiting() -> bool {
    IS_WAITING.load(SeqCst)
}

/// Process `pid` has made a shared folder with a guest-only name.
pub fn note(pid: u32, path: &Path) {
    // What git checks out is tracked, whatever it says of itself.
    let is_git = fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"git\n");
    let Some(path) = moves::resolve(path).filter(|_| !is_git) else { return };
    let worker = WORKER.get_or_init(|| {
        let (sender, messages) = mpsc::channel();
        std::thread::spawn(move || work(&messages));
        sender
    });
    IS_WAITING.store(worker.send(Message::Made(path)).is_ok(), SeqCst);
}

/// A process waits to make `path`.
pub fn before_adding(path: &Path) {
    if is_waiting()
        && let Some(path) = moves::resolve(path)
    {
        check(Some(path));
    }
}

/// Before the host hears that a command has ended.
pub async fn settle() {
    if is_waiting()
        && let Err(error) = tokio::task::spawn_blocking(|| check(None)).await
    {
        tracing::warn!("cannot look at the new folders: {error}");
    }
}

fn check(path: Option<PathBuf>) {
    let (done, ended) = mpsc::channel();
    if WORKER.get().is_some_and(|worker| worker.send(Message::Check(path, done)).is_ok()) {
        // Nothing is ever sent: it returns when the worker drops its end.
        let _ = ended.recv();
    }
}

fn work(messages: &mpsc::Receiver<Message>) {
    let mut folders: Vec<Fresh> = Vec::new();
    loop {
        let message = messages.recv_timeout(if folders.is_empty() { Duration::MAX } else { POLL_INTERVAL });
        folders.retain(|folder| {
            let age = folder.made.elapsed();
            age < FRESH_FOR || (age < MAX_WAIT && contents::ignores_itself(&folder.path))
        });
        match message {
            Ok(Message::Made(path)) => {
                folders.retain(|folder| folder.path != path);
                if folders.len() < MAX_FOLDERS && !folders.iter().any(|folder| path.starts_with(&folder.path)) {
                    folders.push(Fresh { path, made: Instant::now() });
                }
            }
            Ok(Message::Check(path, _done)) => {
                let is_meant = |folder: &Fresh| path.as_ref().is_none_or(|path| path.starts_with(&folder.path));
                folders.retain(|folder| !(is_meant(folder) && try_to_move(&folder.path)));
            }
            Err(_) => folders.retain(|folder| folder.made.elapsed() < FRESH_FOR || !try_to_move(&folder.path)),
        }
        IS_WAITING.store(!folders.is_empty(), SeqCst);
    }
}

/// False if it is worth another try later.
fn try_to_move(folder: &Path) -> bool {
    // It may have been removed, or made anew as a guest-only one.
    if !folder.symlink_metadata().is_ok_and(|found| found.is_dir()) || !crate::shares::is_on_share(folder) {
        return true;
    }
    if !contents::ignores_itself(folder) || is_in_use(folder) {
        return false;
    }
    if let Err(error) = moves::take_into_guest(folder) {
        tracing::warn!("cannot make {} guest-only: {error}", folder.display());
    }
    true
}

/// Whether a process works in it, or has a file in it open. That one would be left with the deleted original.
fn is_in_use(folder: &Path) -> bool {
    let entries = |path: &Path| path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    // Init has each file open for a moment after it was closed.
    let is_program = |process: &PathBuf| !["1", "self", "thread-self"].iter().any(|name| process.ends_with(name));
    entries(Path::new("/proc")).filter(is_program).any(|process| {
        let mut links = entries(&process.join("fd")).chain([process.join("cwd")]);
        links.any(|link| link.read_link().is_ok_and(|target| target.starts_with(folder)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_in_use_while_a_file_in_it_is_open() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path().canonicalize().unwrap();
        assert!(!is_in_use(&folder));
        let _lock = fs::File::create(folder.join(".lock")).unwrap();
        assert!(is_in_use(&folder));
    }
}
