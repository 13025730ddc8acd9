//! Which packages a project's lock files name.

pub(crate) mod parse;
mod record;
mod search;

pub use record::{LockedPackages, Workspace};
