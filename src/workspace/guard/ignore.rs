//! Whether git ignores a path.

use super::ScanContext;
use crate::rooted_dirs::RootedDirs;
use gix::glob::{pattern::Case, wildmatch::Mode};
use sbx_base::path_patterns::fold;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const MAX_FILE: u64 = 1 << 20;

/// The last pattern that matches decides.
fn verdict(text: &[u8], base: &Path, path: &Path, is_folder: bool) -> Option<bool> {
    let relative =
        path.strip_prefix(base).ok().filter(|relative| !relative.as_os_str().is_empty())?.as_os_str().as_bytes();
    let name_start = relative.iter().rposition(|byte| *byte == b'/').map(|slash| slash + 1);
    let patterns = gix::ignore::parse(text, false).map(|(pattern, ..)| pattern);
    let matching = patterns.filter(|pattern| {
        pattern.matches_repo_relative_path(
            relative.into(),
            name_start,
            Some(is_folder),
            Case::Sensitive,
            Mode::NO_MATCH_SLASH_LITERAL,
        )
    });
    matching.last().map(|pattern| !pattern.is_negative())
}

/// The folder in which the rules of this file apply, if it is one that has rules.
pub fn folder_ruled_by(file: &Path) -> Option<&Path> {
    match fold(file.file_name()?.as_bytes()).as_str() {
        ".gitignore" => file.parent(),
        "exclude" if file.parent()?.ends_with(".git/info") => file.ancestors().nth(3),
        _ => None,
    }
}

pub fn rules_in(folders: &RootedDirs, file: &Path) -> Vec<u8> {
    folders.read(file, MAX_FILE).unwrap_or_default()
}

pub fn is_ignored(folders: &RootedDirs, outside: &ScanContext, path: &Path, is_folder: bool) -> bool {
    is_ignored_by(folders, outside, path, is_folder, &|file| rules_in(folders, &file))
}

/// `read` gives what each file with rules has in it.
pub fn is_ignored_by(
    folders: &RootedDirs,
    outside: &ScanContext,
    path: &Path,
    is_folder: bool,
    read: &dyn Fn(PathBuf) -> Vec<u8>,
) -> bool {
    // From the weakest to the strongest.
    let mut sources: Vec<(&Path, Vec<u8>)> =
        outside.ignores.iter().map(|(base, text)| (&**base, text.clone().into_bytes())).collect();
    let above: Vec<&Path> = path.ancestors().skip(1).take_while(|base| folders.root_of(base).is_some()).collect();
    for base in above.iter().rev() {
        sources.extend([".git/info/exclude", ".gitignore"].map(|file| (*base, read(base.join(file)))));
    }
    // Python's tools put one inside, which ignores everything.
    if is_folder && read(path.join(".gitignore")).split(|byte| *byte == b'\n').any(|line| line.trim_ascii() == b"*") {
        return true;
    }
    // `node_modules/*` is as common as `node_modules/`, so a folder counts if what is put in it would.
    let file = if is_folder { path.join("anything") } else { path.to_owned() };
    file.ancestors()
        .take(above.len() + 1)
        .any(|step| sources.iter().rev().find_map(|(base, text)| verdict(text, base, step, step != file)) == Some(true))
}
