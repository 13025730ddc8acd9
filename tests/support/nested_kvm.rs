//! The lab: an emulated guest whose CPU has AMD-V or arm64's EL2, and which so has a real `/dev/kvm` of its own.
//!
//! It is an ordinary sandbox. The host's own `/dev/kvm` is never touched.

use super::private_cache::private_cache;
use super::rig::{self, Rig};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Under emulated AMD-V, a boot now and then stops for good with one vCPU waiting for the other.
/// It has been seen with QEMU as the VMM. This is what sbx then says.
pub const STALL: &str = "did not boot: the guest's init did not respond";

pub struct Lab {
    pub rig: Rig,
    /// This very test program, built for the lab's architecture.
    pub program: PathBuf,
    _cache: tempfile::TempDir,
}

/// Cargo puts sbx above the folder of a test program.
fn folder_of_sbx(program: &Path) -> &str {
    program.ancestors().nth(2).unwrap().to_str().unwrap()
}

fn program_for_the_lab() -> PathBuf {
    let machine = if rig::arch() == "arm64" { "aarch64" } else { "x86_64" };
    match std::env::var_os("SBX_LAB_PROGRAM") {
        Some(prebuilt) => Path::new(&prebuilt).canonicalize().unwrap(),
        None if machine == std::env::consts::ARCH => std::env::current_exe().unwrap(),
        None => cross_build(&format!("{machine}-unknown-linux-musl")),
    }
}

/// Builds sbx too, with the init that `SBX_INIT` names.
fn cross_build(target: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut cargo = Command::new(root.join("packaging/cross.sh"));
    cargo.current_dir(root).args([target, "test", "--no-run", "--test", env!("CARGO_CRATE_NAME")]);
    // Not `rig::finish`, which has a time limit.
    let built = cargo.arg("--message-format=json-render-diagnostics").output().unwrap();
    assert!(built.status.success(), "cannot build for {target}:\n{}", String::from_utf8_lossy(&built.stderr));
    let mut messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter::<Value>().map(Result::unwrap);
    let program = messages.find(|message| message["target"]["kind"][0] == "test").expect("cargo built a test program");
    program["executable"].as_str().unwrap().into()
}

impl Lab {
    /// It has no network, and of the cache only the base image and `entries`: `qemu`, or an agent.
    pub fn start(entries: &[&str]) -> Self {
        let program = program_for_the_lab();
        let mut rig = Rig::new();
        rig.env.extend([("SBX_BACKEND", "tcg".into()), ("SBX_TEST_NESTED", "1".into())]);
        for agent in entries.iter().filter(|entry| **entry != "qemu") {
            rig::prepare(agent);
        }
        // sbx refuses to share its own cache.
        let cache = private_cache(entries);
        // The programs appear where they are here, since the tests know sbx by its path.
        let built = folder_of_sbx(&program);
        let shares = [format!("{}:/cache:ro", cache.path().display()), format!("{built}:{built}:ro")];
        rig.line("policy init deny-all").ok();
        let create = ["create", "shell", ".", &shares[0], &shares[1], "--name", "box", "--cpus", "2", "-m", "4g"];
        if rig::arch() == "arm64" {
            // A guest that runs at EL2 has no timer once QEMU has restored it. Its kernel has KVM built in.
            let mut cold = rig.command(&[&create[..], &["--cold"]].concat());
            rig::expecting_boot_retry(|| rig::finish_within(rig::LONG_TIMEOUT, &mut cold, b"").ok());
        } else {
            rig.sbx(&create).ok();
            rig.sh("sudo modprobe kvm-amd").ok();
        }
        rig.sh("sudo chmod 666 /dev/kvm; ! command -v qemu-system-$(uname -m)").ok();
        Self { rig, program, _cache: cache }
    }

    /// Runs a script in the lab, as its ordinary user. `sbx` there uses our VMM.
    pub fn sh(&self, script: &str) -> rig::Ran {
        let built = folder_of_sbx(&self.program);
        self.rig.sh(&format!("export PATH='{built}':$PATH SBX_CACHE_DIR=/cache SBX_BACKEND=kvm\n{script}"))
    }

    /// Runs this very program in the lab, as its ordinary user.
    pub fn run_self(&self, backend: &str, arguments: &[&str]) -> Command {
        let program = self.program.to_str().unwrap();
        let backend = format!("SBX_TEST_BACKEND={backend}");
        self.rig.command(&[&["exec", "-e", "SBX_CACHE_DIR=/cache", "-e", &backend, "box", program], arguments].concat())
    }
}
