//! Everything that alters a host file. Each change starts from a [`Writable`], which only [`Server::admit`] makes.

use super::fuse::{EntryOut, Name, SetAttr, set};
use super::nodes::{Identity, NodeId, status};
use super::server::Server;
use super::tree::{Found, magic_path};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, Statx, Timespec, Timestamps};
use rustix::io::{Errno, Result};
use std::os::fd::OwnedFd;

/// A file that may be changed, or a folder in which one name may be.
struct Writable {
    found: Found,
    /// What has that name now.
    occupant: Option<Statx>,
}

pub enum New<'a> {
    Folder(u32),
    /// An empty file, a pipe or a socket.
    Node(u32),
    Symlink(&'a [u8]),
    HardLink(NodeId),
}

/// A guest must not leave a program that runs as the user for anyone else on the host.
fn harmless(mode: u32, kind: FileType) -> Mode {
    Mode::from_raw_mode(mode & if kind == FileType::Directory { 0o3777 } else { 0o1777 })
}

impl Server {
    /// Decides on a change to a node or, with `name`, to that entry in it.
    fn admit(&self, node: NodeId, name: Option<Name<'_>>) -> Result<Writable> {
        let found = self.find(node)?;
        if found.read_only {
            return Err(Errno::ROFS);
        }
        let occupant = match name.map(|name| status(&found.descriptor, name.bytes())) {
            None | Some(Err(Errno::NOENT)) => None,
            Some(status) => Some(status?),
        };
        Ok(Writable { found, occupant })
    }

    /// The same, for a change that takes away what has the name.
    fn admit_removal(&self, folder: NodeId, name: Name<'_>) -> Result<Writable> {
        let place = self.admit(folder, Some(name))?;
        let is_pinned = place.occupant.is_some_and(|occupant| self.tree.pinned.contains(&Identity::of(&occupant)));
        if is_pinned { Err(Errno::BUSY) } else { Ok(place) }
    }

    pub(super) fn open_to_write(&self, node: NodeId, flags: OFlags) -> Result<Found> {
        let found = self.admit(node, None)?.found;
        Ok(Found { descriptor: found.reopen(flags)?, ..found })
    }

    pub(super) fn create(
        &mut self,
        folder: NodeId,
        name: Name<'_>,
        flags: OFlags,
        mode: u32,
    ) -> Result<(EntryOut, OwnedFd)> {
        let place = self.admit(folder, Some(name))?.found;
        let flags = flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = fs::openat(&place.descriptor, name.bytes(), flags, harmless(mode, FileType::RegularFile))?;
        Ok((self.tree.enter(place.share, folder, name, &status(&file, b"")?)?, file))
    }

    pub(super) fn make(&mut self, folder: NodeId, name: Name<'_>, new: New<'_>) -> Result<EntryOut> {
        let place = self.admit(folder, Some(name))?.found;
        let (at, path) = (&place.descriptor, name.bytes());
        match new {
            New::Folder(mode) => fs::mkdirat(at, path, harmless(mode, FileType::Directory)),
            New::Node(mode) => match FileType::from_raw_mode(mode) {
                kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) => {
                    fs::mknodat(at, path, kind, harmless(mode, kind), 0)
                }
                _ => Err(Errno::PERM),
            },
            New::Symlink(target) => fs::symlinkat(target, at, path),
            // The new name could be written through, so the old one must be writable too.
            New::HardLink(source) => match self.admit(source, None)?.found {
                source if source.share != place.share => Err(Errno::XDEV),
                source => fs::linkat(CWD, magic_path(&source.descriptor), at, path, AtFlags::SYMLINK_FOLLOW),
            },
        }?;
        self.tree.look_in(&place, folder, name)
    }

    pub(super) fn remove(&mut self, folder: NodeId, name: Name<'_>, flags: AtFlags) -> Result<()> {
        let place = self.admit_removal(folder, name)?;
        fs::unlinkat(&place.found.descriptor, name.bytes(), flags)?;
        self.note_unlinked(&place, folder, name);
        Ok(())
    }

    fn note_unlinked(&mut self, place: &Writable, folder: NodeId, name: Name<'_>) {
        let Some(occupant) = &place.occupant else { return };
        let identity = Identity::of(occupant);
        self.tree.nodes.removed(place.found.share, identity, folder, name);
        if occupant.stx_nlink <= 1 || identity.kind() == FileType::Directory {
            self.tree.nodes.deleted(place.found.share, identity);
        }
    }

    pub(super) fn rename(&mut self, from: (NodeId, Name<'_>), to: (NodeId, Name<'_>), flags: u32) -> Result<()> {
        let known = RenameFlags::NOREPLACE | RenameFlags::EXCHANGE;
        let flags =
            Some(RenameFlags::from_bits_retain(flags)).filter(|flags| known.contains(*flags)).ok_or(Errno::INVAL)?;
        let (old, new) = (self.admit_removal(from.0, from.1)?, self.admit_removal(to.0, to.1)?);
        let share = old.found.share;
        if share != new.found.share {
            return Err(Errno::XDEV);
        }
        fs::renameat_with(&old.found.descriptor, from.1.bytes(), &new.found.descriptor, to.1.bytes(), flags)?;
        let identities = [&old, &new].map(|place| place.occupant.as_ref().map(Identity::of));
        let mut moves = vec![(identities[0], from, to)];
        match identities {
            // Two links to one file both stay.
            [moved, replaced] if moved == replaced => return Ok(()),
            [_, replaced] if flags.contains(RenameFlags::EXCHANGE) => moves.push((replaced, to, from)),
            _ => self.note_unlinked(&new, to.0, to.1),
        }
        for (identity, from, to) in moves.into_iter().filter_map(|(identity, from, to)| Some((identity?, from, to))) {
            self.tree.nodes.placed(share, identity, to.0, to.1);
            self.tree.nodes.removed(share, identity, from.0, from.1);
        }
        Ok(())
    }

    /// A change of owner succeeds and does nothing, so that `tar` and `cp -p` work for guest root.
    pub(super) fn set_attributes(&self, node: NodeId, wanted: &SetAttr) -> Result<Statx> {
        let found = self.admit(node, None)?.found;
        let (path, has) = (magic_path(&found.descriptor), |field| wanted.valid & field != 0);
        if has(set::MODE) {
            match found.kind() {
                FileType::Symlink => Err(Errno::OPNOTSUPP),
                kind => fs::chmodat(CWD, &path, harmless(wanted.mode, kind), AtFlags::empty()),
            }?;
        }
        if has(set::SIZE) {
            // Through its handle, a file can be cut even after it has lost its write permission.
            match self.handles.get(wanted.handle) {
                Ok(handle) if has(set::HANDLE) && handle.node == node => fs::ftruncate(&handle.file, wanted.size),
                _ => fs::ftruncate(found.reopen(OFlags::WRONLY)?, wanted.size),
            }?;
        }
        if has(set::ATIME | set::MTIME) {
            let time = |index: usize, given, now| match () {
                () if has(now) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
                () if has(given) => {
                    Timespec { tv_sec: wanted.seconds[index], tv_nsec: wanted.nanoseconds[index].into() }
                }
                () => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
            };
            let (last_access, last_modification) =
                (time(0, set::ATIME, set::ATIME_NOW), time(1, set::MTIME, set::MTIME_NOW));
            fs::utimensat(CWD, &path, &Timestamps { last_access, last_modification }, AtFlags::empty())?;
        }
        status(&found.descriptor, b"")
    }
}
