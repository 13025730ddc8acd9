//! virtio-fs. The file server works on the queues itself; this only tells it where they are.

use super::{Description, Device, Memory, Ring};
use anyhow::Result;
use sbx_protocol::SHARES_TAG;
use std::os::unix::net::UnixStream;
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_queue::QueueT;
use vm_memory::{GuestAddress, GuestMemoryBackend};

/// The high-priority queue, and one for requests.
const QUEUES: [u16; 2] = [1024; 2];
const TAG_SIZE: usize = 36;

pub struct Fs(Frontend);

impl Fs {
    pub fn new(socket: UnixStream, memory: &Memory) -> Result<Self> {
        let mut server = Frontend::from_stream(socket, QUEUES.len() as u64);
        server.set_owner()?;
        server.get_features()?;
        let offered = server.get_protocol_features()?;
        server.set_protocol_features(offered & VhostUserProtocolFeatures::MQ)?;
        server.set_mem_table(
            &memory.iter().map(VhostUserMemoryRegionInfo::from_guest_region).collect::<Result<Vec<_>, _>>()?,
        )?;
        Ok(Self(server))
    }
}

impl Device for Fs {
    fn describe(&self) -> Description {
        let mut config = SHARES_TAG.as_bytes().to_vec();
        config.resize(TAG_SIZE, 0);
        config.extend(1u32.to_le_bytes());
        Description { id: virtio_bindings::virtio_ids::VIRTIO_ID_FS, features: 0, queues: &QUEUES, config }
    }

    fn start(&mut self, features: u64, rings: &[Ring], memory: &Memory) -> Result<()> {
        self.0.set_features(features | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits())?;
        for (index, Ring { queue, kick, done }) in rings.iter().enumerate().filter(|(_, ring)| ring.queue.ready()) {
            let ours = |address| memory.get_host_address(GuestAddress(address)).map(|pointer| pointer as u64);
            let place = VringConfigData {
                queue_max_size: queue.max_size(),
                queue_size: queue.size(),
                desc_table_addr: ours(queue.desc_table())?,
                avail_ring_addr: ours(queue.avail_ring())?,
                used_ring_addr: ours(queue.used_ring())?,
                ..Default::default()
            };
            self.0.set_vring_num(index, queue.size())?;
            self.0.set_vring_addr(index, &place)?;
            self.0.set_vring_base(index, queue.next_avail())?;
            self.0.set_vring_call(index, done)?;
            self.0.set_vring_kick(index, kick)?;
            self.0.set_vring_enable(index, true)?;
        }
        Ok(())
    }

    /// Asking where a queue has got to is what stops it.
    fn stop(&mut self) -> Result<()> {
        Ok((0..QUEUES.len()).try_for_each(|index| self.0.get_vring_base(index).map(drop))?)
    }

    fn work(&mut self, _: &mut [Ring], _: &Memory) -> Result<()> {
        Ok(())
    }

    fn is_served_here(&self) -> bool {
        false
    }
}
