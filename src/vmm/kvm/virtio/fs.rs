//! virtio-fs. Each request is passed to the file server as a plain FUSE message, so that never sees the guest's RAM.

use super::queue::Chain;
use super::{Description, Device, Memory, Ring};
use anyhow::{Context, Result, ensure};
use sbx_protocol::SHARES_TAG;
use sbx_protocol::shares::{MAX_FUSE_MESSAGE, REQUEST_HEADER, has_reply};
use std::io::{BufReader, Read, Write};
use std::os::unix::net::UnixStream;

/// The high-priority queue, and one for requests.
const QUEUES: [u16; 2] = [1024; 2];
const TAG_SIZE: usize = 36;

pub struct Fs {
    server: BufReader<UnixStream>,
    message: Vec<u8>,
}

impl Fs {
    pub fn new(server: UnixStream) -> Self {
        Self { server: BufReader::new(server), message: Vec::new() }
    }

    /// Returns the length of the reply. The file server handles one request at a time, so this waits for it.
    fn forward(&mut self, chain: Chain<'_>, memory: &Memory) -> Result<u32> {
        let mut request = chain.clone().reader::<()>(memory)?;
        let length = request.available_bytes();
        ensure!((REQUEST_HEADER..=MAX_FUSE_MESSAGE).contains(&length), "a request has {length} bytes");
        self.message.resize(self.message.len().max(length), 0);
        let message = &mut self.message[..length];
        request.read_exact(message)?;
        message[..4].copy_from_slice(&(length as u32).to_le_bytes());
        self.server.get_ref().write_all(message).context("the file server has gone")?;
        if !has_reply(message) {
            return Ok(0);
        }
        let mut length = [0; 4];
        self.server.read_exact(&mut length).context("the file server has gone")?;
        let size = u32::from_le_bytes(length) as usize;
        ensure!((length.len()..=MAX_FUSE_MESSAGE).contains(&size), "a reply has {size} bytes");
        self.message.resize(self.message.len().max(size), 0);
        self.message[..4].copy_from_slice(&length);
        self.server.read_exact(&mut self.message[4..size])?;
        let mut room = chain.writer::<()>(memory)?;
        let size = size.min(room.available_bytes());
        room.write_all(&self.message[..size])?;
        Ok(size as u32)
    }
}

impl Device for Fs {
    fn describe(&self) -> Description {
        let mut config = SHARES_TAG.as_bytes().to_vec();
        config.resize(TAG_SIZE, 0);
        config.extend(1u32.to_le_bytes());
        Description { id: virtio_bindings::virtio_ids::VIRTIO_ID_FS, features: 0, queues: &QUEUES, config }
    }

    fn work(&mut self, rings: &mut [Ring], memory: &Memory) -> Result<()> {
        rings.iter_mut().try_for_each(|ring| ring.serve(memory, |chain| self.forward(chain, memory).map(Some)))
    }
}
