//! Tells a tool's folder from source by what is in it, and copies that.

use super::stubs;
use rustix::io::Errno;
use sbx_protocol::AGENT_ID;
use std::fs::{self, File};
use std::io;
use std::path::Path;

/// A virtual environment has the second, and Cargo's `target` and most caches the first.
const MARKERS: [&str; 2] = ["CACHEDIR.TAG", "pyvenv.cfg"];

/// Whether its own `.gitignore` covers all of it. One with an exception is there to be committed.
pub fn ignores_itself(folder: &Path) -> bool {
    let file = folder.join(".gitignore");
    // Not a pipe, for which init would wait.
    let rules = file.is_file().then(|| fs::read_to_string(&file).ok()).flatten().unwrap_or_default();
    rules.lines().any(|line| line.trim() == "*") && !rules.lines().any(|line| line.starts_with('!'))
}

/// Whether a guest-only folder is surely a tool's. One called `target` or `venv` may be source that git ignores by mistake.
pub fn is_generated(folder: &Path) -> bool {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(['.', '_'])
        || name == "node_modules"
        || MARKERS.iter().any(|marker| folder.join(marker).exists())
        || ignores_itself(folder)
}

/// Copies what `to` lacks, or has an older version of.
pub fn copy_into(from: &Path, to: &Path) -> io::Result<()> {
    for entry in from.read_dir()? {
        let entry = entry?;
        let original = entry.metadata()?;
        let modified = original.modified()?;
        let copy = to.join(entry.file_name());
        let existing = copy.symlink_metadata().ok();
        if original.is_dir() {
            fs::create_dir_all(&copy)?;
            copy_into(&entry.path(), &copy)?;
        } else if existing.as_ref().is_some_and(|it| it.modified().is_ok_and(|time| time >= modified)) {
            continue;
        } else if original.is_symlink() {
            if existing.is_some() {
                fs::remove_file(&copy)?;
            }
            std::os::unix::fs::symlink(entry.path().read_link()?, &copy)?;
        } else if original.is_file() {
            fs::copy(entry.path(), &copy)?;
            File::open(&copy)?.set_modified(modified)?;
        } else {
            return Err(Errno::XDEV.into());
        }
        std::os::unix::fs::lchown(&copy, Some(AGENT_ID), Some(AGENT_ID))?;
    }
    Ok(())
}

/// With any guest-only folders in it.
pub fn remove_all(folder: &Path) -> io::Result<()> {
    for entry in folder.read_dir()?.collect::<io::Result<Vec<_>>>()? {
        if entry.file_type()?.is_dir() { remove_all(&entry.path()) } else { fs::remove_file(entry.path()) }?;
    }
    if stubs::is_mounted(folder) { stubs::remove(folder) } else { fs::remove_dir(folder) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_with_a_plain_name_is_a_tools_only_if_its_content_says_so() {
        for (name, file, text, expected) in [
            ("node_modules", "index.js", "", true),
            (".next", "trace", "", true),
            ("target", "CACHEDIR.TAG", "", true),
            ("venv", ".gitignore", "# Created by venv\n*\n", true),
            ("target", ".gitignore", "*\n!.gitignore\n", false),
            ("target", ".gitignore", "*.o\n", false),
            ("target", "mod.rs", "", false),
        ] {
            let root = tempfile::tempdir().unwrap();
            let folder = root.path().join(name);
            fs::create_dir(&folder).and_then(|()| fs::write(folder.join(file), text)).unwrap();
            assert_eq!(is_generated(&folder), expected, "{name} with {file}: {text}");
        }
    }
}
