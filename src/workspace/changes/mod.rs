//! What a guest has done to its shares, and how to show it, let it through or take it back.
//!
//! All of it is in one folder: a ledger, and a vault with the files that the ledger names.

mod feed;
mod journal;
mod ledger;
mod rekey;
mod report;
mod restore;
mod stand_in;
mod state;
mod vault;

pub use feed::{Deed, Feed};
pub use journal::Journal;
pub use ledger::{Event, Shadow, ShadowKind};
pub use rekey::Renames;
pub use report::{Change, ChangeKind, Changes, Content, Runs, is_chosen};
pub use restore::Undone;
pub use state::{Stamp, State};
pub use vault::{Object, land};
