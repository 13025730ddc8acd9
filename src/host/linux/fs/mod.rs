//! Files and folders: contained opening, metadata, renames, locks and watching.

mod beneath;
mod sync;

pub use beneath::{Symlinks, open_beneath};
pub use sync::sync_file_system;
