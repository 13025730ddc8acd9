//! Landlock: a confined process can open nothing but what it was granted.
#![allow(unsafe_code)]

use crate::confine::{Access, Confinement, Passed, Role};
use anyhow::Result;
use landlock::{ABI, Access as _, AccessFs, AccessNet, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope};
use std::fs::File;

/// The newest that has been tested. An older kernel enforces what it knows of this.
const LEVEL: ABI = ABI::V6;

pub fn confinement() -> Confinement {
    match version() {
        2.. => Confinement::Enforced,
        1 => Confinement::Partial,
        _ => Confinement::Missing,
    }
}

/// Of the kernel's Landlock. It is negative if there is none.
fn version() -> libc::c_long {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no memory, and only returns a number.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_VERSION) }
}

/// Whether [`restrict`] also keeps a process from signalling others.
pub(super) fn scopes_signals() -> bool {
    version() >= ABI::V6 as libc::c_long
}

pub(super) fn restrict(role: Role, grants: Vec<(Passed, Access)>) -> Result<()> {
    if role == Role::FileServer && confinement() == Confinement::Partial {
        return Ok(());
    }
    let handled =
        Ruleset::default().handle_access(AccessFs::from_all(LEVEL))?.handle_access(AccessNet::from_all(LEVEL))?;
    let mut rules = handled.scope(Scope::from_all(LEVEL))?.create()?;
    for (place, access) in grants {
        let read = AccessFs::ReadFile | AccessFs::ReadDir;
        let mut rights = match access {
            Access::Read => read,
            Access::Execute => read | AccessFs::Execute,
            Access::Write => {
                (read | AccessFs::from_write(LEVEL)) & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev)
            }
            Access::Device => read | AccessFs::WriteFile | AccessFs::IoctlDev,
        };
        let place: File = place.take();
        if !place.metadata()?.is_dir() {
            rights &= AccessFs::from_file(LEVEL);
        }
        rules = rules.add_rule(PathBeneath::new(place, rights))?;
    }
    Ok(rules.restrict_self().map(drop)?)
}
