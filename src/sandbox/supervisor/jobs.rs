//! Follows each job in the guest: it notes how that ends, and keeps the output of a detached one.

use super::activity::Activity;
use super::audit;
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
use sbx_protocol::frame::Frame;
use sbx_protocol::{Exec, Request};
use std::fs::File;
use std::io::Write;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, MutexGuard};

/// Past it, a log starts anew and the one before is dropped. So between one and two times as much is kept.
const MAX_LOG: u64 = 32 << 20;
const KEPT_ENDED: usize = 10;

pub struct JobTracker {
    sandbox: Sandbox,
    guest: Guest,
    activity: Arc<Activity>,
    audit: Arc<Recorder>,
    jobs: Mutex<Jobs>,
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
        let tracker = Arc::new(Self { sandbox, guest, activity, audit, jobs: jobs.into() });
        if has_resumed {
            for number in running {
                tracker.spawn_follower(number);
            }
        } else {
            tracker.end_all(KILLED, None);
        }
        Ok(tracker)
    }

    /// While this is held, no log grows.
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

    fn save_or_warn(&self, jobs: &Jobs) {
        if let Err(error) = self.save(jobs) {
            tracing::warn!("cannot save the list of jobs: {}", causes(&error));
        }
    }

    pub fn end_all(&self, status: u8, limit: Option<Limit>) {
        let mut jobs = self.jobs();
        let mut has_changed = false;
        for job in jobs.jobs.iter_mut().filter(|job| job.status.is_none()) {
            job.status = Some(status);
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
                reached: Vec::new(),
                seen: 0,
                record,
            });
            number
        };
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
        for path in aged.into_iter().chain([number]).flat_map(|old| self.sandbox.job_logs(old)) {
            delete_or_warn(&path);
        }
        self.spawn_follower(number);
        self.save(&jobs).map(|()| Ok(number))
    }

    fn spawn_follower(self: &Arc<Self>, number: u32) {
        let tracker = self.clone();
        tokio::spawn(async move {
            if let Err(error) = tracker.follow(number).await {
                tracing::warn!("cannot follow job {number} any longer: {}", causes(&error));
            }
        });
    }

    async fn follow(self: Arc<Self>, number: u32) -> Result<()> {
        let seen = self.jobs().jobs.iter().find(|job| job.number == number).map_or(0, |job| job.seen);
        let mut stream =
            tokio::io::BufReader::new(self.guest.open(&Request::Follow { job: number, seen, is_viewer: false }).await?);
        loop {
            let frame = Frame::read(&mut stream).await?;
            let tracker = self.clone();
            self.activity.touch();
            if tokio::task::spawn_blocking(move || tracker.record(number, &frame)).await?.is_break() {
                return Ok(());
            }
        }
    }

    /// Breaks once there is no more to come. A full disk loses output, and does not hold the job up.
    fn record(&self, number: u32, frame: &Frame) -> ControlFlow<()> {
        let mut jobs = self.jobs();
        let Some(job) = jobs.jobs.iter_mut().find(|job| job.number == number) else { return ControlFlow::Break(()) };
        job.seen += 1;
        match frame {
            Frame::Output(_) | Frame::ErrorOutput(_) if job.options.is_detached => {
                if let Err(error) = self.append(number, &frame.encode()) {
                    tracing::warn!("some output of job {number} is lost: {error}");
                }
            }
            Frame::Exhausted(resource) if !job.reached.contains(&Limit::from(*resource)) => {
                job.reached.push(Limit::from(*resource))
            }
            _ if let Some(status) = frame.status() => {
                if job.status.is_none() {
                    audit::record_exit(&self.audit, job.record, Some(number), Some(status));
                    job.status = Some(status);
                }
                self.save_or_warn(&jobs);
                return ControlFlow::Break(());
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn append(&self, number: u32, bytes: &[u8]) -> std::io::Result<()> {
        let [older, newer] = self.sandbox.job_logs(number);
        if newer.metadata().is_ok_and(|found| found.len() > MAX_LOG) {
            std::fs::rename(&newer, older)?;
        }
        let mut log = File::options().create(true).append(true).open(newer)?;
        let length = log.metadata()?.len();
        let written = log.write_all(bytes);
        if written.is_err() {
            // Half a frame would make the rest of the log unreadable.
            log.set_len(length)?;
        }
        written
    }
}
