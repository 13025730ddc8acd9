//! The screens of the jobs that have a terminal, for whoever attaches later. They outlive a pause.

use crate::model::sandbox::Sandbox;
use anyhow::Result;
use futures_util::FutureExt;
use sbx_base::error::causes;
use sbx_base::versioned_file;
use sbx_protocol::WindowSize;
use sbx_protocol::frame::{Frame, MAX_PAYLOAD};
use sbx_terminal::Screen;
use std::collections::BTreeMap;
use std::time::Instant;

/// How many rows that have scrolled off are kept.
const HISTORY: usize = 1000;

pub struct JobScreen {
    pub screen: Screen,
    pub last_output: Instant,
}

pub struct JobScreens {
    sandbox: Sandbox,
    open: BTreeMap<u32, JobScreen>,
}

fn drawing(screen: &Screen) -> Vec<Frame> {
    Vec::from_iter(screen.snapshot().chunks(MAX_PAYLOAD).map(|part| Frame::Output(part.into())))
}

impl JobScreens {
    pub fn new(sandbox: Sandbox) -> Self {
        Self { sandbox, open: BTreeMap::new() }
    }

    /// It is blank unless one was saved.
    fn open(&mut self, job: u32) -> &mut JobScreen {
        self.open.entry(job).or_insert_with(|| {
            let mut screen = Screen::new(WindowSize { rows: 24, columns: 80 }, HISTORY, false);
            let saved = std::fs::read(self.sandbox.job_screen(job)).unwrap_or_default();
            let mut rest = &saved[..];
            while let Some(Ok(frame)) = Frame::read(&mut rest).now_or_never() {
                match frame {
                    Frame::Resize(size) => screen.resize(size),
                    Frame::Output(data) => drop(screen.feed(&data)),
                    _ => {}
                }
            }
            JobScreen { screen, last_output: Instant::now() }
        })
    }

    /// `None` until something has been done with it since this supervisor started.
    pub fn get(&self, job: u32) -> Option<&JobScreen> {
        self.open.get(&job)
    }

    pub fn size(&self, job: u32) -> Option<WindowSize> {
        Some(self.get(job)?.screen.size())
    }

    /// Returns what a terminal would reply.
    pub fn feed(&mut self, job: u32, data: &[u8]) -> Vec<u8> {
        let open = self.open(job);
        open.last_output = Instant::now();
        open.screen.feed(data).replies
    }

    /// Returns whether it had another size.
    pub fn resize(&mut self, job: u32, size: WindowSize) -> bool {
        let screen = &mut self.open(job).screen;
        let before = screen.size();
        screen.resize(size);
        screen.size() != before
    }

    /// The output that draws it on a fresh terminal.
    pub fn drawing(&mut self, job: u32) -> Vec<Frame> {
        drawing(&self.open(job).screen)
    }

    fn save(&self, job: u32, screen: &Screen) -> Result<()> {
        let frames = [Frame::Resize(screen.size())].into_iter().chain(drawing(screen));
        versioned_file::write(&self.sandbox.job_screen(job), &Vec::from_iter(frames.flat_map(|frame| frame.encode())))
    }

    pub fn save_all(&self) -> Result<()> {
        self.open.iter().try_for_each(|(job, open)| self.save(*job, &open.screen))
    }

    /// For a job that has ended. It is `kept` for a user who has suspended sbx, and has yet to see it.
    pub fn close(&mut self, job: u32, is_kept: bool) {
        if let Some(JobScreen { screen, .. }) = self.open.remove(&job).filter(|_| is_kept)
            && let Err(error) = self.save(job, &screen)
        {
            tracing::warn!("cannot save the last screen of job {job}: {}", causes(&error));
        }
    }
}
