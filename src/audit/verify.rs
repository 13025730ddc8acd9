//! Finds what has been done to the logs, and tells that from what a crash leaves.

use crate::chain::{self, Chain, Head, Link};
use crate::hmac::Key;
use crate::{ALL, Log};
use anyhow::{Context, Result};
use sbx_base::error::hinted;
use sbx_host::system::boot_id;
use serde::Serialize;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;

pub const OPENED: &str = "opened";
pub const EXPIRED: &str = "expired";
pub const HEAD_LOST: &str = "head_lost";
/// Of each fault in each log.
const MAX_FINDINGS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    Edited,
    Removed,
    Reordered,
    CutOff,
    /// By a crash, which is no tampering.
    Torn,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub sandbox: String,
    pub fault: Fault,
    pub detail: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub ok: bool,
    pub logs: usize,
    pub records: u64,
    pub findings: Vec<Finding>,
}

impl Finding {
    pub fn is_tampering(&self) -> bool {
        self.fault != Fault::Torn
    }
}

/// One pass over one chain.
#[derive(Default)]
struct Walk {
    records: u64,
    highest: u64,
    mac: Option<String>,
    /// Lines since the last good one that may each have been a record.
    edited: u64,
    /// The first and the last of each run of numbers that has not turned up.
    missing: BTreeMap<u64, u64>,
    findings: Vec<(Fault, String)>,
    /// In the log of all: how often each other log was begun without having expired.
    opened: BTreeMap<String, u32>,
}

impl Walk {
    fn find(&mut self, fault: Fault, detail: String) {
        if self.findings.iter().filter(|(known, _)| *known == fault).count() < MAX_FINDINGS {
            self.findings.push((fault, detail));
        }
    }

    fn take(&mut self, link: &Link<'_>, mac: &str, head: Option<&Head>, place: impl Fn() -> String) {
        let seq = link.seq;
        self.records += 1;
        match (link.kind, link.action, link.log) {
            ("log", OPENED, Some(log)) => *self.opened.entry(log.into()).or_default() += 1,
            ("log", EXPIRED, Some(log)) => {
                self.opened.remove(log);
            }
            ("log", HEAD_LOST, _) => {
                self.find(Fault::CutOff, format!("its head was gone or changed before record {seq}"))
            }
            _ => {}
        }
        if head.is_some_and(|head| head.last.seq == seq && head.last.mac != mac && head.boot == boot_id()) {
            self.find(Fault::Edited, format!("{}: record {seq} is not the one that was written", place()));
        }
        if self.records == 1 {
            self.highest = head.map_or(seq, |head| head.first.min(seq)).saturating_sub(1);
        }
        if seq <= self.highest {
            if let Some((&first, &last)) = self.missing.range(..=seq).next_back().filter(|(_, last)| **last >= seq) {
                self.missing.remove(&first);
                self.missing.extend([(first, seq - 1), (seq + 1, last)].into_iter().filter(|(from, to)| from <= to));
            }
            self.mac = None;
            return self.find(Fault::Reordered, format!("{}: record {seq} comes after {}", place(), self.highest));
        }
        if seq > self.highest + 1 + self.edited {
            self.missing.insert(self.highest + 1 + self.edited, seq - 1);
        } else if seq == self.highest + 1 && self.mac.as_ref().is_some_and(|mac| mac != link.prev) {
            self.find(Fault::Edited, format!("{}: record {seq} does not follow from the one before", place()));
        }
        (self.highest, self.mac, self.edited) = (seq, Some(mac.into()), 0);
    }

    fn read(&mut self, chain: &Chain, file: u64, key: &Key, head: Option<&Head>) -> std::io::Result<()> {
        let path = chain.path(file);
        let mut line = Vec::new();
        let mut number = 0;
        let mut lines = BufReader::with_capacity(1 << 16, File::open(&path)?);
        while chain::read_line(&mut lines, &mut line)? {
            number += 1;
            let place = || format!("{}, line {number}", path.display());
            let whole = line.strip_suffix(b"\n");
            match key.unseal::<Link>(whole.unwrap_or(&line)).filter(|(link, _)| link.sandbox == chain.sandbox) {
                // A writer that was killed just before the line's end has not counted it, and nor has the next.
                Some((link, mac)) if whole.is_some() => self.take(&link, mac, head, place),
                _ if whole.is_none() || line.contains(&0) => {
                    self.find(Fault::Torn, format!("{} was not written to its end", place()));
                    // Whatever follows a hole was not yet synced either.
                    if head.is_some_and(|head| head.boot != boot_id() && self.highest >= head.synced.seq) {
                        break;
                    }
                }
                _ => {
                    self.edited += 1;
                    self.find(Fault::Edited, format!("{} is not what sbx wrote", place()));
                }
            }
        }
        Ok(())
    }

    fn of(chain: &Chain, key: &Key) -> Result<Self> {
        let (head, files) = match File::open(chain.head_path()) {
            Ok(file) => chain::lock(&file).and_then(|()| Ok((chain.read_head(&file, key)?, chain.files())))?,
            Err(_) => (None, chain.files()),
        };
        let mut walk = Self::default();
        for &file in &files {
            walk.read(chain, file, key, head.as_ref())
                .with_context(|| format!("cannot read {}", chain.path(file).display()))?;
        }
        let range = |first, last| {
            if first == last { format!("record {first} is") } else { format!("records {first} to {last} are") }
        };
        for (first, last) in std::mem::take(&mut walk.missing) {
            walk.find(Fault::Removed, format!("{} missing", range(first, last)));
        }
        let end = walk.highest + walk.edited;
        match head {
            None if files.is_empty() => {}
            None => walk.find(
                Fault::CutOff,
                format!("{} is gone or changed, so the end cannot be checked", chain.head_path().display()),
            ),
            Some(head) if end.max(head.first - 1) >= head.last.seq => {}
            Some(head) if head.boot != boot_id() && end >= head.synced.seq => walk.find(
                Fault::Torn,
                format!("{} lost, having not reached the disk before a restart", range(end + 1, head.last.seq)),
            ),
            Some(head) => walk.find(
                Fault::CutOff,
                format!("{} missing at the end", range(end.max(head.first - 1) + 1, head.last.seq)),
            ),
        }
        Ok(walk)
    }
}

impl Log {
    pub fn verify(&self, only: Option<&str>) -> Result<Report> {
        let mut report = Report { ok: true, ..Report::default() };
        if self.names().is_empty() && !self.key_path.exists() {
            return Ok(report);
        }
        let lacking = || {
            hinted(
                format!("{} is missing, so nothing can be checked", self.key_path.display()),
                "restore it from a backup",
            )
        };
        let key = Key::load(&self.key_path)?.ok_or_else(lacking)?;
        // Retention may drop a file between the look at the head and the reading.
        let walk = |name: &str| Walk::of(&self.chain(name), &key).or_else(|_| Walk::of(&self.chain(name), &key));
        let mut all = walk(ALL)?;
        if all.records == 0 {
            all.find(Fault::Removed, format!("{} has no records", self.chain(ALL).folder.display()));
        }
        let mut names: BTreeMap<String, u32> = self.names().into_iter().map(|name| (name, 0)).collect();
        names.extend(std::mem::take(&mut all.opened));
        names.retain(|name, _| name != ALL && only.is_none_or(|only| only == name));
        let mut add = |sandbox: &str, walk: Walk| {
            (report.logs, report.records) = (report.logs + 1, report.records + walk.records);
            let findings = walk.findings.into_iter();
            report.findings.extend(findings.map(|(fault, detail)| Finding { sandbox: sandbox.into(), fault, detail }));
        };
        add(ALL, all);
        for (name, openings) in names {
            let mut walk = walk(&name)?;
            if openings > 1 || (openings == 1 && walk.records == 0 && walk.findings.is_empty()) {
                walk.find(Fault::Removed, "its whole log was removed".into());
            }
            add(&name, walk);
        }
        report.ok = !report.findings.iter().any(Finding::is_tampering);
        Ok(report)
    }
}
