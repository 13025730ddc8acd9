//! Reads an organisation's policy, if only root can have written it.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};

use super::OrgPolicy;
use sbx_base::error::{Hinted, hinted};

/// Why someone other than root may have changed what has this owner and mode.
fn weakness(owner: u32, mode: u32) -> Option<&'static str> {
    if owner != 0 {
        Some("does not belong to root")
    } else if mode & 0o022 != 0 {
        Some("can be written by others than root")
    } else {
        None
    }
}

/// What is at `path` and each folder above, both as it is named and where links lead. What is missing has no owner.
fn check_owners(path: &Path) -> Result<()> {
    let real = Vec::from_iter(path.ancestors().filter_map(|part| part.canonicalize().ok()));
    for part in real.iter().flat_map(|real| real.ancestors()) {
        let found = part.metadata().with_context(|| format!("cannot read {}", part.display()))?;
        if let Some(weakness) = weakness(found.uid(), found.mode()) {
            let part = part.display();
            return Err(hinted(format!("{part} {weakness}"), format!("as root: chown root {part}; chmod go-w {part}")));
        }
    }
    Ok(())
}

impl OrgPolicy {
    /// No flag or environment variable moves it.
    pub const PATH: &str = "/etc/sbx/policy.cedar";

    pub fn of_this_host() -> Result<Self> {
        Self::load(Path::new(Self::PATH))
    }

    /// With no file, all is permitted. But whoever can write its folder may have removed it.
    pub fn load(path: &Path) -> Result<Self> {
        let is_absent = |path: &Path| path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
        let read = || {
            if path.parent().is_none_or(is_absent) {
                return Ok(Self::default());
            }
            check_owners(path)?;
            if is_absent(path) { Ok(Self::default()) } else { Self::read(path) }
        };
        read().context("no sandbox starts while the organisation's policy is unusable").hint("tell your administrator")
    }

    /// Whoever owns it.
    pub fn read(path: &Path) -> Result<Self> {
        let text = sbx_base::text::read(path)?.with_context(|| format!("{} does not exist", path.display()))?;
        Self::parse(&text, &path.display().to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_root_alone_can_write_is_trusted() {
        assert_eq!([0o644, 0o40755, 0o400].map(|mode| weakness(0, mode)), [None; 3]);
        for (owner, mode) in [(1000, 0o644), (0, 0o664), (0, 0o646), (0, 0o41777)] {
            assert!(weakness(owner, mode).is_some(), "{owner} {mode:o}");
        }
    }

    #[test]
    fn no_folder_is_no_policy_but_a_folder_that_others_can_write_stops_all() {
        let folder = tempfile::tempdir().unwrap();
        assert!(OrgPolicy::load(&folder.path().join("sbx/policy.cedar")).unwrap().rules().is_empty());
        std::fs::set_permissions(folder.path(), std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
        assert!(OrgPolicy::load(&folder.path().join("policy.cedar")).is_err());
    }
}
