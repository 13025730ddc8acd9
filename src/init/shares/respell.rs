//! Carries out a rename that changes only the case of a name, on a share whose host ignores case.
//!
//! The guest's kernel finds one file under both names, and would report success without asking the host.

use super::is_on_share;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// It looks at no file.
pub fn differs_only_in_case(from: &Path, to: &Path) -> bool {
    let Some((old, new)) = from.file_name().zip(to.file_name()) else { return false };
    old != new && old.to_string_lossy().to_lowercase() == new.to_string_lossy().to_lowercase()
}

/// `None` leaves the call to the kernel.
pub fn respell(from: &Path, to: &Path) -> Option<io::Result<()>> {
    let folder = to.parent().filter(|folder| differs_only_in_case(from, to) && is_on_share(folder))?;
    let identity = |path: &Path| path.symlink_metadata().ok().map(|found| (found.dev(), found.ino()));
    let is_one_file = identity(from)? == identity(to)?;
    // Where case matters, the two may be hard links.
    let is_listed = folder.read_dir().ok()?.flatten().any(|entry| Some(&*entry.file_name()) == to.file_name());
    if !is_one_file || is_listed {
        return None;
    }
    let between = folder.join(format!(".sbx-renaming-{}", identity(from)?.1));
    let rename = || {
        rustix::fs::renameat_with(
            rustix::fs::CWD,
            from,
            rustix::fs::CWD,
            &between,
            rustix::fs::RenameFlags::NOREPLACE,
        )?;
        fs::rename(&between, to).or_else(|error| fs::rename(&between, from).and(Err(error)))
    };
    Some(rename())
}

#[test]
fn only_another_spelling_of_the_same_name_counts() {
    let differs = |from: &str, to: &str| differs_only_in_case(Path::new(from), Path::new(to));
    assert!(differs("/a/Readme", "/a/README") && differs("/a/café", "/a/CAFÉ"));
    assert!(!differs("/a/same", "/A/same") && !differs("/a/one", "/a/two") && !differs("/", "/a"));
}
