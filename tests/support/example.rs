//! Runs a script of `examples/`, as it is.

use super::mock::Mock;
use super::rig::{self, Ran, Rig};
use serde_json::json;
use std::path::Path;

/// A script takes no flags, so its way to the mock goes in `config.toml`.
pub fn configure(rig: &Rig, mock: &Mock, settings: &str) {
    let routes = Vec::from_iter(mock.flags().split(' ').filter(|word| word.contains('=')).map(String::from));
    rig.write("../home/config.toml", &format!("add_host = {routes:?}\n{settings}"));
}

/// Runs it with this build of sbx on its `PATH`, and checks that it leaves no sandbox.
#[track_caller]
pub fn example(rig: &Rig, name: &str, arguments: &[&str], input: &str) -> Ran {
    let mut script = rig.program(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name).join("run.sh"));
    let folder = Path::new(rig::SBX).parent().unwrap();
    script.env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()));
    let ran = rig::finish(script.args(arguments), input.as_bytes());
    assert_eq!(rig.json("ls"), json!([]), "{ran:#?}");
    ran
}
