//! Refuses the requests that would eat into the reserve of the host's disk. Removing and renaming stay possible.

use super::Server;
use super::nodes::NodeId;
use crate::fuse::translate;
use crate::fuse::{Arguments, FallocateIn, InHeader, SetAttr, Transfer, WRITE_FROM_CACHE, opcode, set};
use rustix::io::{Errno, Result};
use sbx_base::disk_reserve::{self, Space};
use sbx_host::fs::{Allocation, DeviceId};

/// Small writes ask for this much at a time, since on a network file system each question is a round trip.
const STEP: u64 = 1 << 20;

/// What may be written to one device before its free space is asked for again.
#[derive(Default)]
pub struct Credit {
    device: DeviceId,
    bytes: u64,
}

impl Server {
    pub(super) fn check_room(&mut self, header: &InHeader, mut arguments: Arguments<'_>) -> Result<()> {
        match header.opcode {
            opcode::WRITE => self.check_write(header.node, &arguments.take()?),
            opcode::FALLOCATE => {
                let request: FallocateIn = arguments.take()?;
                let frees = translate::allocation(request.mode)? == Allocation::PunchHole;
                let file = self.find(header.node)?.file;
                if frees || disk_reserve::fits(file.file_system(), request.length) { Ok(()) } else { Err(Errno::NOSPC) }
            }
            opcode::CREATE | opcode::MKDIR | opcode::MKNOD | opcode::SYMLINK | opcode::LINK => {
                self.check_step(header.node)
            }
            // Or the file would be emptied, and its new content then refused.
            opcode::SETATTR if arguments.take().is_ok_and(|it: SetAttr| it.valid & set::SIZE != 0 && it.size == 0) => {
                self.check_step(header.node)
            }
            _ => Ok(()),
        }
    }

    fn check_step(&self, node: NodeId) -> Result<()> {
        if disk_reserve::fits(self.writable(node)?.file.file_system(), STEP) { Ok(()) } else { Err(Errno::NOSPC) }
    }

    fn check_write(&mut self, node: NodeId, request: &Transfer) -> Result<()> {
        let device = self.tree.nodes.get(node)?.identity.device;
        let size = u64::from(request.size);
        if self.credit.device != device || self.credit.bytes < size {
            let space = Space::of(self.find(node)?.file.file_system());
            let bytes = size.max(STEP);
            if bytes > space.headroom() {
                // A program that wrote through a mapping cannot be told any more, so that may take half of the reserve.
                let is_saved = request.flags & WRITE_FROM_CACHE != 0 && space.free >= space.reserve / 2 + size;
                return if is_saved { Ok(()) } else { Err(Errno::NOSPC) };
            }
            self.credit = Credit { device, bytes };
        }
        self.credit.bytes -= size;
        Ok(())
    }
}
