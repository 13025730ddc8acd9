//! Writes a running sandbox's log. It sums up floods, raises alerts, and knows when the log cannot be written.

use crate::alerts::Alerts;
use crate::rate_limit::RateLimiter;
use crate::{Event, Kind, Log, Settings};
use sbx_base::error::causes;
use sbx_base::size::Size;
use sbx_base::sync::lock;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Instant;

/// The default one records nothing. It is for guests that only build an image.
#[derive(Default)]
pub struct Recorder {
    target: Option<(Log, String)>,
    settings: Settings,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    limiter: RateLimiter,
    alerts: Alerts,
    /// They go with the next write.
    waiting: Vec<Event>,
    next_write: WriteOutcome,
    is_unsynced: bool,
    outage: Option<Outage>,
}

/// Once the write is over, the number of the record before its first. It holds `None` if the write failed.
type WriteOutcome = Arc<OnceLock<Option<u64>>>;

/// Records that go with the next write.
pub struct Queued {
    write: WriteOutcome,
    /// The place of the last of them in that write, from 1.
    place: u64,
}

/// Why the log cannot be written, and how many records that has cost.
struct Outage {
    reason: String,
    lost_records: usize,
}

impl Recorder {
    pub fn new(log: Log, sandbox: &str, settings: Settings) -> Self {
        Self { target: Some((log, sandbox.into())), settings, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn write(&self, state: &mut State, new: Vec<Event>) -> Option<u64> {
        let mut events = std::mem::take(&mut state.waiting);
        events.extend(new);
        let count = events.len() as u64;
        let last = self.append(state, events);
        std::mem::take(&mut state.next_write).get_or_init(|| last.map(|last| last.saturating_sub(count)));
        last
    }

    fn append(&self, state: &mut State, mut events: Vec<Event>) -> Option<u64> {
        let Some((log, sandbox)) = self.target.as_ref().filter(|_| !events.is_empty() || state.outage.is_some()) else {
            return Some(0);
        };
        let mut lost_records = events.len();
        let earlier = state.outage.take();
        if let Some(Outage { reason, lost_records: count }) = &earlier {
            events.insert(0, Event::new(Kind::Log, "resumed").with("reason", reason).with("lost_records", count));
            lost_records += count;
        }
        state.is_unsynced = true;
        match log.append(sandbox, &events) {
            Ok(last) => {
                if let Some(outage) = earlier {
                    tracing::info!(lost_records = outage.lost_records, "the audit log can be written again");
                }
                Some(last)
            }
            Err(error) => {
                let reason = causes(&error);
                if earlier.is_none() {
                    tracing::warn!(reason, "the audit log cannot be written");
                }
                state.outage = Some(Outage { reason, lost_records });
                None
            }
        }
    }

    /// Returns the number of the last. If there is none, they were not written, and what they announce must not happen.
    pub fn record_all(&self, events: impl IntoIterator<Item = Event>) -> Option<u64> {
        let mut state = self.state();
        let now = Instant::now();
        let events = Vec::from_iter(events.into_iter().filter(|event| state.limiter.admits(event, now)));
        self.write(&mut state, events)
    }

    pub fn record(&self, event: Event) -> Option<u64> {
        self.record_all([event])
    }

    /// For what is allowed, and so never summed. Whatever is queued before one [`Self::commit`] shares a write.
    pub fn queue(&self, events: Vec<Event>) -> Queued {
        let mut state = self.state();
        state.waiting.extend(events);
        Queued { write: state.next_write.clone(), place: state.waiting.len() as u64 }
    }

    /// Writes them, unless another write has. It returns what [`Self::record_all`] would.
    pub fn commit(&self, queued: &Queued) -> Option<u64> {
        if queued.write.get().is_none() {
            let mut state = self.state();
            if queued.write.get().is_none() {
                self.write(&mut state, Vec::new());
            }
        }
        Some((*queued.write.get()?)? + queued.place)
    }

    /// For `count` events that get no records of their own, and go into the next sum.
    pub fn count(&self, event: &Event, count: u64) {
        self.state().limiter.count(event, count, Instant::now());
    }

    /// For the end of something allowed, which nothing need wait for. It is written once the ready tasks have had their turn.
    pub fn record_soon(self: &Arc<Self>, event: Event) {
        let mut state = self.state();
        let recorder = self.clone();
        state.waiting.push(event);
        match tokio::runtime::Handle::try_current() {
            Ok(_) if state.waiting.len() > 1 => {}
            Ok(runtime) => {
                runtime.spawn(async move {
                    tokio::task::yield_now().await;
                    recorder.record_all([]);
                });
            }
            Err(_) => {
                self.write(&mut state, Vec::new());
            }
        }
    }

    /// Why the log cannot be written, if the last try failed.
    pub fn problem(&self) -> Option<String> {
        self.state().outage.as_ref().map(|outage| outage.reason.clone())
    }

    /// Writes the sums of what was not recorded one by one.
    pub fn sum_up(&self) {
        let mut state = self.state();
        let sums = state.limiter.sums();
        self.write(&mut state, sums);
    }

    /// It waits for the disk.
    pub fn sync(&self) {
        let is_unsynced = std::mem::take(&mut self.state().is_unsynced);
        if let Some((log, sandbox)) = self.target.as_ref().filter(|_| is_unsynced) {
            if let Err(error) = log.trim(sandbox, &self.settings) {
                tracing::warn!(error = causes(&error), "cannot trim the audit log");
            }
            if let Err(error) = log.sync(sandbox) {
                tracing::warn!(error = causes(&error), "cannot sync the audit log");
            }
        }
    }

    pub fn alert(&self, action: &'static str, host: &str, message: String) {
        let raised = self.state().alerts.raise(action, host, message);
        self.record_all(raised);
    }

    /// For a name that no rule spells out.
    pub fn named(&self, name: &str, is_by_guest: bool) {
        let raised = self.state().alerts.named(name, Instant::now());
        self.record_all(raised.into_iter().map(|event| if is_by_guest { event.by_guest() } else { event }));
    }

    pub fn large_upload(&self) -> Size {
        self.settings.large_upload
    }

    pub fn uploaded(&self, host: &str, bytes: u64) {
        let raised = self.state().alerts.uploaded(host, bytes, self.settings.large_upload);
        self.record_all(raised);
    }

    /// Those of this run, in words.
    pub fn alerts(&self) -> Vec<String> {
        self.state().alerts.messages()
    }

    pub fn begin_run(&self) {
        self.state().alerts = Alerts::default();
    }
}
