//! Room on the host's disk for a sandbox and its copies. The disks in the trash go before anything is refused.

use crate::{Environment, Sandbox, Spec, Store};
use anyhow::{Context, Result};
use sbx_base::disk_reserve::{self, Space};
use sbx_base::progress::Progress;
use sbx_host::sparse;
use std::fs::File;
use std::path::Path;

/// With less than this above the reserve, nothing useful can be written.
const LEAST_HEADROOM: u64 = 4 << 20;

impl Store {
    /// What could be written beside the sandboxes if the trash gave up its disks.
    pub(crate) fn obtainable_room(&self) -> Result<u64> {
        let mut space = Space::of(File::open(&self.folder)?);
        // One that cannot be opened has just gone.
        for disk in self.trashed()?.iter().filter_map(|entry| File::open(entry.sandbox.disk()).ok()) {
            space.free = space.free.saturating_add(sparse::allocated(&disk)?);
        }
        Ok(space.headroom())
    }

    /// Fails unless `bytes` more fit above the reserve. Trashed disks are dropped only if that will be enough.
    pub(crate) fn make_room(&self, bytes: u64, progress: &dyn Progress) -> Result<()> {
        let folder = File::open(&self.folder)?;
        if !disk_reserve::fits(&folder, bytes) && bytes <= self.obtainable_room()? {
            self.drop_trashed_disks(progress, || disk_reserve::fits(&folder, bytes))?;
        }
        disk_reserve::check(&folder, bytes)
    }
}

impl Environment<'_> {
    /// `disk` is what the new sandbox's is a copy of, unless it starts blank.
    pub(crate) fn make_room_for_new(&self, disk: Option<&Path>) -> Result<()> {
        sbx_base::home::create_private(&self.store.folder)?;
        let copied = disk.map_or(Ok(0), |disk| cost_of_copy(disk, &self.store.folder))?;
        self.store.make_room(LEAST_HEADROOM + copied, self.progress).context("cannot make a sandbox")
    }
}

fn cost_of_copy(disk: &Path, folder: &Path) -> Result<u64> {
    if sparse::can_reflink(folder) {
        return Ok(0);
    }
    Ok(sparse::allocated(&crate::machine::boot::open(disk, false)?)?)
}

impl Sandbox {
    /// About what a copy of it takes.
    pub(crate) fn size_of_copy(&self, with_memory: bool) -> Result<u64> {
        let disk = cost_of_copy(&self.disk(), &self.folder)?;
        let memory = if !with_memory {
            0
        } else if self.is_running() {
            self.measure();
            self.usage()?.ram
        } else {
            // A stopped sandbox has none.
            File::open(self.memory().0.join("ram")).and_then(|ram| sparse::allocated(&ram)).unwrap_or(0)
        };
        Ok(disk + memory)
    }

    /// Whether the file server refuses writes to one of its shares for want of room.
    pub fn has_full_share(&self, spec: &Spec) -> bool {
        let shares = spec.direct_shares();
        let roots = shares.iter().filter(|share| !share.read_only).filter_map(|share| share.open().ok());
        roots.into_iter().any(|root| !disk_reserve::fits(root, LEAST_HEADROOM))
    }
}
