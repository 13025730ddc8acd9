//! What sbx once stored, from `tests/data/formats/`.

use sbx_base::home::Home;
use std::path::{Path, PathBuf};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/formats");

/// A copy of them all, since some readers take locks or note the time.
pub struct Fixtures(tempfile::TempDir);

impl Fixtures {
    #[expect(clippy::new_without_default, reason = "it copies files")]
    pub fn new() -> Self {
        let copy = Self(tempfile::tempdir().unwrap());
        for entry in walkdir::WalkDir::new(FOLDER).min_depth(1).into_iter().map(Result::unwrap) {
            let target = copy.path(entry.path().strip_prefix(FOLDER).unwrap());
            if entry.file_type().is_dir() {
                std::fs::create_dir(target).unwrap();
            } else {
                std::fs::copy(entry.path(), target).unwrap();
            }
        }
        copy
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn home(&self) -> Home {
        Home {
            config: self.path("home"),
            state: self.path("home"),
            cache: self.path("cache"),
            user_home: None,
            may_use_keychain: false,
        }
    }
}
