//! Whether git ignores a folder.

use super::Outside;
use crate::workspace::folders::Folders;
use gix::glob::{pattern::Case, wildmatch::Mode};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const MAX_FILE: u64 = 1 << 20;

/// The last pattern that matches decides.
fn verdict(text: &[u8], base: &Path, folder: &Path) -> Option<bool> {
    let relative =
        folder.strip_prefix(base).ok().filter(|relative| !relative.as_os_str().is_empty())?.as_os_str().as_bytes();
    let name_start = relative.iter().rposition(|byte| *byte == b'/').map(|slash| slash + 1);
    let patterns = gix::ignore::parse(text, false).map(|(pattern, ..)| pattern);
    let matching = patterns.filter(|pattern| {
        pattern.matches_repo_relative_path(
            relative.into(),
            name_start,
            Some(true),
            Case::Sensitive,
            Mode::NO_MATCH_SLASH_LITERAL,
        )
    });
    matching.last().map(|pattern| !pattern.is_negative())
}

pub fn is_ignored(folders: &Folders, outside: &Outside, folder: &Path) -> bool {
    let read = |path: &Path| folders.read(path, MAX_FILE).unwrap_or_default();
    // From the weakest to the strongest.
    let mut sources: Vec<(&Path, Vec<u8>)> =
        outside.ignores.iter().map(|(base, text)| (&**base, text.clone().into_bytes())).collect();
    let above: Vec<&Path> = folder.ancestors().skip(1).take_while(|base| folders.root_of(base).is_some()).collect();
    sources.extend(
        above
            .iter()
            .rev()
            .flat_map(|base| [".git/info/exclude", ".gitignore"].map(|file| (*base, read(&base.join(file))))),
    );
    // Python's tools put one inside, which ignores everything.
    let ignores_itself =
        read(&folder.join(".gitignore")).split(|byte| *byte == b'\n').any(|line| line.trim_ascii() == b"*");
    // `node_modules/*` is as common as `node_modules/`, so a folder counts if what is put in it would.
    let inside = folder.join("anything");
    ignores_itself
        || inside
            .ancestors()
            .take(above.len() + 1)
            .any(|step| sources.iter().rev().find_map(|(base, text)| verdict(text, base, step)) == Some(true))
}
