//! One virtqueue, with the events that signal requests and completions.

use super::Memory;
use super::registers::QueueSetup;
use anyhow::{Result, ensure};
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};
use vm_memory::GuestAddress;
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

pub type Chain<'a> = DescriptorChain<&'a Memory>;

pub struct Ring {
    pub queue: Queue,
    pub kick: EventFd,
    pub done: EventFd,
}

impl Ring {
    pub fn new(max_size: u16) -> Result<Self> {
        Ok(Self { queue: Queue::new(max_size)?, kick: EventFd::new(EFD_NONBLOCK)?, done: EventFd::new(EFD_NONBLOCK)? })
    }

    /// Takes a copy of the driver's settings, so that no later write can change what was checked.
    pub fn open(&mut self, setup: &QueueSetup, event_index: bool, memory: &Memory) -> Result<()> {
        let queue = &mut self.queue;
        let [descriptors, available, used] = setup.addresses.map(GuestAddress);
        queue.reset();
        if setup.is_enabled {
            queue.try_set_size(setup.size)?;
            queue.try_set_desc_table_address(descriptors)?;
            queue.try_set_avail_ring_address(available)?;
            queue.try_set_used_ring_address(used)?;
            queue.set_event_idx(event_index);
            queue.set_ready(true);
            ensure!(queue.is_valid(memory), "a queue lies outside RAM");
        }
        Ok(())
    }

    /// Goes on from the last used entry. Every device completes requests in order, and has none in flight while paused.
    pub fn catch_up(&mut self, memory: &Memory) -> Result<()> {
        if self.queue.ready() {
            let position = self.queue.used_idx(memory, std::sync::atomic::Ordering::Acquire)?.0;
            self.queue.set_next_avail(position);
            self.queue.set_next_used(position);
        }
        Ok(())
    }

    /// Hands each request to `handle`, which says how much it wrote, or `None` to leave it for later.
    pub fn serve<'a>(
        &mut self,
        memory: &'a Memory,
        mut handle: impl FnMut(Chain<'a>) -> Result<Option<u32>>,
    ) -> Result<()> {
        if !self.queue.ready() {
            return Ok(());
        }
        let mut was_announced = false;
        for _ in 0..=self.queue.size() {
            let Some(chain) = self.queue.iter(memory)?.next() else {
                ensure!(!was_announced, "a queue announces requests that it does not hold");
                was_announced = self.queue.enable_notification(memory)?;
                if was_announced { continue } else { return Ok(()) }
            };
            let head = chain.head_index();
            let Some(written) = handle(chain)? else {
                self.queue.go_to_previous_position();
                return Ok(());
            };
            was_announced = false;
            self.queue.add_used(memory, head, written)?;
            if self.queue.needs_notification(memory)? {
                self.done.write(1)?;
            }
        }
        // There may be more, but the device's other queues have their turn first.
        Ok(self.kick.write(1)?)
    }
}
