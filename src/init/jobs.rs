//! Commands that outlive their clients, and the channel too. Init is each one's lasting client, and keeps its latest output.

use crate::children::Children;
use crate::{exec, spawn};
use anyhow::{Context, Result};
use sbx_protocol::Exec;
use sbx_protocol::channel::Stream;
use sbx_protocol::frame::Frame;
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::sync::mpsc;

/// Of each job's output. It covers what was on its way when the guest was saved, and redraws a screen.
const KEPT_BYTES: usize = 1 << 20;
const KEPT_ENDED: usize = 8;
const VIEWER_PATIENCE: std::time::Duration = std::time::Duration::from_secs(5);

struct Job {
    /// Encoded.
    recent: VecDeque<Arc<[u8]>>,
    bytes: usize,
    /// How many came before those.
    dropped: u64,
    followers: Vec<Arc<Follower>>,
    input: mpsc::Sender<Frame>,
    has_ended: bool,
}

struct Follower {
    frames: mpsc::Sender<Arc<[u8]>>,
    is_viewer: bool,
    is_behind: AtomicBool,
}

impl Follower {
    async fn send(self: Arc<Self>, frame: Arc<[u8]>, is_last: bool) {
        if is_last {
            tokio::spawn(async move { self.frames.send(frame).await });
        } else if !self.is_viewer {
            let _ = self.frames.send(frame).await;
        } else if self.is_behind.load(Relaxed) {
            self.is_behind.store(self.frames.try_send(frame).is_err(), Relaxed);
        } else {
            self.is_behind.store(self.frames.send_timeout(frame, VIEWER_PATIENCE).await.is_err(), Relaxed);
        }
    }
}

#[derive(Clone, Default)]
pub struct Jobs(Arc<Mutex<BTreeMap<u32, Job>>>);

impl Jobs {
    fn all(&self) -> MutexGuard<'_, BTreeMap<u32, Job>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns who is to be sent it.
    fn record(&self, number: u32, frame: &Arc<[u8]>, is_last: bool) -> Option<Vec<Arc<Follower>>> {
        let mut all = self.all();
        let job = all.get_mut(&number)?;
        job.recent.push_back(frame.clone());
        (job.bytes, job.has_ended) = (job.bytes + frame.len(), is_last);
        while job.bytes > KEPT_BYTES {
            (job.bytes, job.dropped) = (job.bytes - job.recent.pop_front()?.len(), job.dropped + 1);
        }
        job.followers.retain(|follower| !follower.frames.is_closed());
        Some(if is_last { std::mem::take(&mut job.followers) } else { job.followers.clone() })
    }

    pub async fn launch(&self, children: &Children, number: u32, request: Exec, mut stream: Stream) -> Result<()> {
        let started = match spawn::start(children, &request) {
            Ok(started) => started,
            Err(error) => return Ok(spawn::failure(&error).write(&mut stream).await?),
        };
        let ((ours, theirs), (input, mut typed)) = (tokio::io::duplex(64 << 10), mpsc::channel::<Frame>(16));
        if request.terminal.is_none() {
            input.try_send(Frame::InputEnd)?;
        }
        {
            let mut all = self.all();
            let ended = Vec::from_iter(
                all.iter().rev().filter(|(_, job)| job.has_ended).skip(KEPT_ENDED).map(|(number, _)| *number),
            );
            all.retain(|number, _| !ended.contains(number));
            all.insert(
                number,
                Job { recent: VecDeque::new(), bytes: 0, dropped: 0, followers: Vec::new(), input, has_ended: false },
            );
        }
        let (mut from_command, mut to_command) = tokio::io::split(ours);
        tokio::spawn(exec::carry(started, theirs));
        tokio::spawn(async move {
            while let Some(frame) = typed.recv().await
                && frame.write(&mut to_command).await.is_ok()
            {}
        });
        let _ = Frame::Exit(0).write(&mut stream).await;
        drop(stream);
        while let Ok(frame) = Frame::read(&mut from_command).await {
            let bytes: Arc<[u8]> = frame.encode().into();
            for follower in self.record(number, &bytes, frame.status().is_some()).unwrap_or_default() {
                follower.send(bytes.clone(), frame.status().is_some()).await;
            }
        }
        Ok(())
    }

    pub async fn follow(&self, number: u32, seen: u64, is_viewer: bool, stream: Stream) -> Result<()> {
        use tokio::io::AsyncWriteExt;
        let ((follower, mut news), (mut from_host, mut to_host)) = (mpsc::channel(4), tokio::io::split(stream));
        let (missed, input) = {
            let mut all = self.all();
            let job = all.get_mut(&number).context("there is no such job")?;
            job.followers.extend(
                (!job.has_ended).then(|| Follower { frames: follower, is_viewer, is_behind: false.into() }.into()),
            );
            (
                Vec::from_iter(job.recent.iter().skip(seen.saturating_sub(job.dropped) as usize).cloned()).concat(),
                job.input.clone(),
            )
        };
        let deliver = async {
            to_host.write_all(&missed).await.and(to_host.flush().await)?;
            while let Some(frame) = news.recv().await {
                to_host.write_all(&frame).await.and(to_host.flush().await)?;
            }
            anyhow::Ok(())
        };
        let listen = async {
            while let Ok(frame) = Frame::read(&mut from_host).await {
                // A terminal that is closed has no more input, but the next one may.
                if frame != Frame::InputEnd {
                    let _ = input.send(frame).await;
                }
            }
        };
        tokio::select! {
            delivered = deliver => delivered,
            () = listen => Ok(()),
        }
    }
}
