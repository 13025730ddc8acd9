//! Turns a name that the host's file system takes for another into that other: `.ENV` or `ENV~1` into `.env`.
//!
//! All else goes by path, so a file must have only one.

use super::Server;
use super::nodes::NodeId;
use super::tree::Resolved;
use crate::fuse::{Name, ROOT};
use crate::identity::{Fingerprint, Identity};
use crate::spelling::{find_among, in_other_case, is_plain, stored_name};
use rustix::io::{Errno, Result};
use std::collections::HashSet;
use std::os::unix::ffi::OsStringExt;

/// The names in the folder that was last listed.
#[derive(Default)]
pub struct Listing {
    folder: Option<Fingerprint>,
    names: HashSet<Vec<u8>>,
}

impl Server {
    /// The bytes of the name that the host has for `name` in the folder `parent`.
    pub(super) fn real_name(&mut self, parent: NodeId, name: Name<'_>) -> Result<Vec<u8>> {
        let given = name.bytes();
        let ignores_case = if parent == ROOT { Some(false) } else { self.tree.nodes.get(parent)?.ignores_case };
        if is_plain(given) && ignores_case == Some(false) {
            return Ok(given.into());
        }
        let folder = self.find(parent)?;
        let Some(file) = folder.file.metadata_at(given).ok().map(|found| Identity::of(&found)) else {
            return Ok(given.into());
        };
        self.learn_letter_case(parent, &folder, name)?;
        if is_plain(given) && self.tree.nodes.get(parent)?.ignores_case == Some(false) {
            return Ok(given.into());
        }
        stored_name(&folder.file, given).map_or_else(|| self.listed_name(&folder, given, file), Ok)
    }

    /// Finds out whether a folder ignores letter case, from a name that it has.
    pub(super) fn learn_letter_case(&mut self, node: NodeId, folder: &Resolved, name: Name<'_>) -> Result<()> {
        let ignores_case = &mut self.tree.nodes.get_mut(node)?.ignores_case;
        if ignores_case.is_none() && name.bytes().iter().any(u8::is_ascii_alphabetic) {
            // Two links to one file may be named so too, and the listing then has the name.
            *ignores_case = Some(folder.file.metadata_at(&in_other_case(name.bytes())[..]).is_ok());
        }
        Ok(())
    }

    fn listed_name(&mut self, folder: &Resolved, given: &[u8], file: Identity) -> Result<Vec<u8>> {
        let fingerprint = Fingerprint::of(&folder.metadata);
        let is_current = self.listing.folder == Some(fingerprint);
        if !is_current || !self.listing.names.contains(given) {
            let entries = self.overlay.recorder.folders.list(folder.path()?)?;
            let names = entries.into_iter().map(|(name, _)| name.into_vec()).collect();
            self.listing = Listing { folder: Some(fingerprint), names };
        }
        if self.listing.names.contains(given) {
            return Ok(given.into());
        }
        find_among(&folder.file, self.listing.names.iter(), given, file).cloned().ok_or(Errno::STALE)
    }
}
