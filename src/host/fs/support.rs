//! The file systems that sbx refuses, with the reason and the next step.

use super::os;
use anyhow::Result;
use sbx_base::error::hinted;
use std::path::Path;

/// What sbx wants of a folder.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FolderUse {
    ReadOnlyShare,
    WritableShare,
    State,
    Cache,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only Linux has these"))]
pub(crate) enum Troublesome {
    Ecryptfs,
    /// As WSL shows it.
    WindowsDrive,
}

/// Fails if the file system that `path` is on, or would be made on, will not do.
pub fn check_file_system(path: &Path, wanted: FolderUse) -> Result<()> {
    let existing = path.ancestors().find(|path| path.exists());
    existing.and_then(os::troublesome).map_or(Ok(()), |found| judge(path, found, wanted))
}

fn judge(path: &Path, found: Troublesome, wanted: FolderUse) -> Result<()> {
    use {FolderUse::*, Troublesome::*};
    let path = path.display();
    let (what, variable) = if wanted == State { ("sandboxes", "SBX_HOME") } else { ("its cache", "SBX_CACHE_DIR") };
    Err(match (found, wanted) {
        (WindowsDrive, ReadOnlyShare) => return Ok(()),
        (WindowsDrive, WritableShare) => hinted(
            format!("cannot let a guest write to {path}: on a Windows drive, the guard and undo cannot be relied on"),
            "move the project into your Linux home folder, or add --clone; another folder can be shared with :ro",
        ),
        (WindowsDrive, State | Cache) => hinted(
            format!("sbx cannot keep {what} in {path}: a Windows drive lacks Linux's permissions and sparse files"),
            format!("set {variable} to a folder in your Linux home folder"),
        ),
        (Ecryptfs, ReadOnlyShare | WritableShare) => hinted(
            format!("cannot share {path}: on eCryptfs, the confined file server cannot list folders"),
            "move it out of the encrypted folder, or add --clone",
        ),
        (Ecryptfs, State | Cache) => hinted(
            format!(
                "sbx cannot keep {what} in {path}: eCryptfs has no sparse files, so each disk would take its full size"
            ),
            format!("set {variable} to a folder of yours outside the encrypted one"),
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::{FolderUse::*, Troublesome::*, *};

    #[test]
    fn only_a_read_only_share_may_be_on_a_windows_drive_and_nothing_on_ecryptfs() {
        let allows =
            |found| [ReadOnlyShare, WritableShare, State, Cache].map(|it| judge("/p".as_ref(), found, it).is_ok());
        assert_eq!([WindowsDrive, Ecryptfs].map(allows), [[true, false, false, false], [false; 4]]);
    }

    #[test]
    fn a_folder_that_is_yet_to_be_made_on_an_ordinary_file_system_will_do() {
        let folder = tempfile::tempdir().unwrap();
        assert!(check_file_system(&folder.path().join("not/yet"), State).is_ok());
    }
}
