//! How an `apply` or an `undo` ends for one path.

use std::fmt;

#[derive(Debug, PartialEq)]
pub enum Applied {
    /// The host has the guest's version.
    Whole,
    /// It has that with the user's own changes.
    Merged,
    /// It has the guest's new keys. Of these others, it keeps the user's values.
    ByKey(Vec<String>),
    /// It stays held.
    Refused(Conflict),
}

/// Why a path is left alone.
#[derive(Clone, Debug, PartialEq)]
pub enum Conflict {
    Edited,
    Deleted,
    /// The guest moved it or appended to it, which needs no copy, and the user has replaced it since.
    NoCopy,
    CannotMoveBack,
    Moved,
    CheckedOut,
    Committed,
    /// These paths of an index.
    Staged(Vec<String>),
    Pruned,
    RepositoryInUse,
    /// The guest could not see what is there.
    Hidden,
    /// Why held commits do not merge, and the ref that has them.
    Diverged(String, String),
    Failed(String),
}

impl Conflict {
    /// Whether `--force` would replace what is there.
    pub fn can_be_forced(&self) -> bool {
        matches!(self, Self::Edited | Self::Deleted | Self::CannotMoveBack | Self::Committed | Self::Staged(_))
    }
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Edited => f.write_str("edited since, in a way that does not merge"),
            Self::Deleted => f.write_str("deleted since"),
            Self::NoCopy => f.write_str("the agent moved it or appended to it, and that file has since been replaced"),
            Self::CannotMoveBack => f.write_str("the agent moved it here, and its old place is left alone"),
            Self::Moved => {
                f.write_str("you have committed or switched since, so what came before that stays; `git revert` takes back a commit")
            }
            Self::CheckedOut => f.write_str("you have checked this branch out"),
            Self::Committed => f.write_str("it is committed on the branch that you are on"),
            Self::Staged(paths) => {
                let paths = sbx_base::text::some_of(paths.iter().map(|path| format!("{path:?}")), 5);
                write!(f, "you have staged {} since", paths.unwrap_or_default())
            }
            Self::Pruned => f.write_str("git has since pruned the commits that it had"),
            Self::RepositoryInUse => f.write_str("the agent made this repository, and you have worked in it"),
            Self::Hidden => f.write_str("yours is hidden from the agent, so it is never replaced"),
            Self::Diverged(why, name) => write!(f, "{why}; the agent's commits are at {name}"),
            Self::Failed(cause) => f.write_str(cause),
        }
    }
}

impl From<rustix::io::Errno> for Conflict {
    fn from(error: rustix::io::Errno) -> Self {
        Self::Failed(std::io::Error::from(error).to_string())
    }
}
