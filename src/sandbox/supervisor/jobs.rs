//! Follows each job in the guest: it notes how that ends, and keeps the output of a detached one.

use super::activity::Activity;
use crate::machine::guest_client::Guest;
use crate::model::jobs::{Job, JobOptions, Jobs, KILLED};
use crate::model::limits::Limit;
use crate::model::sandbox::Sandbox;
use anyhow::Result;
use sbx_audit::Recorder;
use sbx_base::sync::lock;
use sbx_base::time::Timestamp;
use sbx_base::versioned_file::Format;
use sbx_protocol::frame::Frame;
use sbx_protocol::{Exec, Request};
use std::fs::File;
use std::io::Write;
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
            running.into_iter().for_each(|number| drop(tokio::spawn(tracker.clone().follow(number))));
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
        self.sandbox.jobs_path().parent().into_iter().try_for_each(sbx_base::home::create_private)?;
        jobs.save(&self.sandbox.jobs_path())
    }

    pub fn end_all(&self, status: u8, limit: Option<Limit>) {
        let mut jobs = self.jobs();
        let running = jobs.jobs.iter_mut().filter(|job| job.status.is_none());
        let end = |job: &mut Job| {
            (job.status, _) = (Some(status), job.reached.extend(limit));
            super::audit::exit(&self.audit, job.record, Some(job.number), None)
        };
        if running.map(end).count() > 0 {
            let _ = self.save(&jobs);
        }
    }

    pub fn has_detached_work(&self) -> bool {
        self.jobs().jobs.iter().any(|job| job.manner.is_detached && job.status.is_none())
    }

    /// Returns its number, or the frame that says why it did not start.
    pub async fn launch(
        self: &Arc<Self>,
        exec: Exec,
        manner: JobOptions,
        record: Option<u64>,
    ) -> Result<Result<u32, Frame>> {
        let number = {
            let mut jobs = self.jobs();
            let number = jobs.jobs.last().map_or(1, |job| job.number + 1);
            let (command, has_terminal) = (exec.command.clone(), exec.terminal.is_some());
            jobs.jobs.push(Job {
                number,
                command,
                manner,
                has_terminal,
                started: Timestamp::now(),
                status: None,
                reached: Vec::new(),
                seen: 0,
                record,
            });
            number
        };
        let answer =
            async { anyhow::Ok(Frame::read(&mut self.guest.open(&Request::Launch(number, exec)).await?).await?) }.await;
        let mut jobs = self.jobs();
        if !matches!(answer, Ok(Frame::Exit(0))) {
            jobs.jobs.retain(|job| job.number != number);
            super::audit::exit(&self.audit, record, None, answer.as_ref().ok().and_then(Frame::status));
            return answer.map(Err);
        }
        let alike = jobs.jobs.iter().rev().filter(|job| job.status.is_some() && job.manner == manner);
        let aged = Vec::from_iter(alike.skip(KEPT_ENDED).map(|job| job.number));
        jobs.jobs.retain(|job| !aged.contains(&job.number));
        aged.into_iter()
            .chain([number])
            .flat_map(|old| self.sandbox.job_logs(old))
            .for_each(|path| drop(std::fs::remove_file(path)));
        tokio::spawn(self.clone().follow(number));
        self.save(&jobs).map(|()| Ok(number))
    }

    async fn follow(self: Arc<Self>, number: u32) -> Result<()> {
        let seen = self.jobs().jobs.iter().find(|job| job.number == number).map_or(0, |job| job.seen);
        let mut stream =
            tokio::io::BufReader::new(self.guest.open(&Request::Follow { job: number, seen, is_viewer: false }).await?);
        loop {
            let (frame, tracker) = (Frame::read(&mut stream).await?, self.clone());
            self.activity.touch();
            if tokio::task::spawn_blocking(move || tracker.record(number, &frame)).await?.is_none() {
                return Ok(());
            }
        }
    }

    /// `None` once there is no more to come. A full disk loses output, and does not hold the job up.
    fn record(&self, number: u32, frame: &Frame) -> Option<()> {
        let mut jobs = self.jobs();
        let job = jobs.jobs.iter_mut().find(|job| job.number == number)?;
        job.seen += 1;
        match frame {
            Frame::Output(_) | Frame::ErrorOutput(_) if job.manner.is_detached => {
                drop(self.append(number, &frame.encode()))
            }
            Frame::Lacked(resource) if !job.reached.contains(&Limit::from(*resource)) => {
                job.reached.push(Limit::from(*resource))
            }
            _ if let Some(status) = frame.status() => {
                job.status.is_none().then(|| super::audit::exit(&self.audit, job.record, Some(number), Some(status)));
                job.status = job.status.or(Some(status));
                let _ = self.save(&jobs);
                return None;
            }
            _ => {}
        }
        Some(())
    }

    fn append(&self, number: u32, bytes: &[u8]) -> std::io::Result<()> {
        let [older, newer] = self.sandbox.job_logs(number);
        if newer.metadata().is_ok_and(|found| found.len() > MAX_LOG) {
            std::fs::rename(&newer, older)?;
        }
        let mut log = File::options().create(true).append(true).open(newer)?;
        let length = log.metadata()?.len();
        log.write_all(bytes).or_else(|_| log.set_len(length))
    }
}
