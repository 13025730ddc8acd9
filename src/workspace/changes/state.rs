//! The types in which the event log describes a path's past.

use super::Object;
use crate::path_key::PathKey;
use rustix::fs::FileType;
use sbx_base::time::Timestamp;
use sbx_host::fs::{Metadata, file_type};
use serde::{Deserialize, Serialize};
use std::ops::RangeInclusive;

/// Mode, size and modification time. Those of a folder change with what is in it, so it has only the first.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp(u16, u64, i64, u32);

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        match metadata.kind() {
            FileType::Directory => Self(metadata.mode, 0, 0, 0),
            _ => Self(metadata.mode, metadata.size, metadata.modified.seconds, metadata.modified.nanoseconds),
        }
    }

    pub fn mode(self) -> u16 {
        self.0
    }

    pub fn size(self) -> u64 {
        self.1
    }

    pub fn modified_seconds(self) -> i64 {
        self.2
    }

    /// Whether they differ in their permissions at most.
    pub fn has_same_content(self, other: Self) -> bool {
        file_type(self.0) == file_type(other.0) && Self(other.0, self.1, self.2, self.3) == other
    }
}

/// SHA-256 of a file's bytes, or of a git index's entries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Digest(pub [u8; 32]);

impl std::fmt::Display for Digest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl std::str::FromStr for Digest {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        Ok(Self(hex::FromHex::from_hex(text)?))
    }
}

sbx_base::serde_as_text!(Digest);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BlobId(pub u64);

/// The first `size` bytes of a blob. So the versions of a file that has only grown share one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Content {
    pub blob: BlobId,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
}

/// Bytes that history may need. They are copied only when the guest is about to destroy them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    pub place: Place,
    pub author: Author,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    /// The file at this path, as it was last seen.
    Share(PathKey, Stamp),
    /// In the blob store.
    Vault { object: Object, bytes: u64, run: u64, account: Account },
    /// The user replaced it before there was a copy.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Author {
    /// The guest has at most moved it or changed its mode. So it is the whole file, with the user's later edits.
    User,
    /// The same, and there have been such edits.
    UserSince,
    /// It stands for these very bytes.
    Fixed,
}

/// Which budget a copy in the blob store counts against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Account {
    /// What the guest destroyed. Past the undo limit, the change is refused.
    Destroyed,
    /// What the guest wrote, as the base of a merge. Past the limit, there is no copy.
    MergeBase,
    /// What a command replaced.
    Replaced,
}

/// What is at a path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State<Body = Content> {
    Absent,
    Folder {
        mode: u16,
    },
    /// A file, a link or a pipe.
    File {
        mode: u16,
        body: Body,
    },
    /// The value of a git ref, whether it is loose or packed.
    Ref(String),
}

impl<Body> State<Body> {
    pub fn mode(&self) -> Option<u16> {
        match self {
            Self::Absent => None,
            Self::Folder { mode } | Self::File { mode, .. } => Some(*mode),
            Self::Ref(_) => Some(0o100644),
        }
    }

    pub fn kind(&self) -> Option<FileType> {
        self.mode().map(file_type)
    }

    pub fn body(&self) -> Option<&Body> {
        if let Self::File { body, .. } = self { Some(body) } else { None }
    }

    pub fn ref_value(&self) -> Option<&str> {
        if let Self::Ref(value) = self { Some(value) } else { None }
    }

    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }

    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }
}

/// All that the guest did to a path in one run, while nobody else changed it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub run: u64,
    pub time: Timestamp,
    pub before: State,
    /// While the step is open, this is only how the path was when it was opened.
    pub after: State,
    /// Of the path as the guest left it.
    pub stamp: Option<Stamp>,
    pub is_open: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkout: Option<Box<Checkout>>,
    /// Where the guest found the file that it has moved here. A move is undone at both ends or at neither.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moved_from: Option<PathKey>,
    /// What it leaves at the path may have bytes that the guest has not seen, so masks treat the file as the user's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unseen: bool,
    /// The user keeps it, so `diff` and `undo` pass over it, and the guest's next change is a new step.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_accepted: bool,
}

/// Where `HEAD` stood during a step on a ref or an index.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkout {
    pub commit_before: Option<String>,
    pub commit_after: Option<String>,
    /// Whether some worktree was on this branch.
    pub was_on_branch: bool,
}

impl Step {
    /// Whether a `diff` or an `undo` of these runs covers it.
    pub fn is_covered_by(&self, runs: &RangeInclusive<u64>) -> bool {
        runs.contains(&self.run) && !self.is_accepted
    }

    pub fn blobs(&self) -> impl Iterator<Item = BlobId> {
        [&self.before, &self.after].into_iter().filter_map(State::body).map(|content| content.blob)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplacedBy {
    /// Or by `apply`, on its behalf.
    Agent,
    /// `undo` or `history restore`.
    Command,
    /// It was held, and `undo` or `apply` dropped it.
    Dropped,
}

/// A version that no step leads back to any more.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub path: PathKey,
    pub state: State,
    pub run: u64,
    pub time: Timestamp,
    pub replaced_by: ReplacedBy,
    /// It is only the end of the file, which was cut off at this length.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    /// It is a copy of this blob, a file that the guest only moved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup_of: Option<BlobId>,
}
