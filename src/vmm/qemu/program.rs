//! Finds a QEMU, and runs it.

use anyhow::{Context, Result};
use sbx_base::env::Env;
use sbx_host::confine::{Access, Launch};
use serde::{Deserialize, Serialize};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const NAME: &str = "qemu-system-x86_64";
/// Older ones cannot save a guest that has virtio-fs.
const OLDEST: (u32, u32) = (8, 2);
const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Program {
    Installed(PathBuf),
    /// The folder into which Debian's was unpacked.
    Fetched(PathBuf),
}

impl Program {
    /// The first on `PATH`, if it is recent enough.
    pub fn installed(env: &Env) -> Option<Self> {
        // A relative entry could lead into a workspace.
        let folders: Vec<_> =
            std::env::split_paths(env.non_empty("PATH")?).filter(|folder| folder.is_absolute()).collect();
        let path = folders.iter().find_map(|folder| folder.join(NAME).canonicalize().ok())?;
        let banner = Command::new(&path).arg("--version").env_clear().stdin(Stdio::null()).output().ok()?.stdout;
        (version(&String::from_utf8_lossy(&banner))? >= OLDEST).then_some(Self::Installed(path))
    }

    pub(super) fn executable(&self) -> PathBuf {
        match self {
            Self::Installed(path) => path.clone(),
            Self::Fetched(root) => root.join("usr/bin").join(NAME),
        }
    }

    /// Lets the process load itself, and read its firmware.
    pub(super) fn grant(&self, launch: &mut Launch) {
        match self {
            Self::Fetched(root) => launch.grant_path(root, Access::Execute),
            Self::Installed(path) => {
                launch.grant_path(path, Access::Execute);
                launch.grant_path("/etc/ld.so.cache", Access::Read);
                for store in ["/nix/store", "/gnu/store"] {
                    launch.grant_path(store, Access::Execute);
                }
                for prefix in [Path::new("/"), Path::new("/usr"), Path::new("/usr/local")]
                    .into_iter()
                    .chain(path.ancestors().nth(2))
                {
                    for folder in ["lib", "lib64"] {
                        launch.grant_path(prefix.join(folder), Access::Execute);
                    }
                    for folder in ["share/qemu", "share/seabios"] {
                        launch.grant_path(prefix.join(folder), Access::Read);
                    }
                }
            }
        }
    }

    pub(super) fn exec(&self, arguments: &[String]) -> Result<()> {
        let mut command = match self {
            Self::Installed(path) => Command::new(path),
            // Through its own loader, since the host's C library may be older. The paths are
            // relative because the loader would split the folder's name at a colon.
            Self::Fetched(root) => {
                let mut command = Command::new(root.join(LIBRARIES).join("ld-linux-x86-64.so.2"));
                command.current_dir(root).env("QEMU_MODULE_DIR", format!("{LIBRARIES}/qemu"));
                command.args(["--inhibit-cache", "--library-path", LIBRARIES, &format!("usr/bin/{NAME}")]);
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
