//! Guest-only folders. The file server shows an empty stub for each, on which a folder of the guest's own disk is mounted.
//!
//! A mount point cannot be made, removed or renamed as a folder can, so init intercepts those calls.

mod contents;
mod fresh;
mod moves;
mod stubs;

pub use fresh::settle;

use crate::seccomp_notify::{Call, Outcome};
use crate::shares::is_on_share;
use std::ffi::{CStr, CString};
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::{PoisonError, RwLock};

/// Globs in lower case.
static NAMES: RwLock<Vec<CString>> = RwLock::new(Vec::new());

pub async fn set_up(names: Vec<String>, paths: Vec<String>) -> anyhow::Result<()> {
    // No file's name has a NUL, so neither has a glob that could match one.
    let globs = names.into_iter().filter_map(|name| CString::new(name).ok());
    *NAMES.write().unwrap_or_else(PoisonError::into_inner) = globs.collect();
    if !paths.is_empty() {
        tokio::task::spawn_blocking(move || mount_all(&paths)).await?;
    }
    Ok(())
}

fn mount_all(paths: &[String]) {
    let _mounting = stubs::lock();
    for path in paths {
        if let Err(error) = stubs::mount(Path::new(path)) {
            tracing::warn!("cannot mount the guest-only folder {path}: {error}");
        }
    }
}

/// A call about any other path goes on untouched.
pub fn may_concern(path: &Path) -> bool {
    fresh::is_waiting() || has_matching_name(path) || stubs::has_mounted_name(path)
}

/// Whether `path` is named like a guest-only folder. The file server decides whether it is one.
fn has_matching_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let Ok(name) = CString::new(name) else { return false };
    NAMES.read().unwrap_or_else(PoisonError::into_inner).iter().any(|glob| matches_glob(glob, &name))
}

/// The host matches with git's `wildmatch`, which agrees with `fnmatch` on a single name.
#[allow(unsafe_code)]
fn matches_glob(glob: &CStr, name: &CStr) -> bool {
    // SAFETY: the call only reads the two strings.
    unsafe { libc::fnmatch(glob.as_ptr(), name.as_ptr(), 0) == 0 }
}

pub fn intercept(pid: u32, call: Call) -> Outcome {
    if let Call::Make(path, _) | Call::Symlink(path) = &call {
        fresh::before_adding(path);
    }
    let _mounting = stubs::lock();
    match call {
        Call::Make(path, mode) if has_matching_name(&path) && is_on_share(path.parent()?) => {
            let made = fs::DirBuilder::new().mode(mode).create(&path);
            let mounted = stubs::mount(&path);
            if made.is_ok() && matches!(mounted, Ok(false)) {
                fresh::note(pid, &path);
            }
            Some(mounted.and(made))
        }
        Call::Remove(path) if stubs::is_mounted(&path) => Some(stubs::remove(&path)),
        Call::Rename(from, to) => moves::rename(&from, &to, true),
        Call::RenameNoReplace(from, to) => moves::rename(&from, &to, false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn globs_have_gits_syntax() {
        let matching =
            [(c"*env", c".venv"), (c"build-?", c"build-1"), (c"[!a]out", c"bout"), (c"a\\*", c"a*"), (c"**", c"a")];
        for (glob, name) in matching {
            assert!(matches_glob(glob, name), "{glob:?}");
        }
        for (glob, name) in [(c"target", c"targets"), (c"[^a]out", c"aout"), (c"a\\*", c"ab")] {
            assert!(!matches_glob(glob, name), "{glob:?}");
        }
    }
}
