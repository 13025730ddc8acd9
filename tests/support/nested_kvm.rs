//! The lab: an emulated guest whose CPU has AMD-V, and which so has a real `/dev/kvm` of its own.
//!
//! It is an ordinary sandbox. The host's own `/dev/kvm` is never touched.

use super::rig::{self, Rig};
use std::path::Path;
use std::process::Command;

/// Under emulated AMD-V, a boot now and then stops for good with one vCPU waiting for the other.
/// It has been seen with QEMU as the VMM. This is what sbx then says.
pub const STALL: &str = "did not boot: the guest's init did not respond";

pub struct Lab {
    pub rig: Rig,
    _cache: tempfile::TempDir,
}

fn link_tree(from: &Path, to: &Path) {
    if from.is_symlink() || !from.is_dir() {
        return std::fs::hard_link(from, to).unwrap();
    }
    std::fs::create_dir(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        link_tree(&entry.path(), &to.join(entry.file_name()));
    }
}

impl Lab {
    /// It has no network, and of the cache only the base image and `entries`: `qemu`, or an agent.
    pub fn start(entries: &[&str]) -> Self {
        let mut rig = Rig::new();
        rig.env.push(("SBX_BACKEND", "tcg".into()));
        for agent in entries.iter().filter(|entry| **entry != "qemu") {
            rig::prepare(agent);
        }
        // sbx refuses to share its own cache.
        let cache = tempfile::tempdir_in(rig::cache().parent().unwrap()).unwrap();
        for entry in rig::cache().read_dir().unwrap().map(Result::unwrap) {
            if entry
                .file_name()
                .to_str()
                .unwrap()
                .split_once('-')
                .is_some_and(|(kind, _)| kind == "base" || entries.contains(&kind))
            {
                link_tree(&entry.path(), &cache.path().join(entry.file_name()));
            }
        }
        // The programs appear where they are here, since the tests know sbx by its path.
        let built = Path::new(rig::SBX).parent().unwrap().display();
        let shares = [format!("{}:/cache:ro", cache.path().display()), format!("{built}:{built}:ro")];
        rig.line("policy init deny-all").ok();
        rig.sbx(&["create", "shell", ".", &shares[0], &shares[1], "--name", "box", "--cpus", "2", "-m", "4g"]).ok();
        rig.sh("sudo modprobe kvm-amd; sudo chmod 666 /dev/kvm; ! command -v qemu-system-x86_64").ok();
        Self { rig, _cache: cache }
    }

    /// Runs a script in the lab, as its ordinary user. `sbx` there uses our VMM.
    pub fn sh(&self, script: &str) -> rig::Ran {
        let built = Path::new(rig::SBX).parent().unwrap().display();
        self.rig.sh(&format!("export PATH='{built}':$PATH SBX_CACHE_DIR=/cache SBX_BACKEND=kvm\n{script}"))
    }

    /// Runs this very program in the lab, as its ordinary user.
    pub fn run_self(&self, backend: &str, arguments: &[&str]) -> Command {
        let program = std::env::current_exe().unwrap();
        let backend = format!("SBX_TEST_BACKEND={backend}");
        self.rig.command(
            &[&["exec", "-e", "SBX_CACHE_DIR=/cache", "-e", &backend, "box", program.to_str().unwrap()], arguments]
                .concat(),
        )
    }
}
