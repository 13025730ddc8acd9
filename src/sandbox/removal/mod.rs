//! Removes sandboxes, and keeps what they leave in the trash.

pub mod leftovers;
pub mod make_room;
pub mod remove;
pub mod sweep;
pub mod trash;
pub use make_room::has_full_share;
pub(crate) use make_room::{make_room, make_room_for_new, obtainable_room, size_of_copy};
pub use remove::{discard, remove, remove_or_keep, remove_unsaved};
pub(crate) use remove::{release_disk, save_clone, seize};
pub(crate) use sweep::{all_leftovers, sweep_without_waiting};
pub use sweep::{clear_leftovers, sweep};
pub(crate) use trash::lock_trash;
pub use trash::restore::restore_trashed;
pub use trash::{empty_trash, purge_trashed};
