//! A guest's side of virtio-fs, on the host: one queue, and one FUSE request on it at a time.

use crate::fuse::{self, InHeader, OutHeader, opcode};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE, VRING_USED_F_NO_NOTIFY};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vmm_sys_util::eventfd::EventFd;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The first is for requests that take no response.
const QUEUE: usize = 1;
const QUEUE_SIZE: u16 = 16;
/// Where things are in its memory. Every place of the available ring holds zero, the one chain's head.
const DESCRIPTORS: u64 = 0;
const AVAILABLE: u64 = 0x1000;
const USED: u64 = 0x2000;
const REQUEST: u64 = 2 << 20;
const REPLY: u64 = 4 << 20;
const MEMORY: usize = 6 << 20;

pub struct FrontEnd {
    _server: Frontend,
    memory: GuestMemoryMmap,
    kick: EventFd,
    done: EventFd,
    sent: u16,
}

impl FrontEnd {
    pub fn connect(socket: UnixStream) -> anyhow::Result<Self> {
        let file = std::fs::File::from(rustix::fs::memfd_create("queue", rustix::fs::MemfdFlags::CLOEXEC)?);
        file.set_len(MEMORY as u64)?;
        let memory =
            GuestMemoryMmap::from_ranges_with_files([(GuestAddress(0), MEMORY, Some(FileOffset::new(file, 0)))])?;
        let mut server = Frontend::from_stream(socket, 2);
        let kick = EventFd::new(0)?;
        let done = EventFd::new(0)?;
        server.set_owner()?;
        server.get_features()?;
        let offered = server.get_protocol_features()?;
        server.set_protocol_features(offered & VhostUserProtocolFeatures::MQ)?;
        server.set_features(1 << VIRTIO_F_VERSION_1 | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits())?;
        server.set_mem_table(&Result::<Vec<_>, _>::from_iter(
            memory.iter().map(VhostUserMemoryRegionInfo::from_guest_region),
        )?)?;
        let start = memory.get_host_address(GuestAddress(0))? as u64;
        let place = VringConfigData {
            queue_max_size: QUEUE_SIZE,
            queue_size: QUEUE_SIZE,
            desc_table_addr: start + DESCRIPTORS,
            avail_ring_addr: start + AVAILABLE,
            used_ring_addr: start + USED,
            ..Default::default()
        };
        server
            .set_vring_num(QUEUE, QUEUE_SIZE)
            .and(server.set_vring_addr(QUEUE, &place))
            .and(server.set_vring_base(QUEUE, 0))?;
        server
            .set_vring_call(QUEUE, &done)
            .and(server.set_vring_kick(QUEUE, &kick))
            .and(server.set_vring_enable(QUEUE, true))?;
        // Its response shows that all of that has been taken in.
        server.get_features()?;

        let mut vhost_frontend = Self { _server: server, memory, kick, done, sent: 0 };
        let (major, minor) = fuse::VERSION;
        let features = fuse::feature::BIG_WRITES | fuse::feature::MAX_PAGES;
        vhost_frontend.ask::<()>(opcode::INIT, 0, &fuse::InitIn { major, minor, max_readahead: 0, features }, &[0; 48]);
        Ok(vhost_frontend)
    }

    /// Returns once the server is done with it.
    pub fn tell(&mut self, opcode: u32, node: u64, arguments: &(impl IntoBytes + Immutable), rest: &[u8]) {
        // A server may fill all the room that it is given, so a read gets what it asks for, as it does from Linux.
        let wanted = fuse::Transfer::read_from_bytes(arguments.as_bytes()).ok().filter(|_| opcode == opcode::READ);
        let room = size_of::<OutHeader>() as u32 + wanted.map_or(512, |wanted| wanted.size);
        let memory = &self.memory;
        let start = size_of::<InHeader>() + size_of_val(arguments);
        let length = (start + rest.len()) as u32;
        let id = sbx_protocol::AGENT_ID;
        let header = InHeader {
            length,
            opcode,
            unique: 2 + u64::from(self.sent),
            node,
            uid: id,
            gid: id,
            ..InHeader::default()
        };
        memory.write_slice(&[header.as_bytes(), arguments.as_bytes()].concat(), GuestAddress(REQUEST)).unwrap();
        memory.write_slice(rest, GuestAddress(REQUEST + start as u64)).unwrap();
        let chain = [
            Descriptor::new(REQUEST, length, VRING_DESC_F_NEXT as u16, 1),
            Descriptor::new(REPLY, room, VRING_DESC_F_WRITE as u16, 0),
        ];
        for (place, descriptor) in (DESCRIPTORS..).step_by(size_of::<Descriptor>()).zip(chain) {
            memory.write_obj(descriptor, GuestAddress(place)).unwrap();
        }
        self.sent = self.sent.wrapping_add(1);
        memory.store(self.sent, GuestAddress(AVAILABLE + 2), SeqCst).unwrap();
        if memory.load::<u16>(GuestAddress(USED), SeqCst).unwrap() != VRING_USED_F_NO_NOTIFY as u16 {
            self.kick.write(1).unwrap();
        }
        while memory.load::<u16>(GuestAddress(USED + 2), SeqCst).unwrap() != self.sent {
            self.done.read().unwrap();
        }
    }

    /// The request must succeed. Returns the start of the response, and the length of all of it.
    pub fn ask<T: FromBytes + IntoBytes>(
        &mut self,
        opcode: u32,
        node: u64,
        arguments: &(impl IntoBytes + Immutable),
        rest: &[u8],
    ) -> (T, usize) {
        self.tell(opcode, node, arguments, rest);
        let memory = &self.memory;
        let mut header = OutHeader::default();
        let mut response = T::new_zeroed();
        memory.read_slice(header.as_mut_bytes(), GuestAddress(REPLY)).unwrap();
        memory.read_slice(response.as_mut_bytes(), GuestAddress(REPLY + size_of::<OutHeader>() as u64)).unwrap();
        assert_eq!(header.error, 0, "request {opcode} about node {node}");
        (response, header.length as usize - size_of::<OutHeader>())
    }
}
