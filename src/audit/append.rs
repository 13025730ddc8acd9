//! Adds records to a chain. A record is written before the head names it, so a crash leaves too much and never too little.

use crate::chain::{self, Chain, Head, Link, Position};
use crate::hmac::Key;
use crate::{Event, Kind, VERSION, verify};
use anyhow::Result;
use sbx_host::system::boot_id;
use serde::Serialize;
use std::fs::File;
use std::io::{BufReader, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

/// A file is also ended with its day, so that retention can drop it.
const MAX_FILE: u64 = 16 << 20;
const DAY: u64 = 24 * 3600;

#[derive(Serialize)]
struct Line<'a> {
    version: u32,
    seq: u64,
    time: &'a str,
    sandbox: &'a str,
    #[serde(flatten)]
    event: &'a Event,
    prev: &'a str,
}

/// It holds the chain's lock. No file stays open between two of them, so a log that has been taken away is missed at once.
pub struct Writer<'a> {
    pub chain: Chain,
    key: &'a Key,
    lock: File,
    pub head: Head,
    /// Absent if the next record begins a new one.
    file: Option<File>,
}

fn open(path: &Path, may_create: bool) -> std::io::Result<File> {
    File::options().read(true).write(true).create(may_create).mode(0o600).open(path)
}

impl<'a> Writer<'a> {
    pub fn open(chain: Chain, key: &'a Key) -> Result<Self> {
        let lock = match open(&chain.head_path(), true) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                sbx_base::home::create_private(&chain.folder)?;
                open(&chain.head_path(), true)?
            }
            other => other?,
        };
        chain::lock(&lock)?;
        let found = chain.read_head(&lock, key)?;
        let files = if found.is_none() { chain.files() } else { Vec::new() };
        let is_blank = found.is_none() && files.is_empty();
        let start = Position::default();
        let head = found.unwrap_or_else(|| Head {
            version: VERSION,
            sandbox: chain.sandbox.clone(),
            boot: boot_id().into(),
            first: files.first().copied().unwrap_or(1),
            last: start.clone(),
            synced: start,
        });
        let mut writer = Self { chain, key, lock, head, file: None };
        match files.last() {
            Some(&file) => writer.go_on_headless(file)?,
            None if is_blank => writer.save_head()?,
            None => writer.catch_up()?,
        }
        Ok(writer)
    }

    pub fn last(&self) -> u64 {
        self.head.last.seq
    }

    pub fn save_head(&self) -> Result<()> {
        self.head.write(&self.lock, self.key)
    }

    /// A new head would hide that the end may have been cut off, so the chain itself says so from now on.
    fn go_on_headless(&mut self, newest: u64) -> Result<()> {
        let mut records = BufReader::new(File::open(self.chain.path(newest))?);
        let mut line = Vec::new();
        self.head.last.seq = newest;
        while chain::read_line(&mut records, &mut line)? {
            if let Some((link, mac)) = self.key.unseal::<Link>(line.trim_ascii_end()) {
                (self.head.last.seq, self.head.last.mac) = (link.seq.max(self.last()), mac.into());
            }
        }
        self.write(&[Event::new(Kind::Log, verify::HEAD_LOST)])
    }

    /// Takes in what a writer that was killed has left behind the head.
    fn catch_up(&mut self) -> Result<()> {
        let named = self.last();
        let has_restarted = self.head.boot != boot_id();
        if has_restarted {
            (self.head.last, self.head.boot) = (self.head.synced.clone(), boot_id().into());
        }
        let mut torn = self.take_in(has_restarted)?;
        while self.head.last.file != self.last() + 1 && self.chain.path(self.last() + 1).exists() {
            (self.head.last.file, self.head.last.length) = (self.last() + 1, 0);
            torn = self.take_in(has_restarted)?;
        }
        let lost = named.saturating_sub(self.last());
        if torn == 0 && lost == 0 {
            return Ok(());
        }
        // After a power cut, later files may have reached the disk although an earlier one's end did not.
        for file in self.chain.files().into_iter().filter(|file| has_restarted && *file > self.last() + 1) {
            std::fs::rename(self.chain.path(file), self.chain.path(file).with_extension("torn"))?;
        }
        self.write(&[Event::new(Kind::Log, "recovered").with("torn_bytes", torn).with("lost_records", lost)])
    }

    /// Of the current file. Returns how many bytes are left over.
    fn take_in(&mut self, has_restarted: bool) -> Result<u64> {
        self.file = None;
        let last = &mut self.head.last;
        let file = match open(&self.chain.path(last.file), false) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(0),
            other => other?,
        };
        let found = file.metadata()?;
        let mut line = Vec::new();
        if found.len() > last.length {
            let mut records = BufReader::new(&file);
            records.seek(SeekFrom::Start(last.length))?;
            while chain::read_line(&mut records, &mut line)?
                && let Some((link, mac)) = line.strip_suffix(b"\n").and_then(|line| self.key.unseal::<Link>(line))
                && link.prev == last.mac
            {
                (last.seq, last.mac, last.length) = (link.seq, mac.into(), last.length + line.len() as u64);
            }
        }
        let torn = found.len().saturating_sub(last.length);
        // Pages that never reached the disk read as zeros, and whole records may follow them.
        let is_cleared = last.length == 0 || (has_restarted && line.contains(&0));
        if torn > 0 && is_cleared {
            file.set_len(last.length)?;
        }
        let today = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() / DAY;
        let has_room = last.length < MAX_FILE && found.mtime() as u64 / DAY == today;
        // One that was cut or changed stays as it is, as evidence.
        self.file = ((found.len() == last.length || (torn > 0 && is_cleared)) && has_room).then_some(file);
        Ok(torn)
    }

    pub fn write(&mut self, events: &[Event]) -> Result<()> {
        let mut last = self.head.last.clone();
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                // Only the newest file is ever synced later.
                if last != self.head.synced
                    && let Err(error) = File::open(self.chain.path(last.file)).and_then(|file| file.sync_data())
                {
                    // The file may have been removed, which must not stop later records.
                    tracing::warn!(%error, "cannot sync the previous file of the audit log");
                }
                (last.file, last.length) = (last.seq + 1, 0);
                open(&self.chain.path(last.file), true)?
            }
        };
        let start = last.length;
        let mut text = String::new();
        for event in events {
            let seq = last.seq + 1;
            let sandbox = &self.chain.sandbox;
            let (line, mac) =
                self.key.seal(&Line { version: VERSION, seq, time: &time, sandbox, event, prev: &last.mac })?;
            text.extend([&line, "\n"]);
            (last.seq, last.mac, last.length) = (seq, mac, start + text.len() as u64);
        }
        if let Err(error) = file.write_all_at(text.as_bytes(), start) {
            // If this fails too, the next writer finds a torn record and says so.
            let _ = file.set_len(start);
            return Err(error.into());
        }
        (self.head.last, self.file) = (last, Some(file));
        self.save_head()
    }
}

/// The lock is not held while the disk works.
pub fn sync(chain: Chain, key: &Key) -> Result<()> {
    let Writer { chain, head, lock, .. } = Writer::open(chain, key)?;
    drop(lock);
    if head.last == head.synced {
        return Ok(());
    }
    File::open(chain.path(head.last.file))?.sync_data()?;
    if head.last.file != head.synced.file {
        File::open(&chain.folder)?.sync_all()?;
    }
    let mut writer = Writer::open(chain, key)?;
    if writer.head.synced.seq < head.last.seq {
        writer.head.synced = head.last;
    }
    writer.save_head()
}
