//! `sbx logs`.

use super::wait;
use crate::terminal::Output;
use crate::ui::OutputClosed;
use crate::{Ui, parse};
use anyhow::Context as _;
use anyhow::Result;
use sbx_base::runtime::block_on;
use sbx_protocol::frame::Frame;
use sbx_sandbox::{Context, Name};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;

/// Print the output of a detached run, or the sandbox's system log
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox
    #[arg(value_parser = parse::<Name>)]
    name: Name,
    /// Keep printing until it has ended
    #[arg(short, long)]
    follow: bool,
    /// Print the system log instead: starts, exits and their causes, failed connections, panics
    #[arg(long)]
    system: bool,
}

/// Shows the complete frames that have been written. `unshown` keeps the start of the next.
fn show(log: &mut File, unshown: &mut Vec<u8>, output: &mut Output) -> Result<()> {
    block_on(async {
        while log.take(1 << 20).read_to_end(unshown)? > 0 {
            let mut rest = &unshown[..];
            let mut left = unshown.len();
            while let Ok(frame) = Frame::read(&mut rest).await {
                left = rest.len();
                match frame {
                    Frame::Output(data) => output.standard.write(data).await,
                    Frame::ErrorOutput(data) => output.errors.write(data).await,
                    _ => Ok(()),
                }
                .map_err(|error| {
                    if error.kind() == ErrorKind::BrokenPipe { anyhow::Error::from(OutputClosed) } else { error.into() }
                })?;
            }
            unshown.drain(..unshown.len() - left);
        }
        Ok(())
    })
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
    if args.system {
        print_system_log(ui, &args.name, args.follow)?;
        return Ok(0);
    }
    let ctx = &Context::load(crate::env(), ui)?;
    let sandbox = ctx.store.get(&args.name)?;
    let job = if args.follow { wait::awaited_job(ctx, &sandbox) } else { wait::detached_job(&sandbox) }?;
    let number = job.number;
    let mut output = Output::for_replay(job.has_terminal);
    let mut unshown = Vec::new();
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
            show(log, &mut unshown, &mut output)?;
        }
        if let Some(next) = next {
            show(current.insert(next), &mut unshown, &mut output)?;
        }
        if is_last {
            return Ok(0);
        }
        std::thread::sleep(wait::POLL_INTERVAL);
    }
}
