//! `sbx logs`.

use super::wait;
use crate::terminal::Output;
use crate::ui::OutputClosed;
use crate::{Ui, parse};
use anyhow::Context as _;
use anyhow::Result;
use sbx_base::progress::Progress;
use sbx_base::runtime::block_on;
use sbx_protocol::WindowSize;
use sbx_protocol::frame::Frame;
use sbx_sandbox::{Context, Name};
use sbx_terminal::Transcript;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

/// Print the output of a detached run, or the sandbox's system log
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox [default: this folder's]
    #[arg(value_parser = parse::<Name>)]
    name: Option<Name>,
    /// Keep printing until it has ended
    #[arg(short, long)]
    follow: bool,
    /// Print the system log instead: starts, exits and their causes, failed connections, panics
    #[arg(long)]
    system: bool,
}

/// For a log that does not begin with its terminal's size.
const UNKNOWN_SIZE: WindowSize = WindowSize { rows: 50, columns: 250 };

/// A screen that has stood still for this long is worth printing.
const SETTLING_TIME: Duration = Duration::from_secs(1);

struct Replay {
    output: Output,
    /// For a job that has a terminal.
    transcript: Option<Transcript>,
    /// The start of the next frame.
    unshown: Vec<u8>,
    last_read: Option<Instant>,
}

fn closed_or_failed(error: std::io::Error) -> anyhow::Error {
    if error.kind() == ErrorKind::BrokenPipe { OutputClosed.into() } else { error.into() }
}

impl Replay {
    /// Shows the complete frames that have been written.
    async fn show(&mut self, log: &mut File) -> Result<()> {
        while log.take(1 << 20).read_to_end(&mut self.unshown)? > 0 {
            self.last_read = Some(Instant::now());
            let mut rest = &self.unshown[..];
            let mut left = rest.len();
            while let Ok(frame) = Frame::read(&mut rest).await {
                left = rest.len();
                let (sink, data) = match (frame, &mut self.transcript) {
                    (Frame::Output(data), Some(transcript)) => {
                        (&mut self.output.standard, transcript.feed(&data).into())
                    }
                    (Frame::Output(data), None) => (&mut self.output.standard, data),
                    (Frame::ErrorOutput(data), _) => (&mut self.output.errors, data),
                    (Frame::Resize(size), Some(transcript)) => {
                        transcript.resize(size);
                        continue;
                    }
                    _ => continue,
                };
                if !data.is_empty() {
                    sink.write(data).await.map_err(closed_or_failed)?;
                }
            }
            self.unshown.drain(..self.unshown.len() - left);
        }
        Ok(())
    }

    /// Shows what is still on the job's screen.
    async fn catch_up(&mut self) -> Result<()> {
        let rest = self.transcript.as_mut().map(Transcript::catch_up).unwrap_or_default();
        self.output.standard.write(rest.into()).await.map_err(closed_or_failed)
    }
}

/// With `follow`, it continues for as long as the sandbox runs.
fn print_system_log(ui: &Ui, name: &Name, follow: bool) -> Result<()> {
    let store = crate::store()?;
    let path = store.system_log_path(name)?;
    let mut last_shown = None;
    loop {
        let is_last = !follow || store.find(name).is_none_or(|sandbox| !sandbox.is_running());
        let log = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let log = String::from_utf8_lossy(&log);
        let whole_lines = Vec::from_iter(log[..log.rfind('\n').unwrap_or(0)].lines());
        // The log loses its start when it grows long, so an offset would not do. Each line starts with its time.
        let shown = whole_lines.iter().rposition(|line| Some(*line) == last_shown.as_deref());
        for line in &whole_lines[shown.map_or(0, |at| at + 1)..] {
            ui.line(line)?;
            last_shown = Some(line.to_string());
        }
        if is_last {
            return Ok(());
        }
        std::thread::sleep(wait::POLL_INTERVAL);
    }
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let name = &crate::default_name::or_here(ui, args.name)?;
    if args.system {
        print_system_log(ui, name, args.follow)?;
        return Ok(0);
    }
    let ctx = &Context::load(crate::env(), ui)?;
    let sandbox = ctx.store.get(name)?;
    let job = if args.follow { wait::awaited_job(ctx, &sandbox) } else { wait::detached_job(&sandbox) }?;
    let number = job.number;
    let transcript = job.has_terminal.then(|| Transcript::new(UNKNOWN_SIZE));
    let mut replay = Replay { output: Output::for_replay(), transcript, unshown: Vec::new(), last_read: None };
    let [older, newer] = sandbox.job_logs(number);
    // Either file may not exist yet, or may have been rotated away.
    let mut current = File::open(older).ok();
    let inode = |file: &File| file.metadata().map(|found| found.ino()).ok();
    loop {
        let is_last = !args.follow || wait::ended(&sandbox, number)?.is_some();
        // Opened first, for if it is another file, the current one has stopped growing.
        let next =
            File::open(&newer).ok().filter(|next| current.as_ref().is_none_or(|current| inode(current) != inode(next)));
        if let Some(log) = &mut current {
            block_on(replay.show(log))?;
        }
        if let Some(next) = next {
            block_on(replay.show(current.insert(next)))?;
        }
        if is_last {
            if replay.last_read.is_none() && job.status.is_none() && !args.follow {
                ui.notice(&format!(
                    "{name} has printed nothing yet; `sbx audit {name} --kind command` shows what it has run"
                ));
            }
            return block_on(replay.catch_up()).map(|()| 0);
        }
        if replay.last_read.take_if(|last| last.elapsed() > SETTLING_TIME).is_some() {
            block_on(replay.catch_up())?;
        }
        std::thread::sleep(wait::POLL_INTERVAL);
    }
}
