//! Reads the logs in order of time, and goes on where it left off. It vouches for nothing: that is for `verify`.

use crate::chain::{self, Chain};
use crate::event::COMMON_KEYS;
use crate::{Decision, Kind, Log};
use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::fs::File;
use std::io::{BufReader, ErrorKind, Seek, SeekFrom};

/// There may be thousands of logs, so each is read a little at a time, and none is kept open.
const BATCH: u64 = 32 << 10;

#[derive(Clone, Deserialize)]
pub struct Record {
    pub seq: u64,
    pub time: String,
    pub sandbox: String,
    pub kind: Kind,
    pub action: String,
    pub decision: Decision,
    pub source: String,
    pub host: Option<String>,
    /// As it is stored.
    #[serde(skip)]
    pub line: String,
}

/// What is empty or absent lets all through.
#[derive(Default)]
pub struct Filter {
    pub sandbox: Option<String>,
    pub kinds: Vec<Kind>,
    pub decisions: Vec<Decision>,
    pub hosts: Option<sbx_net::Pattern>,
    pub since: Option<sbx_base::time::Timestamp>,
    pub until: Option<sbx_base::time::Timestamp>,
}

struct Cursor {
    chain: Chain,
    file: u64,
    offset: u64,
    ready: VecDeque<Record>,
}

pub struct Reader {
    log: Log,
    filter: Filter,
    cursors: BTreeMap<String, Cursor>,
}

impl Record {
    /// Its own fields, in their order.
    pub fn details(&self) -> Map<String, Value> {
        let mut fields: Map<String, Value> = serde_json::from_str(&self.line).unwrap_or_default();
        fields.retain(|key, _| !COMMON_KEYS.contains(&key.as_str()));
        fields
    }

    /// Its `command`, as someone would type it on one line. The text may be the guest's.
    pub fn command_line(&self) -> Option<String> {
        let words: Vec<String> = serde_json::from_value(self.details().remove("command")?).ok()?;
        Some(crate::command_line::display(&words))
    }
}

impl Filter {
    fn admits(&self, record: &Record) -> bool {
        let time = || record.time.parse().ok();
        let host = || record.host.as_ref()?.parse().ok();
        (self.kinds.is_empty() || self.kinds.contains(&record.kind))
            && (self.decisions.is_empty() || self.decisions.contains(&record.decision))
            && self.hosts.as_ref().is_none_or(|hosts| host().is_some_and(|host| hosts.has_host(&host)))
            && (self.since.is_none() || time() >= self.since)
            && (self.until.is_none() || time() <= self.until)
    }
}

impl Cursor {
    /// False at the end of the file, or of what is whole in it.
    fn read_batch(&mut self, filter: &Filter) -> std::io::Result<bool> {
        let mut lines = match File::open(self.chain.path(self.file)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            other => BufReader::new(other?),
        };
        let start = lines.seek(SeekFrom::Start(self.offset))?;
        let mut line = Vec::new();
        while self.offset < start + BATCH && chain::read_line(&mut lines, &mut line)? && line.ends_with(b"\n") {
            self.offset += line.len() as u64;
            let record = serde_json::from_slice(&line).ok().filter(|record| filter.admits(record));
            let line = || String::from_utf8_lossy(line.trim_ascii_end()).into();
            self.ready.extend(record.map(|record| Record { line: line(), ..record }));
        }
        Ok(self.offset > start)
    }

    fn peek(&mut self, filter: &Filter) -> Result<Option<&Record>> {
        let read = |cursor: &mut Self| {
            cursor
                .read_batch(filter)
                .with_context(|| format!("cannot read {}", cursor.chain.path(cursor.file).display()))
        };
        while self.ready.is_empty() {
            if !read(self)? {
                let Some(next) = self.chain.files().into_iter().find(|file| *file > self.file) else { break };
                // It may have grown just before the next was begun.
                if !read(self)? {
                    (self.file, self.offset) = (next, 0);
                }
            }
        }
        Ok(self.ready.front())
    }
}

/// An offset at or before the first record after `seq`. A line that it cuts does not parse, and so is skipped.
fn offset_before(path: &std::path::Path, seq: u64) -> std::io::Result<u64> {
    let mut lines = BufReader::new(File::open(path)?);
    let mut line = Vec::new();
    let mut low = 0;
    let mut high = lines.get_ref().metadata()?.len();
    while high - low > BATCH {
        let middle = lines.seek(SeekFrom::Start(low.midpoint(high)))?;
        // The first line is cut, so the second is the one to read.
        chain::read_line(&mut lines, &mut line)?;
        chain::read_line(&mut lines, &mut line)?;
        match serde_json::from_slice::<Record>(&line) {
            Ok(record) if record.seq <= seq => low = middle,
            _ => high = middle,
        }
    }
    Ok(low)
}

impl Log {
    /// Up to `most` of one sandbox's records after number `seq`, without reading all that came before them.
    pub fn page(&self, sandbox: &str, filter: &Filter, seq: u64, most: usize) -> Result<Vec<Record>> {
        let chain = self.chain(sandbox);
        let file = chain.files().into_iter().rfind(|first| *first <= seq).unwrap_or(0);
        let offset = offset_before(&chain.path(file), seq).unwrap_or(0);
        let mut cursor = Cursor { chain, file, offset, ready: VecDeque::new() };
        let mut page = Vec::new();
        while page.len() < most && cursor.peek(filter)?.is_some() {
            page.extend(cursor.ready.pop_front().filter(|record| record.seq > seq));
        }
        Ok(page)
    }

    pub fn reader(&self, filter: Filter) -> Reader {
        Reader { log: self.clone(), filter, cursors: BTreeMap::new() }
    }
}

impl Reader {
    fn find_logs(&mut self) {
        for name in self.filter.sandbox.clone().map_or_else(|| self.log.names(), |name| vec![name]) {
            let chain = self.log.chain(&name);
            self.cursors.entry(name).or_insert(Cursor { chain, file: 0, offset: 0, ready: VecDeque::new() });
        }
    }

    /// Skips all but the last few hundred records of each log.
    pub fn near_the_end(mut self) -> Self {
        self.find_logs();
        for cursor in self.cursors.values_mut() {
            cursor.file = cursor.chain.files().pop().unwrap_or(0);
            cursor.offset =
                cursor.chain.path(cursor.file).metadata().map_or(0, |found| found.len().saturating_sub(4 * BATCH));
        }
        self
    }

    /// All that has come since the last call.
    pub fn read(&mut self, mut each: impl FnMut(Record) -> Result<()>) -> Result<()> {
        self.find_logs();
        let mut cursors = Vec::from_iter(self.cursors.values_mut());
        let mut queue = BinaryHeap::new();
        for (at, cursor) in cursors.iter_mut().enumerate() {
            queue.extend(cursor.peek(&self.filter)?.map(|record| Reverse((record.time.clone(), at))));
        }
        while let Some(Reverse((_, at))) = queue.pop() {
            if let Some(record) = cursors[at].ready.pop_front() {
                each(record)?;
            }
            queue.extend(cursors[at].peek(&self.filter)?.map(|record| Reverse((record.time.clone(), at))));
        }
        Ok(())
    }
}
