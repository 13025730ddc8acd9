//! Begins runs, lets old ones go, and rewrites the event log without its past.

use super::blob_store::BLOB_STORE_FOLDER;
use super::event_log::{self, EVENT_LOG_FILE, MAX_PATHS, Run};
use super::state::Place;
use super::{Event, Object, Recorder};
use crate::rooted_dirs::RootedDirs;
use anyhow::Result;
use sbx_base::time::{HumanDuration, Timestamp};
use sbx_base::versioned_file;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// This many runs that changed something are kept however old they are.
const KEPT_RUNS: usize = 10;

#[derive(Clone, Copy)]
pub struct Retention {
    /// Zero is for ever.
    pub age: HumanDuration,
    pub bytes: u64,
}

#[derive(Default)]
struct Weight {
    latest: Option<Timestamp>,
    paths: usize,
    bytes: u64,
}

pub(super) fn write_event_log(folder: &Path, events: impl IntoIterator<Item = Event>) -> Result<()> {
    let mut text = Vec::new();
    for event in [Event::Version(event_log::VERSION)].into_iter().chain(events) {
        serde_json::to_writer(&mut text, &event)?;
        text.push(b'\n');
    }
    versioned_file::write(&folder.join(EVENT_LOG_FILE), &text)
}

impl Recorder {
    /// Of each run that has anything to keep.
    fn weights(&self) -> BTreeMap<u64, Weight> {
        let mut weights = BTreeMap::<u64, Weight>::new();
        let steps = self.event_log.steps.values().flatten().map(|step| (step.run, step.time));
        for (run, time) in steps.chain(self.event_log.versions.iter().map(|version| (version.run, version.time))) {
            let weight = weights.entry(run).or_default();
            weight.latest = weight.latest.max(Some(time));
            weight.paths += 1;
        }
        for ((run, _), bytes) in &self.event_log.blobs.stored {
            // A later run may need a copy that one which has gone has made.
            if let Some((_, weight)) = weights.range_mut(run..).next() {
                weight.bytes = weight.bytes.saturating_add(*bytes);
            }
        }
        weights
    }

    /// The oldest run to keep, and those before it that go only for want of room. The last with changes always stays.
    fn oldest_kept(&self, retention: Retention) -> (u64, Vec<u64>) {
        let budget = retention.bytes.max(self.rules.scan.settings.undo_limit.0);
        let cutoff = Some(Timestamp::before(retention.age)).filter(|_| !retention.age.0.is_zero());
        let mut oldest = self.event_log.run;
        let mut crowded_out = Vec::new();
        let mut bytes = 0u64;
        let mut paths = 0;
        for (rank, (run, weight)) in self.weights().into_iter().rev().enumerate() {
            bytes = bytes.saturating_add(weight.bytes);
            paths += weight.paths;
            if rank >= KEPT_RUNS && weight.latest < cutoff {
                break;
            } else if rank > 0 && (bytes > budget || paths > MAX_PATHS / 2) {
                crowded_out.push(run);
            } else {
                oldest = run;
            }
        }
        (oldest, crowded_out)
    }

    /// `warn` is told of the runs that go before their time, before they do.
    pub fn begin_run(&mut self, retention: Retention, warn: impl FnOnce(&[u64])) -> Result<()> {
        self.locked(|recorder| recorder.expire_and_begin_run(retention, warn))
    }

    fn expire_and_begin_run(&mut self, retention: Retention, warn: impl FnOnce(&[u64])) -> Result<()> {
        let (oldest, crowded_out) = self.oldest_kept(retention);
        if !crowded_out.is_empty() {
            warn(&crowded_out);
        }
        let mut events = vec![Event::Expired(oldest)];
        events.extend(self.event_log.runs.range(..oldest).map(|(run, _)| Event::Run(*run, None)));
        for (path, steps) in &self.event_log.steps {
            let kept = steps.partition_point(|step| step.run < oldest);
            if kept > 0 {
                events.push(Event::Steps(path.clone(), steps[kept..].into()));
            }
        }
        events
            .push(Event::Run(self.event_log.run + 1, Some(Run { started: Some(Timestamp::now()), is_undone: false })));
        Ok(events.iter().try_for_each(|event| self.record(event))?)
    }

    /// Starts a record in `folder` for a copy of the guest. It sees what this one does, and has nothing to undo yet.
    pub fn copy_view(&self, folder: &Path) -> Result<()> {
        let mut copy = Self::new(RootedDirs(Vec::new()), Self::files(folder)?)?;
        copy.event_log
            .append(&Event::Run(self.event_log.run, Some(Run { started: Some(Timestamp::now()), is_undone: false })))?;
        copy.event_log.append(&Event::Survey(self.rules.scan.clone().into()))?;
        for (path, overlaid) in &self.event_log.overlay_entries {
            overlaid.objects().try_for_each(|object| self.blob_store.copy_to(&copy.blob_store, object))?;
            copy.event_log.append(&Event::Shadow(path.clone(), Some(*overlaid)))?;
        }
        for (path, owner) in &self.event_log.owners {
            copy.event_log.append(&Event::Owner(path.clone(), Some(*owner)))?;
        }
        Ok(())
    }

    /// Rewrites the event log without its past. Only while no file server runs, and with the folder locked.
    pub fn compact(mut self, folder: &Path) -> Result<()> {
        // After a crash, the user may have written to a file that the guest had open.
        for path in Vec::from_iter(self.event_log.steps.keys().filter(|path| self.is_busy(path)).cloned()) {
            self.record(&Event::Unseen(path, true))?;
        }
        self.close_all_steps()?;
        self.collect_blobs();
        let event_log = self.event_log;
        let mut wanted = BTreeSet::from_iter(
            event_log
                .overlay_entries
                .values()
                .chain(event_log.superseded.values())
                .flat_map(|overlaid| overlaid.objects()),
        );
        for blob in event_log.blobs.all.values() {
            if let Place::Vault { object, .. } = blob.place {
                wanted.insert(object);
            }
        }
        let mut events = vec![Event::Survey(self.rules.scan.into())];
        events.extend(event_log.runs.into_iter().map(|(number, run)| Event::Run(number, Some(run))));
        events.extend(event_log.blobs.all.into_iter().map(|(id, blob)| Event::Blob(id, Some(blob))));
        events.extend(event_log.steps.into_iter().map(|(path, steps)| Event::Steps(path, steps)));
        events.extend(event_log.versions.into_iter().map(Event::Kept));
        events.extend(event_log.superseded.into_iter().map(|(path, overlaid)| Event::Superseded(path, Some(overlaid))));
        events
            .extend(event_log.overlay_entries.into_iter().map(|(path, overlaid)| Event::Shadow(path, Some(overlaid))));
        events.extend(event_log.owners.into_iter().map(|(path, owner)| Event::Owner(path, Some(owner))));
        write_event_log(folder, events)?;
        for entry in folder.join(BLOB_STORE_FOLDER).read_dir()?.flatten() {
            let object = entry.file_name().to_str().and_then(|name| name.parse().ok()).map(Object);
            if let Some(object) = object.filter(|object| !wanted.contains(object)) {
                self.blob_store.remove(object);
            }
        }
        Ok(())
    }
}
