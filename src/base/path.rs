//! Paths as text, with no look at a file system.

use std::path::{Component, Path, PathBuf};

/// Resolves `.` and `..` by name alone.
pub fn normalise(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            plain.pop();
        } else {
            plain.push(part)
        }
    }
    plain
}

/// A path in an archive or a build context: relative to its top, which `..` cannot leave.
pub fn beneath_top(path: &str) -> String {
    normalise(&Path::new("/").join(path)).to_string_lossy().trim_start_matches('/').into()
}

#[test]
fn no_path_leaves_the_top() {
    assert_eq!(["./a//b/", "/a/c/../b", "../../a/./b", "a/.."].map(beneath_top), ["a/b", "a/b", "a/b", ""]);
}
