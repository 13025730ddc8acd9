//! The file server as a vhost-user device: it takes requests off the guest's queues.

use crate::server::{Buffers, Server};
use anyhow::{Result, anyhow};
use sbx_base::sync::lock;
use std::fs::File;
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use vhost::vhost_user::message::{VhostTransferStateDirection, VhostTransferStatePhase};
use vhost::vhost_user::{Listener, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackendMut, VhostUserDaemon, VringMutex, VringT};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{QueueOwnedT, QueueT};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryBackend, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;

struct Device {
    server: Arc<Mutex<Server>>,
    memory: GuestMemoryAtomic<GuestMemoryMmap>,
}

/// The listener for [`serve`], and the VMM's end of a connection that is waiting on it. `private` is a private folder.
pub fn connect(private: &File) -> io::Result<(UnixListener, UnixStream)> {
    // vhost-user wants to accept its connection. The socket has a name only until that is queued.
    let path = format!("{}/files.sock", sbx_host::fs::path_to(private));
    // A start that was killed may have left one. If it stays, binding fails and says so.
    let _ = std::fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    let connection = UnixStream::connect(&path)?;
    std::fs::remove_file(&path)?;
    Ok((listener, connection))
}

/// Serves the one VM that is waiting on `listener`, until it hangs up.
pub fn serve(server: Arc<Mutex<Server>>, listener: UnixListener) -> Result<()> {
    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    let device = Arc::new(Mutex::new(Device { server, memory: memory.clone() }));
    let failed = |error: vhost_user_backend::Error| anyhow!("{error}");
    let mut daemon = VhostUserDaemon::new("files".into(), device, memory).map_err(failed)?;
    daemon.start(&mut Listener::from(listener)).map_err(failed)?;
    let ended = daemon.wait();
    // Dropping it would wait for the queues' thread, which has no reason to end.
    std::mem::forget(daemon);
    match ended {
        Err(vhost_user_backend::Error::HandleRequest(vhost::vhost_user::Error::Disconnected)) => Ok(()),
        other => other.map_err(failed),
    }
}

/// What the guest gave to read, and the room that it gave for the reply.
fn buffers<'a>(memory: &'a GuestMemoryMmap, descriptors: &[Descriptor]) -> Result<(Buffers<'a>, Buffers<'a>)> {
    let mut given = Buffers::default();
    let mut room = Buffers::default();
    for descriptor in descriptors {
        let buffers = if descriptor.is_write_only() { &mut room } else { &mut given };
        for slice in GuestMemoryBackend::get_slices(memory, descriptor.addr(), descriptor.len() as usize) {
            buffers.push(slice?);
        }
    }
    Ok((given, room))
}

impl Device {
    fn drain(&self, ring: &VringMutex) -> Result<()> {
        let memory = self.memory.memory();
        let mut ring = ring.get_mut();
        if !ring.get_queue().ready() {
            return Ok(());
        }
        let mut was_idle = false;
        loop {
            ring.disable_notification()?;
            let mut served = 0;
            while let Some(chain) = ring.get_queue_mut().iter(&*memory)?.next() {
                let head = chain.head_index();
                let descriptors = Vec::from_iter(chain);
                let (given, room) = buffers(&memory, &descriptors)?;
                let length = lock(&self.server).handle_request(given, room);
                ring.add_used(head, length as u32)?;
                if ring.needs_notification()? {
                    ring.signal_used_queue()?;
                }
                served += 1;
            }
            if !ring.enable_notification()? {
                return Ok(());
            }
            anyhow::ensure!(served > 0 || !was_idle, "the queue announces requests that it does not hold");
            was_idle = served == 0;
        }
    }
}

impl VhostUserBackendMut for Device {
    type Bitmap = ();
    type Vring = VringMutex;

    /// One for requests, and one for those that take no reply.
    fn num_queues(&self) -> usize {
        2
    }

    fn max_queue_size(&self) -> usize {
        1024
    }

    fn features(&self) -> u64 {
        let virtio: u64 =
            [VIRTIO_F_VERSION_1, VIRTIO_RING_F_INDIRECT_DESC, VIRTIO_RING_F_EVENT_IDX].iter().map(|bit| 1 << bit).sum();
        // QEMU saves a guest only if its writes could be logged. It never asks for that of one that is paused.
        virtio | (VhostUserVirtioFeatures::PROTOCOL_FEATURES | VhostUserVirtioFeatures::LOG_ALL).bits()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        use VhostUserProtocolFeatures as Features;
        Features::MQ | Features::REPLY_ACK | Features::LOG_SHMFD | Features::DEVICE_STATE
    }

    /// QEMU gets none: the supervisor asks for the state itself, whichever the backend.
    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> io::Result<Option<File>> {
        Ok(None)
    }

    fn check_device_state(&self) -> io::Result<()> {
        Ok(())
    }

    fn set_event_idx(&mut self, _: bool) {}

    fn update_memory(&mut self, memory: GuestMemoryAtomic<GuestMemoryMmap>) -> io::Result<()> {
        self.memory = memory;
        Ok(())
    }

    fn handle_event(&mut self, _: u16, _: EventSet, rings: &[VringMutex], _: usize) -> io::Result<()> {
        // The first queue has the files that the guest has forgotten, whose room and names a later request may need.
        if let Err(error) = rings.iter().try_for_each(|ring| self.drain(ring)) {
            // The supervisor sees this process end, and stops the VM.
            tracing::error!("the guest broke its queue: {error}");
            std::process::exit(1);
        }
        Ok(())
    }
}
