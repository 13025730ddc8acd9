//! Writes new copies through to the disk at once, on a thread of its own, so that the guest does not wait for it.

use super::blob_store::BlobStore;
use super::{Object, Recorder};
use rustix::fs::{self, OFlags};
use rustix::io::Result;
use sbx_host::fs::errno;
use std::fs::File;
use std::sync::mpsc::{Receiver, Sender, channel};

/// For more than this, one flush of the file system is quicker.
const MAX_SINGLE_FLUSHES: usize = 16;

/// The thread starts with the first copy, and ends when this is dropped.
#[derive(Default)]
pub struct Flusher(Option<Sender<Object>>);

fn flush(blob_store: &BlobStore, event_log: &File, objects: &[Object]) -> Result<()> {
    if objects.len() > MAX_SINGLE_FLUSHES {
        return sbx_host::fs::sync_file_system(&blob_store.0).map_err(errno);
    }
    // A link has no data of its own, and a copy may be gone again already.
    for file in objects.iter().filter_map(|object| blob_store.open(*object).ok()?.reopen(OFlags::RDONLY).ok()) {
        fs::fsync(file)?;
    }
    fs::fsync(&blob_store.0)?;
    // Where `fsync` stops at the drive's cache, this empties that for them all.
    sbx_host::fs::sync_file(event_log)
}

fn run(blob_store: &BlobStore, event_log: &File, queue: &Receiver<Object>) {
    while let Ok(first) = queue.recv() {
        let objects = Vec::from_iter([first].into_iter().chain(queue.try_iter()));
        if let Err(error) = flush(blob_store, event_log, &objects) {
            tracing::warn!(%error, "cannot flush the copies for undo");
        }
    }
}

impl Recorder {
    pub(super) fn flush_soon(&mut self, object: Object) -> Result<()> {
        if self.flusher.0.is_none() {
            let blob_store = BlobStore(self.blob_store.0.try_clone().map_err(errno)?);
            let event_log = self.event_log.file.try_clone().map_err(errno)?;
            let (sender, queue) = channel();
            std::thread::Builder::new().spawn(move || run(&blob_store, &event_log, &queue)).map_err(errno)?;
            self.flusher.0 = Some(sender);
        }
        self.flusher.0.iter().try_for_each(|sender| sender.send(object)).map_err(|_| rustix::io::Errno::IO)
    }
}
