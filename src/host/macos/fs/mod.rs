//! Darwin's form of what [`crate::fs`] needs and POSIX has no call for.

mod contents;
mod core_services;
mod edit_stream;
mod paths;
mod volume;

pub use contents::{punch_hole, reserve, seek, sync_file, sync_file_system};
pub use edit_stream::EditStream;
pub use paths::{SEARCH, current_path, set_mode_at, stored_name};
pub(crate) use volume::troublesome;
pub use volume::{birth_time, fix_birth_time, has_stable_inodes, is_local};
