//! Notices that a folder has left its path while the guest runs, and keeps the guest from working on in it.

use super::Supervisor;
use super::saving::IfInUse;
use super::shutdown::ShutdownKind;
use crate::model::folder_ids;
use crate::model::folder_ids::Role;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use anyhow::Result;
use sbx_base::error::causes;
use sbx_base::sync::lock;
use sbx_workspace::location::HeldFolder;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(100);

pub struct FolderTracker {
    sandbox: Sandbox,
    folders: Mutex<Vec<Followed>>,
    stale: Mutex<Vec<PathBuf>>,
}

struct Followed {
    folder: HeldFolder,
    role: Role,
    /// Absent once it is deleted.
    last_seen: Option<PathBuf>,
}

impl FolderTracker {
    /// It must be made before the file server opens the same paths.
    pub fn new(sandbox: &Sandbox, spec: &Spec) -> Result<Self> {
        // What cannot be opened is reported below, or is a clone's source, which the guest does not need.
        let follow = |(path, role): (PathBuf, Role)| {
            Some(Followed { folder: HeldFolder::open(&path).ok()?, role, last_seen: Some(path) })
        };
        let folders = Vec::from_iter(folder_ids::host_folders(spec).into_iter().filter_map(follow));
        folder_ids::check_shares(sandbox, spec)?;
        Ok(Self { sandbox: sandbox.clone(), folders: folders.into(), stale: Mutex::default() })
    }

    /// The read-only shares that have left their paths.
    pub fn stale(&self) -> Vec<PathBuf> {
        lock(&self.stale).clone()
    }

    /// Records where each folder has gone, and says whether the guest can write one of those.
    fn poll(&self) -> bool {
        let mut is_writable = false;
        let mut stale = Vec::new();
        for followed in lock(&self.folders).iter_mut().filter(|followed| followed.folder.has_left()) {
            let Followed { folder, role, last_seen } = followed;
            is_writable |= *role == Role::Writable;
            if *role == Role::ReadOnly {
                stale.push(folder.path.clone());
            }
            let now = folder.current_path();
            if now != *last_seen {
                tracing::info!("{} has left its path, for {now:?}", folder.path.display());
                if let Err(error) = folder_ids::note_move(&self.sandbox, folder, *role) {
                    tracing::warn!("cannot record that: {}", causes(&error));
                }
                *last_seen = now;
            }
        }
        *lock(&self.stale) = stale;
        is_writable
    }
}

impl Supervisor {
    /// On another thread, since a network mount may hang.
    pub(super) async fn has_lost_a_folder(&self) -> bool {
        let folder_tracker = self.folder_tracker.clone();
        tokio::task::spawn_blocking(move || folder_tracker.poll()).await.unwrap_or(false)
    }

    /// A pause stops the guest's programs at once, and they go on if the folder comes back.
    pub(super) async fn pause_when_moved(self: &Arc<Self>) {
        // A thread of its own, so that a poll wakes no other in an idle sandbox.
        let (lost, is_lost) = tokio::sync::oneshot::channel::<()>();
        let folder_tracker = self.folder_tracker.clone();
        std::thread::spawn(move || {
            while !lost.is_closed() && !folder_tracker.poll() {
                std::thread::sleep(INTERVAL);
            }
        });
        // The thread's end drops the sender, which is the signal.
        let _ = is_lost.await;
        // Nobody would resume one that goes with its command.
        if !self.is_owned
            && let Err(error) = self.pause(IfInUse::CutOff).await
        {
            tracing::warn!("cannot pause: {}", causes(&error));
        }
        self.end(ShutdownKind::Graceful);
    }
}
