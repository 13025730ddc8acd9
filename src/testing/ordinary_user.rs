//! Root passes every check of a file's mode, so a suite that runs as root hides faults.

use std::fs::Permissions;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;

const ADVICE: &str = "run the tests through `cargo test` or .cargo/runner.sh, or as an ordinary user";

#[test]
fn the_suite_is_not_root() {
    assert!(!rustix::process::geteuid().is_root(), "{ADVICE}");
}

#[test]
fn the_mode_of_a_file_binds_the_suite() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert!(std::fs::read(&file).is_ok());
    std::fs::set_permissions(&file, Permissions::from_mode(0o000)).unwrap();
    assert_eq!(std::fs::read(&file).map_err(|error| error.kind()), Err(ErrorKind::PermissionDenied), "{ADVICE}");
}
