//! Gives a test file systems of its own: a small one, or one of another kind.

use std::io::Write;
use std::path::Path;
use std::process::Command;

const FOLDER: &str = "SBX_TEST_MOUNTS";

/// Runs the test `name` again in a mount namespace, after the script `setup`. Only that run calls `test`.
///
/// Both get the same empty folder, which is also where temporary files go. The test runs as the same user as before.
pub fn with_mounts(name: &str, setup: &str, test: impl FnOnce(&Path)) {
    if let Some(folder) = std::env::var_os(FOLDER) {
        return test(Path::new(&folder));
    }
    let folder = tempfile::tempdir().unwrap();
    let user = rustix::process::geteuid().as_raw();
    let group = rustix::process::getegid().as_raw();
    let script = format!("(cd \"$0\"; {setup})\nexec unshare --map-user={user} --map-group={group} \"$@\"");
    let mut rerun = Command::new("unshare");
    rerun.args(["--map-root-user", "--mount", "sh", "-ec", &script]).arg(folder.path());
    rerun.arg(std::env::current_exe().unwrap()).args([name, "--nocapture"]);
    let output = rerun.env(FOLDER, folder.path()).env("TMPDIR", folder.path()).output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    // To the stream itself, so that what the inner run wrote past the harness's capture still shows.
    for line in err.lines().filter(|line| line.starts_with("RETRY in ")) {
        std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
    }
    println!("{out}{err}");
    assert!(out.contains("ok. 1 passed"), "{name} failed in its mount namespace, or names no single test");
}
