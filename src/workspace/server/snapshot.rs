//! Saves and restores nodes and locks with a memory snapshot. A file that has gone is an error for that file only.

use super::Server;
use super::locks::LocksSnapshot;
use super::nodes::{NodeId, Nodes};
use crate::identity::Identity;
use anyhow::{Result, ensure};
use sbx_protocol::shares::CacheHint;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct ServerSnapshot<N> {
    nodes: N,
    /// The names that the guest may take to be free, or was told of a moment ago, each with its folder.
    #[serde(default)]
    absent: Vec<(NodeId, Box<[u8]>)>,
    #[serde(default)]
    locks: Vec<LocksSnapshot>,
}

impl Server {
    pub fn save(&mut self) -> Result<Vec<u8>> {
        let folders = self.tree.nodes.after(0).filter_map(|(id, node)| Some((id, node.cached.folder.as_ref()?)));
        let absent = folders.flat_map(|(id, folder)| folder.absent_names().map(move |name| (id, name.into())));
        let absent = absent.chain(self.cache.recent.names().cloned()).collect();
        Ok(serde_json::to_vec(&ServerSnapshot { nodes: &self.tree.nodes, absent, locks: self.save_locks() })?)
    }

    /// Restores what [`Self::save`] returned. It opens only what the guest could open now, and takes all that the guest
    /// has cached to be stale.
    pub fn load(&mut self, saved: &[u8]) -> Result<()> {
        let saved: ServerSnapshot<Nodes> = serde_json::from_slice(saved)?;
        self.tree.nodes = saved.nodes;
        for id in self.tree.nodes.ids() {
            ensure!(self.tree.shares().contains(&self.tree.nodes.get(id)?.share), "it had other shares");
            match self.recognise(id) {
                Some(identity) => self.tree.nodes.identify(id, identity),
                None => self.tree.nodes.lose(id),
            }
        }
        self.follow_effects();
        for id in self.tree.nodes.ids() {
            // A file that cannot be opened gives its error when it is read.
            let _ = self.pin(id);
            self.cache.hints.add(CacheHint::Node(id));
        }
        for (folder, name) in saved.absent {
            self.cache.hints.add(CacheHint::Name(folder, name));
        }
        self.load_locks(saved.locks);
        Ok(())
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
        let open = server.tree.nodes.after(0).filter_map(|(_, node)| node.open.reader());
        assert!(open.map(|file| std::io::read_to_string(file).unwrap()).any(|text| text == "after\n"));
    }
}
