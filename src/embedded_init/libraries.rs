//! Lists the shared libraries that this process has loaded.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The paths by which the loader opened this process's libraries, and its own. Each ends in the name that was asked for.
/// That is often a link, and only the loader knows it: on Fedora, `libgcc_s.so.1` leads to `libgcc_s-15-20250425.so.1`.
#[allow(unsafe_code)]
pub fn loaded() -> Vec<PathBuf> {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader describes one object, and passes on the vector below, which nothing else is using.
        let (name, paths) = unsafe { ((*object).dlpi_name, &mut *paths.cast::<Vec<PathBuf>>()) };
        if !name.is_null() {
            // SAFETY: it is a C string, which lasts for this call.
            let name = unsafe { CStr::from_ptr(name) }.to_bytes();
            // The executable has no name here, and the kernel's vDSO no path.
            if name.contains(&b'/') {
                paths.push(OsStr::from_bytes(name).into());
            }
        }
        0
    }
    let mut paths = Vec::new();
    // SAFETY: `note` takes the pointer for what it is, and does not keep it.
    unsafe { libc::dl_iterate_phdr(Some(note), std::ptr::from_mut::<Vec<PathBuf>>(&mut paths).cast()) };
    paths
}

#[cfg(all(test, not(target_feature = "crt-static")))]
mod tests {
    use super::*;
    use std::process::Command;

    const LIBRARY: &str = "libgcc_s.so.1";
    const IS_RERUN: &str = "SBX_TEST_LINKED_LIBRARY";

    /// The test runs itself again for each layout, since only a new process loads its libraries anew.
    #[test]
    fn a_library_behind_a_link_is_listed_under_the_name_that_is_asked_for() {
        let loaded = loaded().into_iter().find(|path| path.ends_with(LIBRARY)).unwrap();
        if std::env::var_os(IS_RERUN).is_some() {
            assert!(loaded.is_symlink());
            return;
        }
        // As Fedora names it, and as glibc named its own before 2.34.
        for file in ["libgcc_s-15-20250425.so.1", "libgcc_s-2.31.so"] {
            let folder = tempfile::tempdir().unwrap();
            std::fs::copy(&loaded, folder.path().join(file)).unwrap();
            std::os::unix::fs::symlink(file, folder.path().join(LIBRARY)).unwrap();
            let mut rerun = Command::new(std::env::current_exe().unwrap());
            rerun.arg("a_library_behind_a_link").env(IS_RERUN, "1").env("LD_LIBRARY_PATH", folder.path());
            let report = String::from_utf8(rerun.output().unwrap().stdout).unwrap();
            assert!(report.contains("ok. 1 passed"), "{file}: {report}");
        }
    }
}
