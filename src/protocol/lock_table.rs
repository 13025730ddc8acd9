//! Locks on one file, with POSIX's rules for ranges. Init keeps them by owner, and the file server keeps their sum.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Locks of one family never conflict with those of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Family {
    /// POSIX record locks and open file description locks.
    Record,
    Flock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Read,
    Write,
}

/// The bytes from `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub start: u64,
    pub end: u64,
}

impl Span {
    /// However long the file grows.
    pub const WHOLE: Self = Self { start: 0, end: 1 << 63 };

    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lock {
    /// A process, or [`Lock::ANY_OWNER`].
    pub owner: u32,
    pub span: Span,
    pub kind: Kind,
}

impl Lock {
    /// For the lock of an open file, which has no name, and for a sum of locks.
    pub const ANY_OWNER: u32 = 0;
}

/// The strongest lock on each byte that has any, in order.
pub type Coverage = Vec<(Span, Kind)>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Table(pub Vec<Lock>);

impl Table {
    fn owned_by(owner: u32, coverage: Coverage) -> impl Iterator<Item = Lock> {
        coverage.into_iter().map(move |(span, kind)| Lock { owner, span, kind })
    }

    /// Adds a lock. Where its owner has a stronger one, that stays.
    pub fn raised(&self, new: Lock) -> Self {
        let (own, others): (Vec<_>, Vec<_>) = self.0.iter().chain([&new]).partition(|lock| lock.owner == new.owner);
        Self(others.into_iter().chain(Self::owned_by(new.owner, Self(own).coverage(None))).collect())
    }

    /// Leaves `owner` with no more than `most` in `span`.
    pub fn lowered(&self, owner: u32, span: Span, most: Option<Kind>) -> Self {
        let mut kept = Vec::new();
        for lock in &self.0 {
            if lock.owner != owner || !lock.span.overlaps(span) || Some(lock.kind) <= most {
                kept.push(*lock);
                continue;
            }
            let ends = [Span { end: span.start, ..lock.span }, Span { start: span.end, ..lock.span }];
            kept.extend(ends.into_iter().filter(|rest| rest.start < rest.end).map(|span| Lock { span, ..*lock }));
            let inside = Span { start: span.start.max(lock.span.start), end: span.end.min(lock.span.end) };
            kept.extend(most.map(|kind| Lock { owner, span: inside, kind }));
        }
        Self(kept)
    }

    /// Whether `owner` has a lock on every byte of `span`.
    pub fn covers(&self, owner: u32, span: Span) -> bool {
        let own = Self(self.0.iter().filter(|lock| lock.owner == owner).copied().collect());
        differences(&own.coverage(None), &vec![(span, Kind::Read)]).iter().all(|(_, held, _)| held.is_some())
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
                let kind = if writers > 0 { Kind::Write } else { Kind::Read };
                match coverage.last_mut() {
                    Some((last, last_kind)) if last.end == start && *last_kind == kind => last.end = end,
                    _ => coverage.push((Span { start, end }, kind)),
                }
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
            steps in prop::collection::vec((0..3u32, 0..12u64, 1..6u64, 0..3usize, any::<bool>()), 0..40),
        ) {
            let mut table = Table::default();
            let mut model = [[None; 20]; 3];
            let mut on_host = [None; 20];
            for (owner, start, length, kind, raises) in steps {
                let span = Span { start, end: start + length };
                let kind = [None, Some(Kind::Read), Some(Kind::Write)][kind];
                let bytes = &mut model[owner as usize][span.start as usize..span.end as usize];
                prop_assert_eq!(table.covers(owner, span), bytes.iter().all(Option::is_some));
                let before = table.coverage(None);
                if let Some(kind) = kind.filter(|_| raises) {
                    table = table.raised(Lock { owner, span, kind });
                    bytes.iter_mut().for_each(|held| *held = Some(kind).max(*held));
                } else {
                    table = table.lowered(owner, span, kind);
                    bytes.iter_mut().for_each(|held| *held = kind.min(*held));
                }
                for (span, _, new) in differences(&before, &table.coverage(None)) {
                    on_host[span.start as usize..span.end as usize].fill(new);
                }
                let strongest: [_; 20] = std::array::from_fn(|byte| model.iter().filter_map(|owner| owner[byte]).max());
                prop_assert_eq!(on_host, strongest);
            }
        }
    }
}
