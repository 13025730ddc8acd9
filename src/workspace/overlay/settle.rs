//! Lets a held file through by itself, if the guest has finished with it and it does no harm.

use super::{Effect, Overlay};
use crate::workspace::changes::{Intent, Journal, Object, Shadow, ShadowKind, land};
use crate::workspace::folders::{content, kind, status};
use crate::workspace::guard::judge::{MAX_JUDGED, Proposal};
use crate::workspace::guard::logins;
use crate::workspace::identity::Identity;
use rustix::fs::FileType;
use rustix::io::Result;
use std::path::Path;

impl Overlay {
    /// The guest has no more to write to `path`, for now.
    pub fn closed(&mut self, path: &Path) {
        match self.shadow(path) {
            // If that fails, it simply stays held.
            Some(held @ Shadow { kind: ShadowKind::Held, object: Some(object), .. }) => {
                _ = self.settle(path, held, object)
            }
            _ => self.journal.close(path),
        }
    }

    fn settle(&mut self, path: &Path, held: Shadow, object: Object) -> Result<()> {
        let Journal { rules, folders, vault, .. } = &self.journal;
        let (source, host) = (vault.open(object)?, folders.status(path)?);
        let ours = status(&source, "")?;
        if rules.masks(folders, path, false) || host.is_some_and(|host| kind(&host).is_dir()) {
            return Ok(());
        }
        let why = rules.guards(folders, path, kind(&ours)).filter(|_| rules.survey.settings.guard);
        let has_logins = kind(&ours) == FileType::RegularFile && rules.has_logins(folders, path);
        // What is judged is what lands, whatever happens to the file meanwhile.
        let (mut judged, mut is_same) = (None, false);
        if why.is_some() || has_logins {
            let old = host.map_or(Ok(Vec::new()), |_| folders.read(path, MAX_JUDGED))?;
            let new =
                content(&source, MAX_JUDGED).map(|new| if has_logins { logins::restore(&old, &new) } else { new })?;
            is_same = old == new && host.is_some_and(|host| host.stx_mode == ours.stx_mode);
            let is_plain = [Some(ours), host].iter().flatten().all(|found| kind(found) == FileType::RegularFile);
            let is_harmless = |why| match (std::str::from_utf8(&old), std::str::from_utf8(&new)) {
                (Ok(old), Ok(new)) if is_plain => {
                    let (is_executable, is_guests_own) =
                        (ours.stx_mode & 0o111 != 0, host.is_none() || self.journal.is_guests_own(path));
                    rules.is_harmless(folders, path, &why, &Proposal { old, new, is_executable, is_guests_own })
                }
                _ => false,
            };
            if !is_same && !why.is_none_or(is_harmless) {
                return Ok(());
            }
            judged = Some(new);
        }
        if !is_same {
            // It would take back what the user has changed meanwhile. `apply` merges the two.
            if !self.journal.is_as_seen(path, held.origin)? {
                return Ok(());
            }
            self.journal.around(&[(path, Intent::Destroy)], |folders| {
                land(folders, path, &source, ours.stx_mode, judged.as_deref(), false)
            })?;
        }
        if has_logins {
            return self.journal.shadow(path, Some((ShadowKind::View, Some(object))));
        }
        self.journal.replace_shadow(path, None)?;
        let landed = self.journal.folders.status(path)?;
        self.effects.extend(landed.map(|landed| Effect::Became(Identity::of(&ours), Identity::of(&landed), None)));
        Ok(())
    }
}
