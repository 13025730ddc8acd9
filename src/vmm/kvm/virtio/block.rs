//! A disk, backed by a file. It never reads or writes past that file's end.

use super::queue::Chain;
use super::{Description, Device, Memory, Ring};
use anyhow::{Context, Result};
use rustix::fs::FallocateFlags;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use virtio_bindings::virtio_blk::*;
use virtio_queue::{Reader, Writer};

const SECTOR: u64 = 512;
const QUEUE: u16 = 256;
/// Data passes through a buffer of this size.
const CHUNK: usize = 128 << 10;

pub struct Block {
    file: File,
    size: u64,
    writable: bool,
    buffer: Vec<u8>,
}

impl Block {
    pub fn new(file: File, writable: bool) -> Result<Self> {
        let length = u64::try_from(rustix::fs::fstat(&file)?.st_size)?;
        Ok(Self { size: length / SECTOR * SECTOR, file, writable, buffer: vec![0; CHUNK] })
    }

    /// The offset of `sector`, if `length` bytes from there are on the disk.
    fn locate(&self, sector: u64, length: u64) -> io::Result<u64> {
        let fits = |start: &u64| start.checked_add(length).is_some_and(|end| end <= self.size);
        sector.checked_mul(SECTOR).filter(fits).ok_or_else(|| ErrorKind::InvalidInput.into())
    }

    fn in_chunks(
        &mut self,
        sector: u64,
        length: usize,
        mut each: impl FnMut(&File, &mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let start = self.locate(sector, length as u64)?;
        (0..length)
            .step_by(CHUNK)
            .try_for_each(|done| each(&self.file, &mut self.buffer[..CHUNK.min(length - done)], start + done as u64))
    }

    fn execute(&mut self, request: &mut Reader<'_>, data: &mut Writer<'_>) -> io::Result<()> {
        let [kind, _reserved]: [u32; 2] = request.read_obj()?;
        let sector: u64 = request.read_obj()?;
        match kind {
            VIRTIO_BLK_T_IN => self.in_chunks(sector, data.available_bytes(), |file, chunk, offset| {
                file.read_exact_at(chunk, offset).and_then(|()| data.write_all(chunk))
            }),
            VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD if !self.writable => Err(ErrorKind::ReadOnlyFilesystem.into()),
            VIRTIO_BLK_T_OUT => self.in_chunks(sector, request.available_bytes(), |file, chunk, offset| {
                request.read_exact(chunk).and_then(|()| file.write_all_at(chunk, offset))
            }),
            VIRTIO_BLK_T_FLUSH => self.file.sync_data(),
            VIRTIO_BLK_T_DISCARD => {
                let sector = request.read_obj()?;
                let length = u64::from(request.read_obj::<u32>()?) * SECTOR;
                // It is only advice, which the host's file system may not take.
                let _ = rustix::fs::fallocate(
                    &self.file,
                    FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                    self.locate(sector, length)?,
                    length,
                );
                Ok(())
            }
            _ => Err(ErrorKind::Unsupported.into()),
        }
    }

    fn handle(&mut self, chain: Chain<'_>, memory: &Memory) -> Result<u32> {
        let mut request = chain.clone().reader(memory)?;
        let mut data = chain.writer(memory)?;
        let mut status =
            data.split_at(data.available_bytes().checked_sub(1).context("a request has no room for its status")?)?;
        let code = match self.execute(&mut request, &mut data) {
            Ok(()) => VIRTIO_BLK_S_OK,
            Err(error) if error.kind() == ErrorKind::Unsupported => VIRTIO_BLK_S_UNSUPP,
            Err(error) => {
                // The guest can fail requests at will, so only the host's own errors are worth a line.
                if error.raw_os_error().is_some() {
                    tracing::warn!("a request to one of the guest's disks failed: {error}");
                }
                VIRTIO_BLK_S_IOERR
            }
        };
        status.write_all(&[code as u8])?;
        Ok(data.bytes_written() as u32 + 1)
    }
}

impl Device for Block {
    fn describe(&self) -> Description {
        let mut words = [0u32; 15];
        let sectors = self.size / SECTOR;
        words[0] = sectors as u32;
        words[1] = (sectors >> 32) as u32;
        words[3] = u32::from(QUEUE) - 2; // seg_max
        words[9] = 1 << 22; // max_discard_sectors
        words[10] = 1; // max_discard_seg
        words[11] = 8; // discard_sector_alignment: one page
        let own =
            if self.writable { 1 << VIRTIO_BLK_F_FLUSH | 1 << VIRTIO_BLK_F_DISCARD } else { 1 << VIRTIO_BLK_F_RO };
        let id = virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
        let config = words.map(u32::to_le_bytes).concat();
        Description { id, features: own | 1 << VIRTIO_BLK_F_SEG_MAX, queues: &[QUEUE], config }
    }

    fn work(&mut self, rings: &mut [Ring], memory: &Memory) -> Result<()> {
        rings[0].serve(memory, |chain| self.handle(chain, memory).map(Some))
    }
}
