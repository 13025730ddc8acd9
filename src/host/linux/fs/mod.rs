//! Linux's own calls for [`crate::fs`]: its short cuts, and its form of what POSIX has no call for.

mod contents;
mod edit_stream;
mod event_queues;
mod getdents;
mod inotify;
mod lease;
mod link_watches;
mod paths;
mod statx;
mod volume;

pub use contents::{append, fallocate, punch_hole, reserve, seek, sync_file, sync_file_system};
pub use edit_stream::EditStream;
pub use event_queues::{EventQueues, PassedQueues};
pub use getdents::read_entries;
pub use lease::refuses_read_lease;
pub use paths::{SEARCH, SYS_FCHMODAT2, current_path, open_beneath, open_root, path_to, refer_to, set_mode_at};
pub use statx::{birth_time, statx};
pub(crate) use volume::troublesome;
pub use volume::{fix_birth_time, has_stable_inodes, is_local};
