//! Records what each agent is doing, and tells the desktop when a detached one has finished or waits.

use super::Supervisor;
use super::jobs::JobTracker;
use crate::config::Config;
use crate::model::activity::{self, Activity};
use crate::model::jobs::Job;
use crate::model::removal_lock;
use anyhow::Result;
use sbx_base::error::causes;
use sbx_base::text::printable;
use sbx_kit::{ActivityObserver, Glance};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::sleep;

const TICK: Duration = Duration::from_millis(500);
/// A guest decides how often its activity changes. Of the news within this time, only the latest is shown.
const NOTIFICATION_GAP: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct Notification {
    title: String,
    text: String,
}

/// Returns the job's activity, and its topic.
fn observe(tracker: &JobTracker, job: &Job, observer: &mut ActivityObserver) -> (Activity, Option<String>) {
    let screens = tracker.screens();
    let Some(open) = screens.get(job.number) else { return (job.activity.unwrap_or(Activity::Working), None) };
    let (title, lines) = (open.screen.title(), &open.screen.lines());
    let glance = Glance { title, lines, since_output: open.last_output.elapsed(), since_last_glance: TICK };
    (observer.observe(&glance), observer.task(title))
}

impl Supervisor {
    pub(super) async fn watch_agents(&self) {
        let (news, to_show) = watch::channel(None);
        tokio::join!(self.observe_agents(news), self.show_notifications(to_show));
    }

    async fn observe_agents(&self, news: watch::Sender<Option<Notification>>) {
        let mut observers: BTreeMap<u32, ActivityObserver> = BTreeMap::new();
        let mut newest = self.tracker.jobs().jobs.last().map_or(0, |job| job.number);
        loop {
            // A terminal leaves when its job ends, and its user has seen that.
            let mut attached = self.activity.attached_jobs();
            sleep(TICK).await;
            attached.extend(self.activity.attached_jobs());
            let is_of_interest = |job: &&Job| {
                let is_known = job.number > newest || observers.contains_key(&job.number);
                job.options.is_agent && (job.status.is_none() || is_known)
            };
            let jobs = Vec::from_iter(self.tracker.jobs().jobs.iter().filter(is_of_interest).cloned());
            for job in jobs {
                newest = newest.max(job.number);
                let observer = observers.remove(&job.number).unwrap_or_else(|| self.new_observer());
                let what = match job.status {
                    Some(status) => self.news_of_exit(&job, status),
                    None => {
                        let Ok((what, observer)) = self.update_activity(&job, observer).await else { continue };
                        observers.insert(job.number, observer);
                        what.map(Into::into)
                    }
                };
                if let Some(what) = what.filter(|_| job.is_detached() && !attached.contains(&job.number)) {
                    news.send_replace(Some(self.notification(&what)));
                }
            }
        }
    }

    /// It is none if the user has ended it, by stopping or removing its sandbox.
    fn news_of_exit(&self, job: &Job, status: u8) -> Option<String> {
        let is_ordered = self.shutdown.borrow().is_some() || removal_lock::try_shared(&self.sandbox).is_err();
        let what = if status == 0 { "has finished".into() } else { format!("has exited with status {status}") };
        (!is_ordered || !job.reached.is_empty()).then_some(what)
    }

    fn new_observer(&self) -> ActivityObserver {
        // The kit was checked when the sandbox was made.
        self.live.current().spec.kit().and_then(|kit| kit.activity.observer()).unwrap_or_default()
    }

    /// Returns the news, if there is any, and gives the observer back.
    async fn update_activity(
        &self,
        job: &Job,
        mut observer: ActivityObserver,
    ) -> Result<(Option<&'static str>, ActivityObserver)> {
        let seen = job.clone();
        let observed = self.tracker.off_thread(move |tracker| (observe(tracker, &seen, &mut observer), observer)).await;
        let ((mut activity, topic), mut observer) = observed?;
        if self.proxy.queue.is_any_held() {
            activity = Activity::Waiting;
        } else if !job.has_terminal {
            activity = Activity::Working;
        }
        let topic = topic.or(job.topic.clone());
        if (Some(activity), &topic) != (job.activity, &job.topic) {
            let mut jobs = self.tracker.jobs();
            if let Some(stored) = jobs.jobs.iter_mut().find(|stored| stored.number == job.number) {
                stored.activity = Some(activity);
                stored.topic = topic;
            }
            self.tracker.save_or_warn(&jobs);
        }
        let what = match activity {
            _ if job.activity == Some(activity) => None,
            Activity::Waiting => Some("is waiting for you"),
            Activity::Idle if observer.take_has_worked() => Some("has finished"),
            _ => None,
        };
        Ok((what, observer))
    }

    fn notification(&self, what: &str) -> Notification {
        let run = activity::agent_run(&self.sandbox, &self.live.current().spec).ok().flatten();
        let text = printable(&run.and_then(|run| run.task).unwrap_or_default());
        Notification { title: format!("{} {what}", self.sandbox.name), text }
    }

    async fn show_notifications(&self, mut news: watch::Receiver<Option<Notification>>) {
        let mut shown = 0;
        while news.changed().await.is_ok() {
            let Some(Notification { title, text }) = news.borrow_and_update().clone() else { continue };
            if Config::load(&self.store.home).is_ok_and(|config| config.no_notify) {
                continue;
            }
            match sbx_host::notification::show(&title, &text, shown).await {
                Ok(id) => shown = id,
                Err(error) => tracing::debug!("cannot notify the desktop: {}", causes(&error)),
            }
            sleep(NOTIFICATION_GAP).await;
        }
    }
}
