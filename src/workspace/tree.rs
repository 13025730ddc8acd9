//! The shares as one tree, and the only way from a node to a host file.

use super::fuse::{Attr, EntryOut, Name, ROOT};
use super::nodes::{Identity, NodeId, Nodes, Route, status};
use crate::protocol::AGENT_ID;
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, Statx};
use rustix::io::{Errno, Result};
use std::collections::HashSet;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

/// How long the guest may trust what it was told. virtio-fs cannot tell it of a change.
pub const VALID_SECONDS: u64 = 1;
/// Below `PATH_MAX` even if every name is as long as it can be.
const NAMES_PER_CALL: usize = 15;

pub struct Root {
    pub descriptor: OwnedFd,
    pub read_only: bool,
    /// Of the folders above it on the host.
    pub ancestors: Vec<Identity>,
}

pub struct Tree {
    roots: Vec<(Root, Identity)>,
    /// Read-only shares, which stay so when reached through a writable one around them.
    pub(super) read_only: HashSet<Identity>,
    /// Those and the folders above them: moving one would let the guest put another in its place.
    pub(super) pinned: HashSet<Identity>,
    pub nodes: Nodes,
}

/// A node's file, opened for its path alone.
pub struct Found {
    pub descriptor: OwnedFd,
    pub status: Statx,
    pub share: usize,
    pub(super) read_only: bool,
}

/// The path that reopens a descriptor. It leads to that very file, even if that is a link.
pub fn magic_path(descriptor: impl AsFd) -> String {
    format!("/proc/self/fd/{}", descriptor.as_fd().as_raw_fd())
}

impl Tree {
    pub fn new(roots: Vec<Root>) -> Result<Self> {
        let identified = roots.into_iter().map(|root| Ok((Identity::of(&status(&root.descriptor, b"")?), root)));
        let roots: Vec<_> =
            identified.map(|result| result.map(|(identity, root)| (root, identity))).collect::<Result<_>>()?;
        let protected = || roots.iter().filter(|(root, _)| root.read_only);
        let read_only = protected().map(|(_, identity)| *identity).collect();
        let pinned =
            protected().flat_map(|(root, identity)| root.ancestors.iter().chain([identity])).copied().collect();
        Ok(Self { roots, read_only, pinned, nodes: Nodes::default() })
    }

    /// Opens a node afresh, beneath its share's root and through no link, and checks that it is the same file.
    pub fn find(&self, id: NodeId) -> Result<Found> {
        let node = self.nodes.get(id)?;
        let root = &self.roots[node.share].0;
        let mut failure = Errno::STALE;
        for route in self.nodes.routes(node) {
            match walk(&root.descriptor, &route).and_then(|found| Ok((status(&found, b"")?, found))) {
                Ok((status, descriptor)) if Identity::of(&status) == node.identity => {
                    let read_only =
                        root.read_only || route.iter().any(|(_, step)| self.read_only.contains(&step.identity));
                    return Ok(Found { descriptor, status, share: node.share, read_only });
                }
                // The host moved or replaced it. On this answer the guest looks the name up again.
                Ok(_) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    pub fn look_up(&mut self, parent: NodeId, name: Name<'_>) -> Result<EntryOut> {
        if parent == ROOT {
            let number = std::str::from_utf8(name.bytes()).ok().and_then(|name| name.parse::<usize>().ok());
            let (share, (root, _)) =
                number.and_then(|number| Some((number, self.roots.get(number)?))).ok_or(Errno::NOENT)?;
            return self.enter(share, parent, name, &status(&root.descriptor, b"")?);
        }
        let folder = self.find(parent)?;
        self.look_in(&folder, parent, name)
    }

    pub fn look_in(&mut self, folder: &Found, parent: NodeId, name: Name<'_>) -> Result<EntryOut> {
        self.enter(folder.share, parent, name, &status(&folder.descriptor, name.bytes())?)
    }

    /// Tells the guest of a file, which it will later forget.
    pub fn enter(&mut self, share: usize, parent: NodeId, name: Name<'_>, status: &Statx) -> Result<EntryOut> {
        let node = self.nodes.remember(share, Identity::of(status), parent, name)?;
        Ok(EntryOut { node, valid_seconds: [VALID_SECONDS; 2], attr: self.attributes(status), ..EntryOut::default() })
    }

    /// Every file is shown as the agent's. On the host, every change is made as the user.
    pub fn attributes(&self, status: &Statx) -> Attr {
        let times = [status.stx_atime, status.stx_mtime, status.stx_ctime];
        Attr {
            inode: self.inode_number(Identity::of(status).device, status.stx_ino),
            size: status.stx_size,
            blocks: status.stx_blocks,
            seconds: times.map(|time| time.tv_sec),
            nanoseconds: times.map(|time| time.tv_nsec),
            mode: status.stx_mode.into(),
            links: status.stx_nlink,
            uid: AGENT_ID,
            gid: AGENT_ID,
            block_size: status.stx_blksize,
            ..Attr::default()
        }
    }

    /// The guest sees one device, so numbers from the host's other devices are moved out of the way.
    pub fn inode_number(&self, device: (u32, u32), inode: u64) -> u64 {
        let is_first = self.roots.first().is_some_and(|(_, identity)| identity.device == device);
        if is_first { inode } else { inode ^ (u64::from(device.0) << 52) ^ (u64::from(device.1) << 40) }
    }
}

fn walk(root: &OwnedFd, route: &Route<'_>) -> Result<OwnedFd> {
    let mut reached = None;
    for steps in route.chunks(NAMES_PER_CALL) {
        let path = steps.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(&b'/');
        let (flags, resolve) =
            (OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
        reached = Some(rustix::fs::openat2(reached.as_ref().unwrap_or(root), path, flags, Mode::empty(), resolve)?);
    }
    reached.map_or_else(|| rustix::io::fcntl_dupfd_cloexec(root, 0), Ok)
}

impl Found {
    pub fn kind(&self) -> FileType {
        Identity::of(&self.status).kind()
    }

    /// Never a device, a pipe or a socket: those would be the host's own.
    pub(super) fn reopen(&self, flags: OFlags) -> Result<OwnedFd> {
        match self.kind() {
            FileType::RegularFile | FileType::Directory => rustix::fs::openat(
                rustix::fs::CWD,
                magic_path(&self.descriptor),
                flags | OFlags::CLOEXEC,
                Mode::empty(),
            ),
            _ => Err(Errno::NXIO),
        }
    }
}
