//! Finds how the host spells a name, where its file system takes several spellings for one, as APFS does.

use crate::identity::Identity;
use crate::rooted_dirs::RootedDirs;
use sbx_base::path_patterns::fold;
use sbx_host::fs::FileRef;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// Short names, and other forms of Unicode, are aliases even where letter case counts.
pub fn is_plain(name: &[u8]) -> bool {
    name.is_ascii() && !name.contains(&b'~')
}

pub fn in_other_case(name: &[u8]) -> Vec<u8> {
    name.iter().map(|byte| if byte.is_ascii_alphabetic() { byte ^ 0x20 } else { *byte }).collect()
}

/// The host's spelling of `given`, if it can tell that without a listing.
pub fn stored_name(folder: &FileRef, given: &[u8]) -> Option<Vec<u8>> {
    // Of a file with several links, it may give another's.
    folder.stored_name(given).filter(|name| name == given || fold(name) == fold(given))
}

/// Which of a folder's `names` is the one that `given` led to, which was to `file`.
pub fn find_among<'a>(
    folder: &FileRef,
    names: impl Iterator<Item = &'a Vec<u8>> + Clone,
    given: &[u8],
    file: Identity,
) -> Option<&'a Vec<u8>> {
    let folded = fold(given);
    let alike = names.clone().filter(|name| fold(name) == folded);
    alike.chain(names).find(|name| folder.metadata_at(&name[..]).is_ok_and(|found| Identity::of(&found) == file))
}

impl RootedDirs {
    /// `path` as the host spells it. `None` if nothing is there.
    pub fn spelling_of(&self, path: &Path) -> Option<PathBuf> {
        let mut spelled = self.root_of(path)?.0.clone();
        for given in path.strip_prefix(&spelled).ok()? {
            let name = self.spelling_in(&spelled, given.as_bytes())?;
            spelled.push(OsStr::from_bytes(&name));
        }
        Some(spelled)
    }

    fn spelling_in(&self, path: &Path, given: &[u8]) -> Option<Vec<u8>> {
        let folder = self.open(path).ok()?;
        let other = in_other_case(given);
        if is_plain(given) && (other == given || folder.metadata_at(&other[..]).is_err()) {
            return Some(given.into());
        }
        stored_name(&folder, given).or_else(|| {
            let file = Identity::of(&folder.metadata_at(given).ok()?);
            let names = Vec::from_iter(self.list(path).ok()?.into_iter().map(|(name, _)| name.into_vec()));
            let exact = names.iter().find(|name| *name == given);
            exact.or_else(|| find_among(&folder, names.iter(), given, file)).cloned()
        })
    }
}
