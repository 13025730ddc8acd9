//! A host folder that the guest may see, and the folders that it never may.

use anyhow::{Context, Result};

use sbx_base::error::{Hinted, hinted};
use sbx_base::home::Home;
use sbx_host::fs::FolderUse;
use sbx_protocol::AGENT_HOME;
use serde::{Deserialize, Serialize};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MAX_SHARES: usize = 64;
/// A share at or above one of these would hide what the guest needs.
const GUEST_NEEDS: [&str; 12] = [
    "/bin",
    "/etc",
    "/lib",
    "/lib64",
    "/sbin",
    "/usr/bin",
    "/usr/lib",
    "/usr/sbin",
    "/usr/local/bin",
    "/var/lib",
    "/run/sbx",
    AGENT_HOME,
];
/// The kernel's own folders, which lead to other processes' memory and descriptors.
const KERNEL_FOLDERS: [&str; 3] = ["/proc", "/sys", "/dev"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    /// Absolute, with no links in it.
    pub host: String,
    pub target: String,
    pub read_only: bool,
}

/// Splits `HOST[:TARGET][:ro]`. A name may hold colons, so a reading under which `HOST` exists wins.
fn split(text: &str, exists: impl Fn(&str) -> bool) -> (&str, Option<&str>, bool) {
    let (rest, read_only) = match text.rsplit_once(':') {
        _ if exists(text) => return (text, None, false),
        Some((rest, mode)) if ["ro", "rw"].contains(&&*mode.to_lowercase()) => (rest, mode.eq_ignore_ascii_case("ro")),
        _ => (text, false),
    };
    let mut readings = rest.rmatch_indices(":/").map(|(at, _)| (&rest[..at], Some(&rest[at + 1..])));
    let fallback = readings.clone().next().unwrap_or((rest, None));
    let (host, target) =
        if exists(rest) { (rest, None) } else { readings.find(|(host, _)| exists(host)).unwrap_or(fallback) };
    (host, target, read_only)
}

impl Share {
    pub fn parse(text: &str) -> Result<Self> {
        let (host, target, read_only) = split(text, |path| Path::new(path).exists());
        let real = Path::new(host).canonicalize().with_context(|| format!("cannot share {host}"));
        let real = real.hint("a folder that exists, as HOST[:/TARGET][:ro]; arguments for the agent go after --")?;
        let host = real.to_str().filter(|path| !path.contains(char::is_control));
        let host = host.ok_or_else(|| hinted(format!("{real:?} is not a plain UTF-8 name"), "rename the folder"))?;
        if !(real.is_dir() || (real.is_file() && read_only)) {
            return Err(hinted(format!("{host} is not a folder"), "share its folder, or add :ro to share one file"));
        }
        Self { host: host.into(), target: host.into(), read_only }.at(target.unwrap_or(host))
    }

    /// The same folder, at an absolute path in the guest.
    pub fn at(&self, target: &str) -> Result<Self> {
        let target = PathBuf::from_iter(Path::new(target).components());
        let share = Self { target: target.to_string_lossy().into(), ..self.clone() };
        // A folder at its own path is left to `check`, which has more to say about `/` or `/home`.
        if share.target != share.host {
            share.check_target()?;
        }
        Ok(share)
    }

    fn check_target(&self) -> Result<()> {
        let host = &self.host;
        let target = Path::new(&self.target);
        let hides = GUEST_NEEDS.iter().any(|needed| Path::new(needed).starts_with(target))
            || (target != Path::new(host) && KERNEL_FOLDERS.iter().any(|folder| target.starts_with(folder)));
        let is_name =
            |part: &std::ffi::OsStr| part != ".." && part.len() <= 255 && !part.as_encoded_bytes().contains(&0);
        let is_plain = target.is_absolute() && target.as_os_str().len() < 4000 && target.iter().all(is_name);
        if hides || !is_plain {
            let message = format!("a share cannot appear at {} in the guest", target.display());
            return Err(hinted(message, format!("give it another place, as in {host}:/workspace")));
        }
        Ok(())
    }

    /// `private`, if this share is that folder or holds it. Identity decides, since a folder may have two paths.
    fn exposes<'a>(&self, private: Option<&'a Path>) -> Option<&'a Path> {
        let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
        let ours = identity(Path::new(&self.host))?;
        let real = private?.ancestors().find_map(|folder| folder.canonicalize().ok())?;
        private.filter(|_| real.ancestors().any(|folder| identity(folder) == Some(ours)))
    }

    pub fn check(&self, home: &Home) -> Result<()> {
        let host = Path::new(&self.host);
        let refuse = |what: String| {
            Err(hinted(format!("cannot share {}: {what}", self.host), "run sbx in a project's own folder"))
        };
        if let Some(folder) = self.exposes(home.user_home.as_deref()) {
            return refuse(format!("it would show the guest your home folder, {}", folder.display()));
        }
        for own in [&home.config, &home.state, &home.cache] {
            if self.exposes(Some(own)).is_some() || own.canonicalize().is_ok_and(|own| host.starts_with(own)) {
                return refuse(format!("it would show the guest sbx's own files in {}", own.display()));
            }
        }
        if KERNEL_FOLDERS.iter().any(|folder| host.starts_with(folder)) && !host.starts_with("/dev/shm") {
            return refuse("it belongs to the host's kernel".into());
        }
        // /System/Volumes/Data has every folder a second time, by a path that the checks above would miss.
        if cfg!(target_os = "macos") && host.starts_with("/System") {
            return refuse("it belongs to macOS, or has a usual path outside /System".into());
        }
        self.check_target()
    }

    /// Whether the file server can serve it. The source of a clone need not pass this.
    pub fn check_file_system(&self) -> Result<()> {
        let wanted = if self.read_only { FolderUse::ReadOnlyShare } else { FolderUse::WritableShare };
        sbx_host::fs::check_file_system(Path::new(&self.host), wanted)
    }

    /// Follows no link: a guest may since have put one where the folder was.
    pub fn open(&self) -> Result<OwnedFd> {
        let opened = match sbx_host::fs::open_root(Path::new(&self.host)) {
            Err(rustix::io::Errno::LOOP) => Err(anyhow::anyhow!("it now resolves somewhere else, through a link")),
            Err(rustix::io::Errno::NOSYS) => Err(sbx_host::fs::kernel_too_old()),
            other => other.map_err(Into::into),
        };
        opened
            .with_context(|| format!("cannot share {}", self.host))
            .hint("put the folder back, or remove the sandbox with `sbx rm`")
    }
}

impl std::fmt::Display for Share {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let target = if self.target == self.host { String::new() } else { format!(":{}", self.target) };
        write!(f, "{}{target}{}", self.host, if self.read_only { ":ro" } else { "" })
    }
}

/// The first is the working folder.
pub fn parse_all(texts: &[String]) -> Result<Vec<Share>> {
    if texts.len() > MAX_SHARES {
        return Err(hinted(
            format!("a sandbox takes at most {MAX_SHARES} paths"),
            "share a folder that holds several of them",
        ));
    }
    agree(texts.iter().map(|text| Share::parse(text)).collect::<Result<_>>()?)
}

/// Drops repeats, and fails if they cannot all be in one sandbox.
pub fn agree(wanted: Vec<Share>) -> Result<Vec<Share>> {
    let mut shares: Vec<Share> = Vec::new();
    for share in wanted {
        match shares.iter().find(|earlier| earlier.host == share.host || earlier.target == share.target) {
            Some(earlier) if *earlier == share => {}
            Some(earlier) => {
                return Err(hinted(format!("{earlier} and {share} contradict each other"), "leave one of them out"));
            }
            None if shares.is_empty() && !Path::new(&share.host).is_dir() => {
                return Err(hinted(format!("{} is not a folder", share.host), "name the working folder first"));
            }
            None => shares.push(share),
        }
    }
    Ok(shares)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(sbx_testing::seeded(256))]

        #[test]
        fn any_folder_name_survives_its_suffixes(host in "/[a é,:]{1,6}(:ro)?", target in prop::option::of("/[a é,]{1,4}"), read_only: bool) {
            let text = format!("{host}{}{}", target.as_ref().map_or(String::new(), |target| format!(":{target}")), if read_only { ":ro" } else { "" });
            prop_assert_eq!(split(&text, |path| path == host), (host.as_str(), target.as_deref(), read_only));
        }
    }

    #[test]
    fn own_folders_their_parents_and_their_insides_are_refused() {
        let root = tempfile::tempdir().unwrap();
        let user = tempfile::tempdir().unwrap();
        let home = Home { user_home: Some(user.path().into()), ..Home::under(&root.path().join("sbx")) };
        let check = |path: &str| {
            std::fs::create_dir_all(root.path().join(path)).unwrap();
            Share::parse(root.path().join(path).to_str().unwrap()).unwrap().check(&home).is_ok()
        };
        assert!(!check(""), "a parent, before sbx has made its folders");
        assert_eq!(["sbx", "sbx/state", "sbx/cache/base", "sbx-project"].map(check), [false, false, false, true]);
        for path in [user.path().to_str().unwrap(), "/", "/proc/self:/mnt"] {
            assert!(Share::parse(path).and_then(|share| share.check(&home)).is_err(), "{path}");
        }
    }

    #[test]
    fn share_that_became_a_link_does_not_open() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(root.path().join("a/b")).unwrap();
        let share = Share::parse(root.path().join("a/b").to_str().unwrap()).unwrap();
        assert!(share.open().is_ok());
        std::fs::rename(root.path().join("a"), root.path().join("elsewhere")).unwrap();
        std::os::unix::fs::symlink("elsewhere", root.path().join("a")).unwrap();
        assert!(sbx_base::error::causes(&share.open().unwrap_err()).contains("resolves somewhere else"));
    }
}
