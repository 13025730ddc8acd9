//! Opens a file by a path that cannot leave its folder.

use super::walk;
use rustix::fs::OFlags;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

/// What [`open_beneath`] does with a symbolic link at any step of the path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symlinks {
    Refuse,
    /// Follows a relative link that stays within the folder, and refuses any other.
    FollowWithin,
}

/// Opens `path` below `folder` for reading, even while somebody else changes the folder.
///
/// It does not wait for the writer of a FIFO. The result may be any type of file, so check that before reading.
pub fn open_beneath(folder: impl AsFd, path: impl AsRef<Path>, symlinks: Symlinks) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    #[cfg(target_os = "linux")]
    if !crate::is_portable() {
        return Ok(super::os::open_beneath(folder.as_fd(), path.as_ref(), flags, symlinks)?.into());
    }
    Ok(walk::open_beneath(folder.as_fd(), path.as_ref(), flags, symlinks)?.into())
}

/// Opens a folder, or a single file, as the root for [`FileRef::beneath`](super::FileRef::beneath).
///
/// `LOOP` if any step of `path` is a symbolic link. Read the result only through a [`FileRef`](super::FileRef).
pub fn open_root(path: &Path) -> rustix::io::Result<OwnedFd> {
    #[cfg(target_os = "linux")]
    if !crate::is_portable() {
        return super::os::open_root(path);
    }
    walk::open_root(path)
}

/// What to tell the user if [`open_root`] fails with `NOSYS`.
pub fn kernel_too_old() -> anyhow::Error {
    sbx_base::error::hinted("this kernel has no openat2", "Linux 5.6 or later")
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    /// A folder with a file, a link to it, and two links to a file beside the folder.
    fn folder() -> (tempfile::TempDir, File) {
        let top = tempfile::tempdir().unwrap();
        let inner = top.path().join("inner");
        std::fs::create_dir(&inner).unwrap();
        std::fs::write(inner.join("file"), "inside").unwrap();
        std::fs::write(top.path().join("other"), "outside").unwrap();
        symlink("file", inner.join("within")).unwrap();
        symlink("../other", inner.join("relative")).unwrap();
        symlink(top.path().join("other"), inner.join("absolute")).unwrap();
        (top, File::open(inner).unwrap())
    }

    #[test]
    fn no_path_leaves_the_folder() {
        let (_top, folder) = folder();
        for symlinks in [Symlinks::Refuse, Symlinks::FollowWithin] {
            assert!(open_beneath(&folder, "file", symlinks).is_ok());
            for path in ["../other", "relative", "absolute"] {
                assert!(open_beneath(&folder, path, symlinks).is_err(), "{path} with {symlinks:?}");
            }
        }
    }

    #[test]
    fn links_are_followed_through_folders_but_not_in_a_circle() {
        let (top, folder) = folder();
        std::fs::create_dir_all(top.path().join("inner/a/b")).unwrap();
        symlink("a/b/", top.path().join("inner/down")).unwrap();
        symlink("circle", top.path().join("inner/circle")).unwrap();
        let read = |path| open_beneath(&folder, path, Symlinks::FollowWithin).and_then(io::read_to_string).ok();
        let paths = ["down/../../within", "down/../../../other", "circle"];
        assert_eq!(paths.map(read), [Some("inside".into()), None, None]);
    }

    #[test]
    fn a_root_is_found_after_a_rename_and_not_after_its_deletion() {
        let top = tempfile::tempdir().unwrap();
        let [old, new] = ["old", "new"].map(|name| top.path().canonicalize().unwrap().join(name));
        std::fs::create_dir(&old).unwrap();
        let root = open_root(&old).unwrap();
        std::fs::rename(&old, &new).unwrap();
        assert_eq!(crate::fs::current_path(root.try_clone().unwrap()).as_ref(), Some(&new));
        std::fs::remove_dir(&new).unwrap();
        assert_eq!(crate::fs::current_path(root), None);
    }

    #[test]
    fn a_link_within_the_folder_is_followed_only_on_request() {
        let (_top, folder) = folder();
        assert!(open_beneath(&folder, "within", Symlinks::Refuse).is_err());
        let file = open_beneath(&folder, "within", Symlinks::FollowWithin).unwrap();
        assert_eq!(io::read_to_string(file).unwrap(), "inside");
    }
}
