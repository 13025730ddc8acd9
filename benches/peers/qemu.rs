//! The QEMU that sbx uses, to run by itself.

use crate::process;
use crate::rig::{self, Rig};
use std::path::PathBuf;
use std::process::Command;

pub struct Qemu {
    /// Up to the first option that is about the machine.
    program: Vec<String>,
    folder: PathBuf,
    env: Vec<String>,
    options: Vec<String>,
    kernel: PathBuf,
    _rig: Rig,
}

/// QEMU, with KVM unless guests are emulated.
pub fn backend() -> &'static str {
    if rig::is_emulated() { "tcg" } else { "qemu" }
}

/// Splits a command line of sbx's before its first option about the machine.
pub fn split(mut words: Vec<String>) -> (Vec<String>, Vec<String>) {
    let options = words.split_off(words.iter().position(|word| word == "-nodefaults").unwrap());
    (words, options)
}

impl Qemu {
    /// As a sandbox runs it.
    pub fn find() -> Self {
        let rig = Rig::new();
        rig.line(&format!("run shell --cold --name box --backend {} -- -c true", backend())).ok();
        let pid = rig.pids("box")[1];
        let (program, options) = split(process::words(pid, "cmdline"));
        let folder = std::fs::read_link(format!("/proc/{pid}/cwd")).unwrap();
        let env = process::words(pid, "environ");
        rig.line("stop box").ok();
        Self { program, folder, env, options, kernel: rig.folder_of("box").join("image/kernel"), _rig: rig }
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program[0]);
        command.args(&self.program[1..]).current_dir(&self.folder).env_clear();
        command.envs(self.env.iter().filter_map(|entry| entry.split_once('=')));
        command
    }

    /// The same kernel and vCPUs with no device. It ends where the kernel looks for init.
    pub fn bare(&self) -> Command {
        let mut command = self.command();
        command
            .args("-nodefaults -no-reboot -display none -machine q35,hpet=off -m 512 -kernel".split(' '))
            .arg(&self.kernel);
        let is_kept = |pair: &&[String]| ["-accel", "-cpu", "-smp", "-append"].contains(&pair[0].as_str());
        command.args(self.options.windows(2).filter(is_kept).flatten());
        command
    }
}
