//! Reports the commands that the guest's programs run, for the host's audit log.

mod procfs;
mod tree;

use crate::children::Child;
use crate::lock;
use anyhow::Result;
use sbx_protocol::channel::Stream;
use sbx_protocol::{CommandReport, RanCommand};
use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};
use tokio::io::AsyncReadExt;
use tokio::sync::{Notify, watch};
use tree::{Processes, Stat, Tree, Verdict};

/// While the host takes none, further commands are only counted.
const MAX_WAITING: usize = 500;
/// Of the names that are counted between two reports.
const MAX_NAMES: usize = 50;
const MAX_ROOTS: usize = 1024;
/// A report waits so long for company, unless a command ends.
const GATHER: Duration = Duration::from_millis(250);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Log {
    tree: Mutex<Tree>,
    /// What init has started and has not heard of yet, and whether its commands are reported.
    roots: Mutex<HashMap<u32, bool>>,
    waiting: Mutex<CommandReport>,
    has_news: Notify,
    is_urgent: Notify,
    /// How many programs have been reported or counted, and how many of those the host has.
    seen: AtomicU64,
    logged: watch::Sender<u64>,
}

static LOG: LazyLock<Log> = LazyLock::new(Log::default);

impl Processes for Log {
    fn stat(&self, pid: u32) -> Option<Stat> {
        procfs::stat(pid)
    }

    fn arguments(&self, pid: u32) -> Vec<String> {
        procfs::arguments(pid)
    }

    fn claim_root(&self, pid: u32) -> Option<bool> {
        lock(&self.roots).remove(&pid)
    }
}

/// Starts one of the host's commands with `spawn`. Its own `exec` is not judged until it is known as that.
pub fn start_root<E>(is_reported: bool, spawn: impl FnOnce() -> Result<Child, E>) -> Result<Child, E> {
    let mut roots = lock(&LOG.roots);
    let child = spawn()?;
    // These are the ones that ended before they were judged.
    if roots.len() >= MAX_ROOTS {
        roots.clear();
    }
    roots.insert(child.pid.as_raw_pid() as u32, is_reported);
    Ok(child)
}

pub fn on_exec(pid: u32) {
    // The lock also keeps the commands in order.
    let mut tree = lock(&LOG.tree);
    let (command, name) = match tree.judge(&*LOG, pid, Instant::now()) {
        Verdict::Ignore => return,
        Verdict::Report(command) => (Some(RanCommand { command, folder: procfs::folder(pid) }), String::new()),
        Verdict::Count(name) => (None, name),
    };
    let mut waiting = lock(&LOG.waiting);
    match command {
        Some(command) if waiting.commands.len() < MAX_WAITING => waiting.commands.push(command),
        _ => {
            let has_room = waiting.others.len() < MAX_NAMES || waiting.others.contains_key(&name);
            let name = if has_room && !name.is_empty() { name } else { "(others)".into() };
            *waiting.others.entry(name).or_default() += 1;
        }
    }
    LOG.seen.fetch_add(1, Relaxed);
    LOG.has_news.notify_one();
}

/// As many commands as surely fit. If that is all of them, it also returns how many programs have been seen.
fn take_report() -> (CommandReport, Option<u64>) {
    let mut waiting = lock(&LOG.waiting);
    let mut room = CommandReport::MAX_TEXT;
    let fits = |ran: &&RanCommand| {
        let size = 64 + ran.command.iter().chain(&ran.folder).map(|word| word.len() + 1).sum::<usize>();
        let has_room = size <= room;
        room = room.saturating_sub(size);
        has_room
    };
    let count = waiting.commands.iter().take_while(fits).count().max(1).min(waiting.commands.len());
    let commands = waiting.commands.drain(..count).collect();
    let report = CommandReport { commands, others: std::mem::take(&mut waiting.others) };
    (report, waiting.commands.is_empty().then(|| LOG.seen.load(Relaxed)))
}

/// Sends reports until the channel ends, as it does when the guest is saved and restored.
pub async fn serve(mut stream: Stream) -> Result<()> {
    loop {
        while lock(&LOG.waiting).is_empty() {
            tokio::select! {
                () = LOG.has_news.notified() => {}
                ended = stream.read_u8() => return Ok(ended.map(drop)?),
            }
        }
        // Either way, it is time to send.
        let _ = tokio::time::timeout(GATHER, LOG.is_urgent.notified()).await;
        let (report, through) = take_report();
        let sent = async {
            sbx_protocol::send(&mut stream, &report).await?;
            anyhow::Ok(stream.read_u8().await?)
        };
        let result = sent.await;
        match through {
            // Nothing is to wait for a report that was lost.
            Some(through) => drop(LOG.logged.send_replace(through)),
            None => LOG.is_urgent.notify_one(),
        }
        result?;
    }
}

/// Waits until the host has logged all so far, since it may power the guest off once a command has its status.
pub async fn flush() {
    let seen = LOG.seen.load(Relaxed);
    let mut logged = LOG.logged.subscribe();
    if *logged.borrow() < seen {
        LOG.is_urgent.notify_one();
        if tokio::time::timeout(FLUSH_TIMEOUT, logged.wait_for(|logged| *logged >= seen)).await.is_err() {
            tracing::debug!("the host has not taken the report of commands");
        }
    }
}
