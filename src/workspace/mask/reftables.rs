//! What the guest sees of a reftable: its reflogs have no logins, and a commit with a secret has a substitute.

use super::git_files::redact_line;
use super::{Masks, Replacement, Visibility, replaced};
use crate::git::MAX_FILE;
use crate::git::refs::id_of;
use crate::git::reftable::Table;
use gix::ObjectId;
use std::collections::HashMap;
use std::path::Path;

impl Masks<'_> {
    /// `None` if there is nothing to go by.
    pub(super) fn table_visibility(&self, git: &Path, path: &Path) -> Option<Visibility> {
        // The host's git is still writing any other.
        if path.extension().is_none_or(|extension| extension != "ref") {
            return (!path.ends_with("tables.list")).then_some(Visibility::Hidden);
        }
        let repository = self.repositories.open(self.folders, git)?;
        let bytes = self.folders.read(path, MAX_FILE).ok()?;
        let table = Table::read(&bytes, true)?;
        let named = table.refs.iter().filter_map(|named| id_of(named.value.as_ref()?));
        let hidden = self.hidden_among(&repository, named.chain(table.logs.iter().flat_map(|entry| entry.ids)));
        let swaps: Option<HashMap<_, _>> =
            hidden.into_iter().map(|id| Some((id, self.substitute(&repository, id)?))).collect();
        let shown = swaps.and_then(|swaps| table.edited(&bytes, |_, id| *swaps.get(&id).unwrap_or(&id), redact_line));
        Some(shown.map_or(Visibility::Hidden, |shown| replaced(Replacement::Table, &bytes, shown)))
    }

    /// A table of the guest's with the real commits back in the stash and the reflogs, if it has their substitutes.
    pub fn restore_table(&self, git: &Path, path: &Path) -> Option<Vec<u8>> {
        let originals =
            Some(self.originals(&*self.repositories.open(self.folders, git)?)).filter(|all| !all.is_empty())?;
        let original = |name: Option<&[u8]>, id: ObjectId| {
            *originals.get(&id).filter(|_| name.is_none_or(|name| name == b"refs/stash")).unwrap_or(&id)
        };
        let bytes = self.folders.read(path, MAX_FILE).ok()?;
        Table::read(&bytes, true)?.edited(&bytes, original, <[u8]>::to_vec).filter(|whole| *whole != bytes)
    }
}
