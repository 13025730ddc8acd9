//! Polls for what the live view shows. A sandbox that hangs blocks only the thread that queries it.

use sbx_sandbox::client;
use sbx_sandbox::model::activity::{Activity, Heads};
use sbx_sandbox::model::{changes, jobs};
use std::sync::RwLock;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::view::{Line, PendingApproval, Tile, Update};
use crate::change_report::{self, Row};
use crate::overview::Overview;
use sbx_audit::{Decision, Filter, Kind, Record};
use sbx_base::error::causes;
use sbx_base::progress::Silent;
use sbx_sandbox::diagnostics::stats;
use sbx_sandbox::{Approval, Context, Name, Sandbox, Store};
use sbx_workspace::changes::Runs;

const INTERVAL: Duration = Duration::from_secs(1);
/// Listing a clone's changes runs git in the guest.
const CLONE_INTERVAL: Duration = Duration::from_secs(15);
const MAX_FILES: usize = 200;

/// Held for writing while a clone is queried, since a command would meanwhile find its sandbox in use.
pub static CLONE_QUERY_LOCK: RwLock<()> = RwLock::new(());

fn line(record: Record) -> Option<Line> {
    let details = record.details();
    let field = |key: &str| {
        details.get(key).map(|value| value.as_str().map_or(value.to_string(), Into::into)).unwrap_or_default()
    };
    let host = if ["80", "443", ""].contains(&&*field("port")) {
        field("host")
    } else {
        format!("{}:{}", field("host"), field("port"))
    };
    let what = match record.kind {
        Kind::Command if record.action == "run" => format!("$ {}", record.command_line()?),
        Kind::Command if record.action == "summed" => format!("and {} programs beneath those", field("count")),
        _ if record.action == "summed" => format!("and {} more like these", field("count")),
        Kind::Alert => field("message"),
        _ if record.decision == Decision::Note => return None,
        Kind::Request => format!("{} {host}{}", field("method"), field("path")),
        Kind::Package => format!("{}:{} {}", field("ecosystem"), field("name"), field("release")),
        Kind::Mcp => format!("mcp {} {}{}", field("server"), field("tool"), field("method")),
        _ => host,
    };
    let time = record.time.get(11..19).unwrap_or_default().into();
    Some(Line {
        time,
        sandbox: record.sandbox,
        decision: record.decision,
        is_command: record.kind == Kind::Command,
        what,
        reason: if record.kind == Kind::Command { "says the guest".into() } else { field("reason") + &field("error") },
    })
}

/// What cannot be read of a sandbox is left out until the next poll.
fn tiles(store: &Store, is_first: bool) -> Result<Vec<Tile>> {
    let sandboxes = store.list()?;
    let ctx = Context::load(crate::env(), &Silent).ok();
    let mut heads = Heads::default();
    let tile = |(sandbox, usage): (&Sandbox, Result<stats::Row>)| {
        let has_job = jobs::list(sandbox).unwrap_or_default().iter().any(|job| job.status.is_none());
        let overview = Overview::of(sandbox, &sandbox.spec().ok()?, ctx.as_ref(), &mut heads).ok()?;
        let question = |it: &Approval| PendingApproval { id: it.id.clone(), words: it.waiting.wanted.to_string() };
        Some(Tile {
            usage: usage.ok()?,
            questions: overview.approvals.iter().map(question).collect(),
            has_job,
            activity: overview.doing(),
            needs_user: overview.activity == Activity::Waiting,
            branch: overview.branch_with_commits(),
            task: overview.task.unwrap_or_default(),
        })
    };
    Ok(sandboxes
        .iter()
        .zip(stats::sample(&sandboxes, if is_first { INTERVAL / 10 } else { INTERVAL }))
        .filter_map(tile)
        .collect())
}

/// `None` if what was shown is to stay. Querying a clone counts as using it, so one that is idle is left to pause.
fn files(sandbox: &Sandbox, last_clone_query: &mut Option<Instant>) -> Result<Option<Vec<String>>> {
    let spec = sandbox.spec()?;
    let mut rows = match (&spec.clone, *last_clone_query) {
        (None, _) => Vec::new(),
        (Some(_), _) if !sandbox.is_running() => {
            return Ok(Some(vec![format!("`sbx diff {}` wakes its clone", sandbox.name)]));
        }
        (Some(_), Some(when))
            if when.elapsed() < CLONE_INTERVAL
                || !(jobs::has_detached_run(sandbox) || client::attached(sandbox) > Some(0)) =>
        {
            return Ok(None);
        }
        (Some(_), _) => {
            let Ok(_guard) = CLONE_QUERY_LOCK.try_write() else { return Ok(None) };
            let rows = change_report::clone_rows(sandbox, &spec)?;
            *last_clone_query = Some(Instant::now());
            rows
        }
    };
    let changes = changes::open(sandbox)?;
    let mut listed = Vec::from_iter(changes.list(Runs::Latest).into_iter().filter(|change| !change.is_in_git_folder));
    listed.sort_by_key(|change| (!change.held, !change.flagged));
    rows.extend(listed.iter().take(MAX_FILES).map(|change| Row::of(&spec, &changes, change)));
    let more = (listed.len() > MAX_FILES).then(|| format!("and {} more", listed.len() - MAX_FILES));
    Ok(Some(rows.iter().map(Row::title).chain(more).collect()))
}

fn follow_files(store: &Store, updates: &Sender<Update>, chosen: &Receiver<Name>) -> Option<()> {
    let mut name = chosen.recv().ok()?;
    let mut last_clone_query = None;
    loop {
        let start = Instant::now();
        let found = store.find(&name).map(|sandbox| files(&sandbox, &mut last_clone_query));
        if let Some(lines) = found.and_then(|found| found.unwrap_or_else(|error| Some(vec![causes(&error)]))) {
            updates.send(Update::Files(name.clone(), lines)).ok()?;
        }
        match chosen.recv_timeout(INTERVAL.max(10 * start.elapsed())) {
            Ok(other) => {
                name = chosen.try_iter().last().unwrap_or(other);
                last_clone_query = None;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return None,
        }
    }
}

/// Calls `find` repeatedly and sends its results, sleeping for `rest` in between.
fn repeat(updates: Sender<Update>, rest: Duration, mut find: impl FnMut() -> Result<Option<Update>> + Send + 'static) {
    std::thread::spawn(move || {
        loop {
            let found = find().unwrap_or_else(|error| Some(Update::Message(causes(&error))));
            if let Some(item) = found
                && updates.send(item).is_err()
            {
                return;
            }
            std::thread::sleep(rest);
        }
    });
}

/// `chosen` says whose files to list.
pub fn start(updates: Sender<Update>, chosen: Receiver<Name>) -> Result<()> {
    let for_tiles = crate::store()?;
    let for_files = crate::store()?;
    let mut is_first = true;
    let kinds = vec![Kind::Command, Kind::Connection, Kind::Request, Kind::Package, Kind::Mcp, Kind::Alert];
    let mut reader = for_files.audit.reader(Filter { kinds, ..Filter::default() }).near_the_end();
    repeat(updates.clone(), INTERVAL / 10, move || {
        Ok(Some(Update::Tiles(tiles(&for_tiles, std::mem::take(&mut is_first))?)))
    });
    repeat(updates.clone(), INTERVAL / 5, move || {
        let mut lines = Vec::new();
        reader.read(|record| {
            lines.extend(line(record));
            Ok(())
        })?;
        Ok((!lines.is_empty()).then_some(Update::Lines(lines)))
    });
    std::thread::spawn(move || follow_files(&for_files, &updates, &chosen));
    Ok(())
}
