//! Finds a QEMU, and runs it.

use anyhow::{Context, Result};
use sbx_base::arch::Arch;
use sbx_base::env::Env;
use sbx_base::error::hinted;
use sbx_host::confine::{Access, Launch};
use serde::{Deserialize, Serialize};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Older ones cannot save a guest that has virtio-fs.
const OLDEST: (u32, u32) = (8, 2);
/// Homebrew's, which a program that was not started from a shell lacks on its `PATH`.
const USUAL_FOLDERS: &[&str] = if cfg!(target_os = "macos") { &["/opt/homebrew/bin"] } else { &[] };

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Program {
    Installed {
        path: PathBuf,
        version: (u32, u32),
    },
    /// The folder into which Debian's was unpacked.
    Fetched(PathBuf),
}

fn name(guest: Arch) -> String {
    format!("qemu-system-{}", guest.machine())
}

impl Program {
    /// The first on `PATH`, if it is recent enough.
    pub fn installed(env: &Env, guest: Arch) -> Option<Self> {
        // A relative entry could lead into a workspace.
        let on_path = std::env::split_paths(env.non_empty("PATH").unwrap_or_default()).filter(|it| it.is_absolute());
        let mut folders = on_path.chain(USUAL_FOLDERS.iter().map(Into::into));
        let path = folders.find_map(|folder| folder.join(name(guest)).canonicalize().ok())?;
        let banner = Command::new(&path).arg("--version").env_clear().stdin(Stdio::null()).output().ok()?.stdout;
        let version = version(&String::from_utf8_lossy(&banner)).filter(|version| *version >= OLDEST)?;
        Some(Self::Installed { path, version })
    }

    /// Fails on a host that cannot run Debian's.
    pub fn check_fetchable() -> Result<()> {
        let lack = || hinted(format!("QEMU {}.{} or later is not installed", OLDEST.0, OLDEST.1), "brew install qemu");
        cfg!(target_os = "linux").then_some(()).ok_or_else(lack)
    }

    pub(super) fn version(&self) -> Option<(u32, u32)> {
        match self {
            Self::Installed { version, .. } => Some(*version),
            Self::Fetched(_) => None,
        }
    }

    pub(super) fn executable(&self, guest: Arch) -> PathBuf {
        match self {
            Self::Installed { path, .. } => path.clone(),
            Self::Fetched(root) => root.join("usr/bin").join(name(guest)),
        }
    }

    /// Lets the process load itself, and read its firmware.
    pub(super) fn grant(&self, launch: &mut Launch) {
        match self {
            Self::Fetched(root) => launch.grant_path(root, Access::Execute),
            Self::Installed { path, .. } => {
                launch.grant_path(path, Access::Execute);
                launch.grant_path("/etc/ld.so.cache", Access::Read);
                // Each of these keeps every library in a folder of its own.
                let homebrew = path.ancestors().find(|folder| folder.ends_with("Cellar"));
                let homebrew = homebrew.into_iter().flat_map(|cellar| [cellar.into(), cellar.with_file_name("opt")]);
                for store in ["/nix/store", "/gnu/store"].map(PathBuf::from).into_iter().chain(homebrew) {
                    launch.grant_path(store, Access::Execute);
                }
                for prefix in [Path::new("/"), Path::new("/usr"), Path::new("/usr/local")]
                    .into_iter()
                    .chain(path.ancestors().nth(2))
                {
                    for folder in ["lib", "lib64"] {
                        launch.grant_path(prefix.join(folder), Access::Execute);
                    }
                    for folder in ["share/qemu", "share/seabios", "share/qemu-firmware"] {
                        launch.grant_path(prefix.join(folder), Access::Read);
                    }
                }
            }
        }
    }

    pub(super) fn exec(&self, guest: Arch, arguments: &[String]) -> Result<()> {
        let mut command = match self {
            Self::Installed { path, .. } => Command::new(path),
            // Through its own loader, since the host's C library may be older. The paths are
            // relative because the loader would split the folder's name at a colon.
            Self::Fetched(root) => {
                let libraries = Arch::HOST.library_folder();
                let loader = match Arch::HOST {
                    Arch::Amd64 => "ld-linux-x86-64.so.2",
                    Arch::Arm64 => "ld-linux-aarch64.so.1",
                };
                let mut command = Command::new(root.join(&libraries).join(loader));
                command.current_dir(root).env("QEMU_MODULE_DIR", format!("{libraries}/qemu"));
                command.args(["--inhibit-cache", "--library-path", &libraries, &format!("usr/bin/{}", name(guest))]);
                command.args(["-L", "usr/share/qemu", "-L", "usr/share/seabios"]);
                command
            }
        };
        Err(command.args(arguments).exec()).context("cannot run QEMU")
    }
}

fn version(banner: &str) -> Option<(u32, u32)> {
    let mut numbers = banner.split_once("version ")?.1.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        assert!(version("QEMU emulator version 10.0.2 (Debian 1:10.0.2+ds-2)\n").unwrap() >= OLDEST);
        assert!(version("QEMU emulator version 7.2.19\n").unwrap() < OLDEST);
        assert_eq!(version("command not found"), None);
    }
}
