//! The record of which commits are guests' and which versions the user has approved, across sandboxes and runs.
//!
//! The record is a file in the git folder that no guest sees, so it goes wherever the repository does. A file server
//! adds to it before it lets a ref move. The user's commits are all others that the local branches lead to.

use super::refs::id_of;
use super::store::{Entry, Walk};
use crate::identity::Identity;
use gix::ObjectId;
use gix::bstr::{BStr, BString};
use std::collections::{BTreeSet, HashMap, HashSet};

pub const RECORD: &str = "sbx-authorship";
const VERSION: u32 = 1;

pub fn heading() -> String {
    format!("version {VERSION}")
}

#[derive(Default)]
pub struct Record {
    /// `guest ID`: a guest brought this commit to a branch.
    pub guests: HashSet<ObjectId>,
    /// `missing ID`: one of those named this parent, which was not there, and which a guest could add later.
    pub missing: HashSet<ObjectId>,
    /// `left ID`: a guest took a branch off this commit, which is no less committed for that.
    pub left: BTreeSet<ObjectId>,
    /// `approved DIGEST`: the user has had this version of a guarded file in place, and no `withdrawn DIGEST` follows.
    pub approved: HashSet<String>,
    /// `overflow`, or a record that cannot be read.
    pub is_void: bool,
}

/// The user's commits, as far as they have been walked.
#[derive(Default)]
pub struct History {
    pub starts: BTreeSet<ObjectId>,
    pub walk: Walk,
    pub trees: Vec<ObjectId>,
    /// For each path, how many of `trees` were searched, and what they had.
    pub versions: HashMap<BString, (usize, HashSet<Entry>)>,
}

#[derive(Default)]
pub struct Authorship {
    pub read_as: Option<(Identity, u64)>,
    pub record: Record,
    pub history: History,
}

pub fn digest(name: &BStr, entry: Entry) -> String {
    sbx_base::hash::sha256(&[name, format!("\0{:o} {}", entry.mode(), entry.id).as_bytes()].concat())
}

impl Record {
    pub fn parse(text: &str) -> Self {
        let mut record =
            Self { is_void: text.lines().next().is_some_and(|first| first != heading()), ..Self::default() };
        // A line that a crash has torn announced what was never done.
        for line in text.lines() {
            match line.split_once(' ') {
                Some(("guest", id)) => record.guests.extend(id_of(id)),
                Some(("missing", id)) => record.missing.extend(id_of(id)),
                Some(("left", id)) => record.left.extend(id_of(id)),
                Some(("approved", digest)) => record.approved.extend([digest.into()]),
                Some(("withdrawn", digest)) => _ = record.approved.remove(digest),
                _ => record.is_void |= line == "overflow",
            }
        }
        record
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_of_a_record_is_read_and_a_newer_one_trusts_nothing() {
        let text = include_str!("../../../tests/data/formats/sbx-authorship");
        let Record { guests, missing, left, approved, is_void } = Record::parse(text);
        assert_eq!((guests.len(), missing.len(), left.len(), approved.len(), is_void), (2, 1, 1, 1, false));
        assert!(Record::parse(&text.replace(&heading(), "version 2")).is_void);
    }
}
