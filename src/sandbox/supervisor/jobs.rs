//! Follows each job in the guest: it notes how that ends, keeps its screen, and logs the output of a detached one.

use super::activity::Activity;
use super::job_screens::JobScreens;
use super::{audit, job_log};
use crate::file_ops::delete_or_warn;
use crate::machine::guest_client::Guest;
use crate::model::jobs::{Job, JobOptions, Jobs, KILLED};
use crate::model::limits::Limit;
use crate::model::sandbox::Sandbox;
use anyhow::Result;
use sbx_audit::Recorder;
use sbx_base::error::causes;
use sbx_base::sync::lock;
use sbx_base::time::Timestamp;
use sbx_base::versioned_file::Format;
use sbx_protocol::frame::{Frame, MAX_PAYLOAD};
use sbx_protocol::{Exec, Request, WindowSize};
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, MutexGuard};

const KEPT_ENDED: usize = 10;

pub struct JobTracker {
    sandbox: Sandbox,
    guest: Guest,
    activity: Arc<Activity>,
    audit: Arc<Recorder>,
    /// It is locked before `jobs`, and only on a blocking thread: a guest decides how long its output takes to emulate.
    screens: Mutex<JobScreens>,
    jobs: Mutex<Jobs>,
}

/// Where a terminal that attaches takes a job up.
pub struct Joined {
    /// They draw its screen. If it has ended, the last is its status.
    pub frames: Vec<Frame>,
    /// How many of its own frames they stand for.
    pub seen: u64,
}

impl JobTracker {
    /// Unless the guest `has_resumed`, the jobs that it had are over.
    pub fn new(
        sandbox: Sandbox,
        guest: Guest,
        activity: Arc<Activity>,
        audit: Arc<Recorder>,
        has_resumed: bool,
    ) -> Result<Arc<Self>> {
        let jobs = Jobs::load(&sandbox.jobs_path())?.unwrap_or_default();
        let running = Vec::from_iter(jobs.jobs.iter().filter(|job| job.status.is_none()).map(|job| job.number));
        let screens = JobScreens::new(sandbox.clone()).into();
        let tracker = Arc::new(Self { sandbox, guest, activity, audit, screens, jobs: jobs.into() });
        if has_resumed {
            for number in running {
                tracker.spawn_follower(number, None);
            }
        } else {
            tracker.end_all(KILLED, None);
        }
        Ok(tracker)
    }

    pub fn jobs(&self) -> MutexGuard<'_, Jobs> {
        lock(&self.jobs)
    }

    pub fn save(&self, jobs: &Jobs) -> Result<()> {
        if jobs.jobs.is_empty() {
            return Ok(());
        }
        if let Some(folder) = self.sandbox.jobs_path().parent() {
            sbx_base::home::create_private(folder)?;
        }
        jobs.save(&self.sandbox.jobs_path())
    }

    pub fn screens(&self) -> MutexGuard<'_, JobScreens> {
        lock(&self.screens)
    }

    /// Runs `work` while the jobs' files are whole, and do not change.
    pub fn while_saved(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let screens = self.screens();
        let jobs = self.jobs();
        self.save(&jobs)?;
        screens.save_all()?;
        work()
    }

    pub fn save_or_warn(&self, jobs: &Jobs) {
        if let Err(error) = self.save(jobs) {
            tracing::warn!("cannot save the list of jobs: {}", causes(&error));
        }
    }

    pub fn end_all(&self, status: u8, limit: Option<Limit>) {
        let mut jobs = self.jobs();
        let mut has_changed = false;
        for job in jobs.jobs.iter_mut().filter(|job| job.status.is_none()) {
            job.end(status);
            job.reached.extend(limit);
            audit::record_exit(&self.audit, job.record, Some(job.number), None);
            has_changed = true;
        }
        if has_changed {
            self.save_or_warn(&jobs);
        }
    }

    pub fn has_detached_work(&self) -> bool {
        self.jobs().jobs.iter().any(|job| job.options.is_detached && job.status.is_none())
    }

    /// Returns the job's number, or the frame that says why it did not start.
    pub async fn launch(
        self: &Arc<Self>,
        exec: Exec,
        options: JobOptions,
        record: Option<u64>,
    ) -> Result<Result<u32, Frame>> {
        let number = {
            let mut jobs = self.jobs();
            let number = jobs.jobs.last().map_or(1, |job| job.number + 1);
            jobs.jobs.push(Job {
                number,
                command: exec.command.clone(),
                options,
                has_terminal: exec.terminal.is_some(),
                started: Timestamp::now(),
                status: None,
                ended: None,
                reached: Vec::new(),
                seen: 0,
                record,
                was_left: false,
                activity: None,
                topic: None,
            });
            number
        };
        let size = exec.terminal;
        let response =
            async { anyhow::Ok(Frame::read(&mut self.guest.open(&Request::Launch(number, exec)).await?).await?) }.await;
        let mut jobs = self.jobs();
        if !matches!(response, Ok(Frame::Exit(0))) {
            jobs.jobs.retain(|job| job.number != number);
            audit::record_exit(&self.audit, record, None, response.as_ref().ok().and_then(Frame::status));
            return response.map(Err);
        }
        let alike = jobs.jobs.iter().rev().filter(|job| job.status.is_some() && job.options == options);
        let aged = Vec::from_iter(alike.skip(KEPT_ENDED).map(|job| job.number));
        jobs.jobs.retain(|job| !aged.contains(&job.number));
        for old in aged.into_iter().chain([number]) {
            for path in self.sandbox.job_logs(old).into_iter().chain([self.sandbox.job_screen(old)]) {
                delete_or_warn(&path);
            }
        }
        self.spawn_follower(number, size);
        self.save(&jobs).map(|()| Ok(number))
    }

    /// `size` is that of a new job's terminal.
    fn spawn_follower(self: &Arc<Self>, number: u32, size: Option<WindowSize>) {
        let tracker = self.clone();
        tokio::spawn(async move {
            if let Err(error) = tracker.follow(number, size).await {
                tracing::warn!("cannot follow job {number} any longer: {}", causes(&error));
            }
        });
    }

    /// For whatever locks the screens.
    pub async fn off_thread<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T> {
        let tracker = self.clone();
        Ok(tokio::task::spawn_blocking(move || work(&tracker)).await?)
    }

    pub fn job(&self, number: u32) -> Option<Job> {
        self.jobs().jobs.iter().find(|job| job.number == number).cloned()
    }

    async fn follow(self: Arc<Self>, number: u32, size: Option<WindowSize>) -> Result<()> {
        if let Some(size) = size {
            self.off_thread(move |tracker| tracker.resize(number, size)).await?;
        }
        let seen = self.job(number).map_or(0, |job| job.seen);
        let mut stream =
            tokio::io::BufReader::new(self.guest.open(&Request::Follow { job: number, seen, is_viewer: false }).await?);
        loop {
            let frame = Frame::read(&mut stream).await?;
            self.activity.touch();
            let ControlFlow::Continue(replies) = self.off_thread(move |tracker| tracker.record(number, &frame)).await?
            else {
                return Ok(());
            };
            for part in replies.chunks(MAX_PAYLOAD) {
                // A job that has ended takes no input, and its status is still to be read.
                let _ = Frame::Input(part.into()).write(&mut stream).await;
            }
        }
    }

    /// Breaks once there is no more to come. Until then, it gives the replies that are due for want of a terminal.
    fn record(&self, number: u32, frame: &Frame) -> ControlFlow<(), Vec<u8>> {
        let mut screens = self.screens();
        let has_terminal = self.jobs().jobs.iter().any(|job| job.number == number && job.has_terminal);
        let mut replies = match frame {
            Frame::Output(data) if has_terminal => screens.feed(number, data),
            _ => Vec::new(),
        };
        let mut jobs = self.jobs();
        let Some(job) = jobs.jobs.iter_mut().find(|job| job.number == number) else { return ControlFlow::Break(()) };
        job.seen += 1;
        match frame {
            Frame::Output(_) | Frame::ErrorOutput(_) if job.is_detached() => {
                job_log::append(&self.sandbox, number, frame, screens.size(number))
            }
            Frame::Exhausted(resource) if !job.reached.contains(&Limit::from(*resource)) => {
                job.reached.push(Limit::from(*resource))
            }
            _ if let Some(status) = frame.status() => {
                if job.status.is_none() {
                    audit::record_exit(&self.audit, job.record, Some(number), Some(status));
                    job.end(status);
                }
                screens.close(number, job.is_detached());
                self.save_or_warn(&jobs);
                return ControlFlow::Break(());
            }
            _ => {}
        }
        if !job.is_detached() || self.activity.attached_jobs().contains(&number) {
            replies.clear();
        }
        ControlFlow::Continue(replies)
    }

    pub fn resize(&self, number: u32, size: WindowSize) {
        let mut screens = self.screens();
        let Some(job) = self.job(number).filter(|job| job.has_terminal && job.status.is_none()) else { return };
        if screens.resize(number, size) && job.is_detached() {
            job_log::append(&self.sandbox, number, &Frame::Resize(size), None);
        }
    }

    /// For a terminal of this size.
    pub fn join(&self, number: u32, size: WindowSize) -> Option<Joined> {
        self.resize(number, size);
        let mut screens = self.screens();
        let job = self.job(number)?;
        let mut frames = screens.drawing(number);
        if let Some(status) = job.status {
            screens.close(number, false);
            frames.push(Frame::Exit(status));
        }
        Some(Joined { frames, seen: job.seen })
    }

    /// A job whose last terminal has gone is detached from then on. Its log begins with its screen.
    pub fn leave(&self, number: u32) {
        let mut screens = self.screens();
        let is_left = |job: &Job| job.number == number && job.status.is_none() && !job.is_detached();
        if !self.jobs().jobs.iter().any(is_left) || self.activity.attached_jobs().contains(&number) {
            return;
        }
        for frame in screens.drawing(number) {
            job_log::append(&self.sandbox, number, &frame, screens.size(number));
        }
        let mut jobs = self.jobs();
        for job in jobs.jobs.iter_mut().filter(|job| is_left(job)) {
            job.was_left = true;
        }
        self.save_or_warn(&jobs);
    }
}
