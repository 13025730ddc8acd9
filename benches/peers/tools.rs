//! Installs the peers from their registries, once, under `target/tmp`.

use crate::rig::{self, Rig};
use std::path::{Path, PathBuf};
use std::process::Command;

/// Runs `script` in a folder of this name, unless that has succeeded before.
fn install(name: &str, script: impl FnOnce(&Path)) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("peers").join(name);
    if !folder.join("installed").exists() {
        eprintln!("installing {name}");
        std::fs::create_dir_all(&folder).unwrap();
        script(&folder);
        std::fs::write(folder.join("installed"), "").unwrap();
    }
    folder
}

fn on_host(folder: &Path, script: &str) {
    rig::finish(Command::new("sh").args(["-ec", script]).current_dir(folder), b"").ok();
}

/// The first number with a dot in what `--version` prints.
pub fn version(program: &Path) -> String {
    let banner = rig::finish(Command::new(program).arg("--version"), b"").ok();
    let is_version = |word: &&str| word.contains('.') && word.starts_with(|c: char| c.is_ascii_digit());
    banner.split_whitespace().find(is_version).unwrap_or_default().into()
}

pub fn mitmdump() -> PathBuf {
    install("mitmproxy", |folder| on_host(folder, "python3 -m venv .; bin/pip install mitmproxy")).join("bin/mitmdump")
}

pub fn srt() -> PathBuf {
    let script = "echo {} > package.json; npm install --ignore-scripts @anthropic-ai/sandbox-runtime";
    install("srt", |folder| on_host(folder, script)).join("node_modules/.bin/srt")
}

/// A folder with Debian's virtiofsd, and the programs that srt needs. They bring their libraries, so any host runs them.
pub fn from_debian() -> PathBuf {
    let programs = ["/usr/libexec/virtiofsd", "/usr/bin/bwrap", "/usr/bin/socat", "/usr/bin/rg"];
    install("debian", |folder| {
        let rig = Rig::new();
        let all = programs.join(" ");
        rig.line("create shell --name box").ok();
        rig.sh("sudo apt-get update; sudo apt-get install -y --no-install-recommends virtiofsd bubblewrap socat").ok();
        rig.sh(&format!("mkdir real; cp -L {all} $(ldd {all} | grep -o '/[^ ]*\\.so[^ ]*' | sort -u) real")).ok();
        rig.host(&format!("cp -r real '{}'", folder.display()));
        for name in programs.map(|path| path.rsplit('/').next().unwrap()) {
            let real = format!("'{}'", folder.join("real").display());
            let script =
                format!("#!/bin/sh\nexec {real}/ld-linux-x86-64.so.2 --library-path {real} {real}/{name} \"$@\"\n");
            std::fs::write(folder.join(name), script).unwrap();
            on_host(folder, &format!("chmod +x {name}"));
        }
    })
}
