//! The file server as a vhost-user device: it takes requests off the guest's queues.

use crate::server::{Buffers, Server, Ticket};
use anyhow::{Result, anyhow};
use sbx_base::sync::lock;
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tracing::{debug, warn};
use vhost::vhost_user::message::{VhostTransferStateDirection, VhostTransferStatePhase};
use vhost::vhost_user::{Listener, VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackendMut, VhostUserDaemon, VringMutex, VringState, VringT};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{QueueOwnedT, QueueT};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryBackend, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::timerfd::TimerFd;
use zerocopy::IntoBytes;

/// How often a lock that the host holds is tried again.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// The numbers before it are the queues' and the exit event's.
const RETRY_EVENT: u16 = 3;

/// A file that stays open counts as written once it has had no write for this long.
const WRITER_IDLE_TIMEOUT: Duration = Duration::from_secs(1);

struct Device {
    server: Server,
    memory: GuestMemoryAtomic<GuestMemoryMmap>,
    parked: HashMap<Ticket, Parked>,
    retry_timer: TimerFd,
}

/// A request that waits for a lock. The guest's queue goes on without it.
struct Parked {
    ring: VringMutex,
    head: u16,
    descriptors: Vec<Descriptor>,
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
pub fn serve(server: Server, listener: UnixListener, control: UnixStream) -> Result<()> {
    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    let retry_timer = TimerFd::new()?;
    let timer_descriptor = retry_timer.as_raw_fd();
    let device = Device { server, memory: memory.clone(), parked: HashMap::new(), retry_timer };
    let failed = |error: vhost_user_backend::Error| anyhow!("{error}");
    let device = Arc::new(Mutex::new(device));
    let lent = device.clone();
    std::thread::spawn(move || {
        let ended = crate::control::serve(control, |work| {
            let mut device = lock(&lent);
            work(&mut device.server);
            exit_if_broken(device.complete_parked());
        });
        let Err(error) = ended else { return };
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::UnexpectedEof) {
            debug!("the supervisor has closed the control socket");
        } else {
            warn!("the file server's control socket has failed: {error:#}");
        }
    });
    let watched = device.clone();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(WRITER_IDLE_TIMEOUT);
            if let Err(error) = lock(&watched).server.flush_idle() {
                warn!(%error, "cannot update the record of changes");
            }
        }
    });
    let mut daemon = VhostUserDaemon::new("files".into(), device.clone(), memory).map_err(failed)?;
    for handler in daemon.get_epoll_handlers() {
        handler.register_listener(timer_descriptor, EventSet::IN, RETRY_EVENT.into())?;
    }
    daemon.start(&mut Listener::from(listener)).map_err(failed)?;
    let ended = daemon.wait();
    // Dropping it would wait for the queues' thread, which has no reason to end.
    std::mem::forget(daemon);
    lock(&device).server.close_all_steps()?;
    match ended {
        Err(vhost_user_backend::Error::HandleRequest(vhost::vhost_user::Error::Disconnected)) => Ok(()),
        other => other.map_err(failed),
    }
}

fn exit_if_broken(outcome: Result<()>) {
    if let Err(error) = outcome {
        // The supervisor sees this process end, and stops the VM.
        tracing::error!("the guest broke its queue: {error}");
        std::process::exit(1);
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

fn complete(ring: &mut VringState, head: u16, length: usize) -> Result<()> {
    ring.add_used(head, length as u32)?;
    if ring.needs_notification()? {
        ring.signal_used_queue()?;
    }
    Ok(())
}

impl Device {
    fn drain(&mut self, shared_ring: &VringMutex) -> Result<()> {
        let memory = self.memory.memory();
        let mut ring = shared_ring.get_mut();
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
                let length = self.server.handle_request(given, room);
                match self.server.deferred() {
                    Some(ticket) => {
                        if self.parked.is_empty() {
                            self.retry_timer.reset(RETRY_INTERVAL, None)?;
                        }
                        self.parked.insert(ticket, Parked { ring: shared_ring.clone(), head, descriptors });
                    }
                    None => complete(&mut ring, head, length)?,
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

    /// Replies to the requests that have stopped waiting.
    fn complete_parked(&mut self) -> Result<()> {
        let memory = self.memory.memory();
        for (ticket, reply) in self.server.take_late_replies() {
            let Some(parked) = self.parked.remove(&ticket) else { continue };
            let mut ring = parked.ring.get_mut();
            // Every wait is ended before a guest is paused, so a queue that has stopped has been reset.
            if ring.get_queue().ready() {
                let length = buffers(&memory, &parked.descriptors)?.1.copy_in(reply.as_bytes());
                complete(&mut ring, parked.head, length)?;
            }
        }
        Ok(())
    }

    fn retry(&mut self) -> Result<()> {
        self.server.retry_waits();
        // Setting the timer also clears its event.
        if self.parked.is_empty() {
            self.retry_timer.clear()?;
        } else {
            self.retry_timer.reset(RETRY_INTERVAL, None)?;
        }
        Ok(())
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

    fn handle_event(&mut self, event: u16, _: EventSet, rings: &[VringMutex], _: usize) -> io::Result<()> {
        let outcome = match rings.get(usize::from(event)) {
            Some(ring) => self.drain(ring),
            None => self.retry(),
        };
        exit_if_broken(outcome.and_then(|()| self.complete_parked()));
        Ok(())
    }
}
