//! Finds a project's lock files.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::parse::reader;
use crate::PackageName;

const MAX_FILE: u64 = 64 << 20;
const MAX_DEPTH: usize = 5;
const MAX_ENTRIES: usize = 500_000;
/// Their lock files are those of other people's packages.
const NOT_SEARCHED: [&str; 6] = ["node_modules", "target", "vendor", "venv", "site-packages", "__pycache__"];

/// Each lock file in `folder` or near its top, with its names. A guest may swap one for a link or a pipe meanwhile.
pub fn search(folder: &Path) -> Vec<(PathBuf, Vec<PackageName>)> {
    let is_searched = |entry: &walkdir::DirEntry| {
        entry.depth() == 0
            || entry.file_name().to_str().is_some_and(|name| !name.starts_with('.') && !NOT_SEARCHED.contains(&name))
    };
    let read = |entry: walkdir::DirEntry| {
        let reader = reader(entry.path())?;
        let mut bytes = Vec::new();
        let file = std::fs::File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(entry.path())
            .ok()?;
        file.take(MAX_FILE).read_to_end(&mut bytes).ok()?;
        // PowerShell writes `pip freeze` in UTF-16.
        Some((entry.into_path(), reader(&sbx_base::text::decode_lossy(&bytes))))
    };
    let entries = walkdir::WalkDir::new(folder).max_depth(MAX_DEPTH).into_iter().filter_entry(is_searched);
    entries.take(MAX_ENTRIES).flatten().filter(|entry| entry.file_type().is_file()).filter_map(read).collect()
}
