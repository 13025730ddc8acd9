//! Responds when the guest's init replays a host edit, so that the guest's kernel tells its file watchers.
//!
//! Init marks such requests with a group id. None of them changes anything, so it does not matter who else does.

use super::Server;
use super::nodes::NodeId;
use super::requests::put;
use crate::fuse::translate;
use crate::fuse::{Arguments, Attr, AttrOut, EntryOut, InHeader, Name, opcode};
use crate::identity::Identity;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use sbx_protocol::{AGENT_ID, Edit};

/// Placeholders for a deleted file and a deleted folder that the guest never knew.
const PLACEHOLDER_NODES: [NodeId; 2] = [u64::MAX - 1, u64::MAX - 2];

impl Server {
    /// True if the request was part of a replay, and has its reply.
    pub(super) fn replay(
        &mut self,
        header: &InHeader,
        mut arguments: Arguments<'_>,
        reply: &mut Vec<u8>,
    ) -> Result<bool> {
        let (Some(edit), node) = (Edit::of_group(header.gid), header.node) else { return Ok(false) };
        match (header.opcode, edit) {
            (opcode::LOOKUP, Edit::Created) => return Err(Errno::NOENT),
            // A folder that the guest has found by itself may be in use, and must not seem to vanish.
            (opcode::LOOKUP, Edit::CreatedFolder) => {
                return if self.is_known(node, arguments.name()?)? { Ok(false) } else { Err(Errno::NOENT) };
            }
            (opcode::LOOKUP, Edit::Replaced | Edit::Removed | Edit::RemovedFolder) => {
                put(reply, self.former(node, arguments.name()?, edit)?)
            }
            (opcode::MKNOD | opcode::MKDIR, _) => {
                arguments.0 =
                    arguments.0.get(if header.opcode == opcode::MKNOD { 16 } else { 8 }..).unwrap_or_default();
                let name = self.real_name(node, arguments.name()?)?;
                let entry = self.look_up(node, Name::new(&name)?)?;
                put(reply, Some(entry).filter(|entry| entry.node != 0).ok_or(Errno::NOENT)?);
            }
            (opcode::UNLINK | opcode::RMDIR, _) => {
                if self.current(node, arguments.name()?)?.is_some() {
                    return Err(Errno::BUSY);
                }
            }
            (opcode::SETATTR | opcode::GETATTR, _) => {
                // The guest takes the new times for its own doing, and keeps its pages.
                if let Ok(found) = self.find(node) {
                    self.observe(node, &found.metadata);
                }
                put(reply, AttrOut { attr: self.last_known(node), ..AttrOut::default() })
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Whether the guest has a node for what `name` now leads to.
    pub(super) fn is_known(&mut self, parent: NodeId, name: Name<'_>) -> Result<bool> {
        let share = self.tree.nodes.get(parent)?.share;
        Ok(self.current(parent, name)?.is_some_and(|file| self.tree.nodes.with_identity(share, file).is_some()))
    }

    fn current(&mut self, parent: NodeId, name: Name<'_>) -> Result<Option<Identity>> {
        let name = self.real_name(parent, name)?;
        Ok(self.overlay.see(&self.find(parent)?.join(Name::new(&name)?)?)?.map(|seen| Identity::of(&seen.metadata)))
    }

    /// Watchers are attached to the file that was there, not to its name. The guest is to remember none of this.
    fn former(&mut self, parent: NodeId, name: Name<'_>, edit: Edit) -> Result<EntryOut> {
        let current = self.current(parent, name)?;
        let node = match self.tree.nodes.recall(parent, name, current) {
            Some(node) => node,
            None if edit == Edit::Replaced => return Err(Errno::NOENT),
            None => PLACEHOLDER_NODES[usize::from(edit == Edit::RemovedFolder)],
        };
        Ok(EntryOut { node, attr: self.last_known(node), ..EntryOut::default() })
    }

    pub(super) fn last_known(&self, node: NodeId) -> Attr {
        let kind =
            self.tree.nodes.get(node).map_or(
                if node == PLACEHOLDER_NODES[1] { FileType::Directory } else { FileType::RegularFile },
                |node| node.identity.kind(),
            );
        let gone = Attr {
            inode: node,
            mode: translate::file_kind_to_wire(kind) | 0o700,
            links: 1,
            uid: AGENT_ID,
            gid: AGENT_ID,
            ..Attr::default()
        };
        self.find(node).map_or(gone, |found| self.tree.attributes(&found.metadata))
    }
}
