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
use std::sync::{Arc, Mutex, MutexGuard};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;

/// Of each job's output. It covers what was on its way when the guest was saved, and redraws a screen.
const KEPT_BYTES: usize = 1 << 20;
const KEPT_ENDED: usize = 8;
/// A viewer that takes no output for this long misses some, rather than hold the command up.
const VIEWER_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);

struct Job {
    /// The latest frames, encoded.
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
            // A follower that has gone is removed at the next frame.
            let _ = self.frames.send(frame).await;
        } else if self.is_behind.load(Relaxed) {
            self.is_behind.store(self.frames.try_send(frame).is_err(), Relaxed);
        } else {
            self.is_behind.store(self.frames.send_timeout(frame, VIEWER_TIMEOUT).await.is_err(), Relaxed);
        }
    }
}

#[derive(Clone, Default)]
pub struct Jobs(Arc<Mutex<BTreeMap<u32, Job>>>);

impl Jobs {
    fn all(&self) -> MutexGuard<'_, BTreeMap<u32, Job>> {
        crate::lock(&self.0)
    }

    /// Keeps a frame, and returns the followers to send it to.
    fn record(&self, number: u32, frame: &Arc<[u8]>, is_last: bool) -> Option<Vec<Arc<Follower>>> {
        let mut all = self.all();
        let job = all.get_mut(&number)?;
        job.recent.push_back(frame.clone());
        job.bytes += frame.len();
        job.has_ended = is_last;
        while job.bytes > KEPT_BYTES {
            job.bytes -= job.recent.pop_front()?.len();
            job.dropped += 1;
        }
        job.followers.retain(|follower| !follower.frames.is_closed());
        Some(if is_last { std::mem::take(&mut job.followers) } else { job.followers.clone() })
    }

    pub async fn launch(&self, children: &Children, number: u32, request: Exec, mut stream: Stream) -> Result<()> {
        let (child, streams) = match spawn::start(children, &request) {
            Ok(started) => started,
            Err(error) => return Ok(spawn::failure(&error).write(&mut stream).await?),
        };
        let (ours, theirs) = tokio::io::duplex(64 << 10);
        let (input, mut typed) = mpsc::channel::<Frame>(16);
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
        tokio::spawn(exec::relay(child, streams, theirs));
        tokio::spawn(async move {
            while let Some(frame) = typed.recv().await
                && frame.write(&mut to_command).await.is_ok()
            {}
        });
        // The job runs on, even if its client has already gone.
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
        let (frames, mut new_frames) = mpsc::channel(4);
        let (mut from_host, mut to_host) = tokio::io::split(stream);
        let (missed, input) = {
            let mut all = self.all();
            let job = all.get_mut(&number).context("there is no such job")?;
            if job.has_ended {
                drop(frames);
            } else {
                job.followers.push(Arc::new(Follower { frames, is_viewer, is_behind: false.into() }));
            }
            let unseen = job.recent.iter().skip(seen.saturating_sub(job.dropped) as usize);
            (Vec::from_iter(unseen.cloned()).concat(), job.input.clone())
        };
        let deliver = async {
            to_host.write_all(&missed).await.and(to_host.flush().await)?;
            while let Some(frame) = new_frames.recv().await {
                to_host.write_all(&frame).await.and(to_host.flush().await)?;
            }
            anyhow::Ok(())
        };
        let listen = async {
            while let Ok(frame) = Frame::read(&mut from_host).await {
                // A terminal that is closed has no more input, but the next one may.
                if frame != Frame::InputEnd {
                    // It fails once the job has ended, and its output is still to be delivered then.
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
