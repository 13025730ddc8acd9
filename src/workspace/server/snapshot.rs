//! Saves and restores nodes and handles with a memory snapshot. A file that has gone is an error for that file only.

use super::Server;
use super::handles::Handle;
use super::locks::LocksSnapshot;
use super::nodes::{NodeId, Nodes};
use crate::fuse::translate;
use crate::identity::Identity;
use anyhow::{Result, ensure};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

/// Marks a handle that bypasses the guest's page cache. It is the same on every host and for every guest.
const IS_DIRECT: u32 = 0o40000;

#[derive(Serialize, Deserialize)]
struct ServerSnapshot<N> {
    nodes: N,
    /// Each with its number, its node, and its access mode as on the wire, to which [`IS_DIRECT`] may be added.
    handles: Vec<(u64, NodeId, u32)>,
    issued: u64,
    #[serde(default)]
    locks: Vec<LocksSnapshot>,
}

impl Server {
    pub fn save(&mut self) -> Result<Vec<u8>> {
        self.is_paused = true;
        let describe = |(number, handle): (u64, &Handle)| {
            let mode = if handle.can_write { rustix::fs::fcntl_getfl(&handle.file).ok()? } else { OFlags::RDONLY };
            let direct = if handle.is_direct { IS_DIRECT } else { 0 };
            Some((number, handle.node, translate::access_mode_to_wire(mode) | direct))
        };
        let handles = self.handles.iter().filter_map(describe).collect();
        Ok(serde_json::to_vec(&ServerSnapshot {
            nodes: &self.tree.nodes,
            handles,
            issued: self.handles.issued,
            locks: self.save_locks(),
        })?)
    }

    /// Restores what [`Self::save`] returned. It opens only what the guest could open now.
    pub fn load(&mut self, saved: &[u8]) -> Result<()> {
        let saved: ServerSnapshot<Nodes> = serde_json::from_slice(saved)?;
        self.tree.nodes = saved.nodes;
        self.handles.issued = saved.issued;
        for id in self.tree.nodes.ids() {
            ensure!(self.tree.shares().contains(&self.tree.nodes.get(id)?.share), "it had other shares");
            match self.recognise(id) {
                Some(identity) => self.tree.nodes.identify(id, identity),
                None => self.tree.nodes.lose(id),
            }
        }
        self.follow_effects();
        for (number, node, flags) in saved.handles {
            let mode = translate::access_mode(flags);
            let is_direct = flags & IS_DIRECT != 0;
            let can_write = mode != OFlags::RDONLY;
            if let Ok(found) = if can_write { self.writable(node) } else { self.find(node) }
                && let Ok(file) = found.file.reopen(mode)
            {
                self.handles.put(
                    number,
                    Handle { node, file, read_only: found.read_only, can_write, is_direct, checked: None },
                );
            }
        }
        self.load_locks(saved.locks);
        self.is_paused = true;
        Ok(())
    }

    /// Before it was saved, the guest dropped all that it had cached but of its open files.
    pub(super) fn note_resume(&mut self) {
        if !std::mem::take(&mut self.is_paused) {
            return;
        }
        for (_, handle) in self.handles.iter() {
            if let Some(cached) = self.tree.nodes.cached(handle.node) {
                cached.note_resume();
            }
        }
    }

    /// A fork has its own copy of the blob store and of a clone's source, so there the name is enough.
    fn recognise(&mut self, id: NodeId) -> Option<Identity> {
        let (share, earlier) = self.tree.nodes.get(id).map(|node| (node.share, node.identity)).ok()?;
        let (root, at_root) = &self.tree.roots[share];
        self.tree.paths(id).into_iter().find_map(|path| {
            if path == root.path {
                return Some(*at_root);
            }
            let seen = self.overlay.see(&path).ok()??;
            let now = Identity::of(&seen.metadata);
            let is_copy = seen.object.is_some() || root.read_only;
            (now.outlasts(earlier) || (is_copy && now.kind() == earlier.kind())).then_some(now)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::changes::Recorder;
    use crate::share::Share;

    #[test]
    fn the_fixture_of_a_file_server_gets_its_open_file_back() {
        let fixtures = sbx_testing::Fixtures::new();
        // In a share that is read-only, a file is known by its name.
        let share = Share::parse(&format!("{}:ro", fixtures.path("project").display())).unwrap();
        let root = share.open().unwrap();
        let changes = Recorder::files(&fixtures.path("changes")).unwrap();
        let mut server = Server::new(vec![(share, root)], changes).unwrap();
        server.load(&std::fs::read(fixtures.path("home/sandboxes/demo/memory/files")).unwrap()).unwrap();
        assert_eq!(std::io::read_to_string(&server.handles.get(3).unwrap().file).unwrap(), "after\n");
    }
}
