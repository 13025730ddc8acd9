//! The locks that the guest's programs hold on one file, with POSIX's rules for ranges.

use sbx_host::fs::{LockKind, RangeLock};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Read,
    Write,
}

impl From<LockKind> for Kind {
    fn from(kind: LockKind) -> Self {
        match kind {
            LockKind::Read => Self::Read,
            LockKind::Write => Self::Write,
        }
    }
}

impl From<Kind> for LockKind {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Read => Self::Read,
            Kind::Write => Self::Write,
        }
    }
}

/// The bytes from `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub start: u64,
    pub end: u64,
}

impl Span {
    pub const WHOLE: Self = Self { start: 0, end: RangeLock::UNBOUNDED };

    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }
}

/// Who asks for a lock, or holds it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    /// Stands for a process, or for an open file. The guest does not say which.
    pub owner: u64,
    pub handle: u64,
    pub pid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lock {
    pub holder: Holder,
    pub span: Span,
    pub kind: Kind,
}

/// The strongest lock on each byte that has any, in order.
pub type Coverage = Vec<(Span, Kind)>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Table(pub Vec<Lock>);

impl Table {
    pub fn conflict(&self, wanted: &Lock) -> Option<&Lock> {
        self.0.iter().find(|held| {
            held.holder.owner != wanted.holder.owner
                && held.span.overlaps(wanted.span)
                && held.kind.max(wanted.kind) == Kind::Write
        })
    }

    pub fn without(&self, owner: u64, span: Span) -> Self {
        let mut kept = Vec::new();
        for lock in &self.0 {
            if lock.holder.owner != owner || !lock.span.overlaps(span) {
                kept.push(*lock);
                continue;
            }
            let ends = [Span { end: span.start, ..lock.span }, Span { start: span.end, ..lock.span }];
            kept.extend(ends.into_iter().filter(|rest| rest.start < rest.end).map(|span| Lock { span, ..*lock }));
        }
        Self(kept)
    }

    /// The new lock replaces its owner's others in its span, and absorbs those of its kind that it touches.
    pub fn with(&self, mut new: Lock) -> Self {
        let Self(mut locks) = self.without(new.holder.owner, new.span);
        locks.retain(|lock| {
            let touches = lock.span.end == new.span.start || lock.span.start == new.span.end;
            let is_absorbed = touches && lock.holder.owner == new.holder.owner && lock.kind == new.kind;
            if is_absorbed {
                new.span = Span { start: new.span.start.min(lock.span.start), end: new.span.end.max(lock.span.end) };
            }
            !is_absorbed
        });
        locks.push(new);
        Self(locks)
    }

    pub fn touches(&self, span: Span) -> bool {
        self.0.iter().any(|lock| lock.span.overlaps(span))
    }

    /// If any lock touches `exclusive`, all of that counts as locked for writing.
    pub fn coverage(&self, exclusive: Option<Span>) -> Coverage {
        let widened = exclusive.filter(|span| self.touches(*span)).map(|span| (span, Kind::Write));
        let mut steps = BTreeMap::<u64, [i64; 2]>::new();
        for (span, kind) in self.0.iter().map(|lock| (lock.span, lock.kind)).chain(widened) {
            steps.entry(span.start).or_default()[kind as usize] += 1;
            steps.entry(span.end).or_default()[kind as usize] -= 1;
        }
        let mut coverage = Coverage::new();
        let mut start = 0;
        let mut readers = 0;
        let mut writers = 0;
        for (end, [more_readers, more_writers]) in steps {
            if readers + writers > 0 {
                coverage.push((Span { start, end }, if writers > 0 { Kind::Write } else { Kind::Read }));
            }
            start = end;
            readers += more_readers;
            writers += more_writers;
        }
        coverage
    }
}

fn kind_at(coverage: &Coverage, byte: u64) -> Option<Kind> {
    let (span, kind) = coverage.get(coverage.partition_point(|(span, _)| span.end <= byte))?;
    (span.start <= byte).then_some(*kind)
}

/// Each span in which they differ, with its old lock and its new one.
pub fn differences(old: &Coverage, new: &Coverage) -> Vec<(Span, Option<Kind>, Option<Kind>)> {
    let mut cuts = Vec::from_iter(old.iter().chain(new).flat_map(|(span, _)| [span.start, span.end]));
    cuts.sort_unstable();
    cuts.dedup();
    let spans = cuts.windows(2).map(|ends| Span { start: ends[0], end: ends[1] });
    let compared = spans.map(|span| (span, kind_at(old, span.start), kind_at(new, span.start)));
    compared.filter(|(_, old, new)| old != new).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(sbx_testing::seeded(300))]
        #[test]
        fn ranges_behave_as_a_lock_for_each_byte_would(
            steps in prop::collection::vec((0..3usize, 0..12u64, 1..6u64, 0..3usize), 0..40),
        ) {
            let mut table = Table::default();
            let mut model = [[None; 20]; 3];
            let mut on_host = [None; 20];
            for (owner, start, length, kind) in steps {
                let span = Span { start, end: start + length };
                let kind = [None, Some(Kind::Read), Some(Kind::Write)][kind];
                let bytes = span.start as usize..span.end as usize;
                let before = table.coverage(None);
                if let Some(kind) = kind {
                    let lock = Lock { holder: Holder { owner: owner as u64, handle: 0, pid: 0 }, span, kind };
                    let mut others = (0..3).filter(|other| *other != owner).flat_map(|other| model[other][bytes.clone()].to_vec());
                    let is_blocked = others.any(|held| held.is_some_and(|held: Kind| held.max(kind) == Kind::Write));
                    prop_assert_eq!(table.conflict(&lock).is_some(), is_blocked);
                    if is_blocked {
                        continue;
                    }
                    table = table.with(lock);
                } else {
                    table = table.without(owner as u64, span);
                }
                model[owner][bytes].fill(kind);
                for (span, _, new) in differences(&before, &table.coverage(None)) {
                    on_host[span.start as usize..span.end as usize].fill(new);
                }
                let strongest: [_; 20] = std::array::from_fn(|byte| model.iter().filter_map(|owner| owner[byte]).max());
                prop_assert_eq!(on_host, strongest);
            }
        }
    }
}
