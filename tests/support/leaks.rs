//! Searches a sandbox from the host for secrets that it must never hold.

use super::mock::KEY;
use super::rig::Rig;
use rustix::fs::{SeekFrom, seek};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

pub const CANARY: &str = "canary-93b7d1e5f0a64c28-planted-in-the-guest";

/// Reads all of a sparse file that is not a hole.
pub fn holds(path: &Path, needle: &str) -> bool {
    let file = File::open(path).unwrap();
    let mut buffer = vec![0; 8 << 20];
    let mut end = 0;
    while let Ok(start) = seek(&file, SeekFrom::Data(end)) {
        end = seek(&file, SeekFrom::Hole(start)).unwrap();
        for offset in (start..end).step_by(buffer.len() - needle.len()) {
            let length = buffer.len().min((end - offset) as usize);
            file.read_exact_at(&mut buffer[..length], offset).unwrap();
            if memchr::memmem::find(&buffer[..length], needle.as_bytes()).is_some() {
                return true;
            }
        }
    }
    false
}

/// The guest's RAM is the largest memory file of its VM. On the portable path, it is in a file only once it is saved.
fn ram_of(rig: &Rig, vm: i32) -> std::path::PathBuf {
    if sbx_host::is_portable() {
        rig.line("snapshot save box searched").ok();
        return rig.root.join("home/snapshots/searched/memory/ram");
    }
    let descriptors = std::fs::read_dir(format!("/proc/{vm}/fd")).unwrap().map(|entry| entry.unwrap().path());
    let memory =
        descriptors.filter(|path| path.read_link().is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:")));
    memory.max_by_key(|path| path.metadata().unwrap().len()).unwrap()
}

/// Searches the sandbox `box` from the host, by a search that does find a canary.
pub fn check_never_held(rig: &Rig, secrets: &[&str]) {
    rig.sh(&format!("echo {CANARY} > ~/canary; sync")).ok();
    let [supervisor, vm, file_server] = rig.pids("box");
    let is_in = |path: &Path| secrets.iter().any(|secret| holds(path, secret));
    for place in [ram_of(rig, vm), rig.folder_of("box").join("disk.ext4")] {
        assert_eq!((holds(&place, CANARY), is_in(&place)), (true, false), "{}", place.display());
    }
    let stored = std::fs::read_dir(rig.folder_of("box")).unwrap().map(|entry| entry.unwrap().path());
    for path in stored.filter(|path| path.is_file() && !path.ends_with("disk.ext4")) {
        assert!(!is_in(&path), "{}", path.display());
    }
    for path in [supervisor, vm, file_server]
        .iter()
        .flat_map(|pid| ["cmdline", "environ"].map(|file| format!("/proc/{pid}/{file}")))
    {
        assert!(!String::from_utf8_lossy(&std::fs::read(&path).unwrap()).contains(KEY), "{path}");
    }
}

/// Searches a file, or a folder apart from its images.
pub fn is_anywhere_in(path: &Path, needle: &str) -> bool {
    match path.read_dir() {
        Ok(entries) => entries
            .flatten()
            .filter(|entry| entry.file_name() != "image")
            .any(|entry| is_anywhere_in(&entry.path(), needle)),
        Err(_) => path.is_file() && holds(path, needle),
    }
}
