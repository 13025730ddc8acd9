//! A virtio console with one named port, joined to a socket.

use super::{Description, Device, Memory, Ring};
use anyhow::{Result, bail};
use std::io::{ErrorKind, Read, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

const MULTIPORT: u64 = 1 << 1;
const CHUNK: usize = 64 << 10;

/// The events on the control queues.
const DEVICE_READY: u16 = 0;
const PORT_ADD: u16 = 1;
const PORT_READY: u16 = 3;
const PORT_OPEN: u16 = 6;
const PORT_NAMED: u16 = 7;

pub struct Console {
    name: &'static str,
    socket: UnixStream,
    /// The events to send on the control queue, last first. The guest's next event replaces them.
    announcements: &'static [u16],
    /// Read from the socket; `unread` is the part that the guest has yet to get.
    inbox: Vec<u8>,
    unread: Range<usize>,
    outbox: Vec<u8>,
    /// How much of the guest's current buffer the socket has taken.
    sent: usize,
}

/// `None` if the socket has to be waited for.
fn transferred(result: std::io::Result<usize>) -> Result<Option<usize>> {
    match result {
        Ok(0) => bail!("a port was closed"),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => Ok(Some(other?)),
    }
}

impl Console {
    pub fn new(name: &'static str, socket: UnixStream) -> Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            name,
            socket,
            announcements: &[],
            inbox: vec![0; CHUNK],
            unread: 0..0,
            outbox: vec![0; CHUNK],
            sent: 0,
        })
    }

    fn control(&mut self, to_guest: &mut Ring, from_guest: &mut Ring, memory: &Memory) -> Result<()> {
        from_guest.serve(memory, |chain| {
            let [_, _, event, _]: [u16; 4] = chain.reader::<()>(memory)?.read_obj()?;
            match event {
                DEVICE_READY => self.announcements = &[PORT_ADD],
                PORT_READY => self.announcements = &[PORT_NAMED, PORT_OPEN],
                _ => {}
            }
            Ok(Some(0))
        })?;
        to_guest.serve(memory, |chain| {
            let Some((event, rest)) = self.announcements.split_last() else { return Ok(None) };
            self.announcements = rest;
            let name = if *event == PORT_NAMED { self.name } else { "" };
            let message = [&[0; 4][..], &event.to_le_bytes(), &[1, 0], name.as_bytes()].concat();
            chain.writer::<()>(memory)?.write_all(&message)?;
            Ok(Some(message.len() as u32))
        })
    }

    fn receive(&mut self, ring: &mut Ring, memory: &Memory) -> Result<()> {
        ring.serve(memory, |chain| {
            if self.unread.is_empty() {
                let Some(count) = transferred(self.socket.read(&mut self.inbox))? else { return Ok(None) };
                self.unread = 0..count;
            }
            let count = chain.writer::<()>(memory)?.write(&self.inbox[self.unread.clone()])?;
            self.unread.start += count;
            Ok(Some(count as u32))
        })
    }

    fn send(&mut self, ring: &mut Ring, memory: &Memory) -> Result<()> {
        ring.serve(memory, |chain| {
            let whole = chain.reader::<()>(memory)?;
            while self.sent < whole.available_bytes() {
                let count = whole.clone().split_at(self.sent)?.read(&mut self.outbox)?;
                let Some(count) = transferred(self.socket.write(&self.outbox[..count]))? else { return Ok(None) };
                self.sent += count;
            }
            self.sent = 0;
            Ok(Some(0))
        })
    }
}

impl Device for Console {
    fn describe(&self) -> Description {
        let id = virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;
        // No columns or rows, and at most one port.
        let config = [0u32, 1, 0].map(u32::to_le_bytes).concat();
        Description { id, features: MULTIPORT, queues: &[128, 128, 8, 8], config }
    }

    fn work(&mut self, rings: &mut [Ring], memory: &Memory) -> Result<()> {
        let [receive, send, control_to_guest, control_from_guest] = rings else { bail!("a console has four queues") };
        self.control(control_to_guest, control_from_guest, memory)?;
        self.send(send, memory)?;
        self.receive(receive, memory)
    }

    fn stop(&mut self) {
        self.announcements = &[];
        self.sent = 0;
    }

    fn socket(&self) -> Option<RawFd> {
        Some(self.socket.as_raw_fd())
    }
}
