//! Removes sandboxes, and keeps what they leave in the trash.

mod free_space;
pub mod leftovers;
pub mod remove;
pub mod sweep;
pub mod trash;
pub use free_space::has_full_share;
pub(crate) use free_space::{ensure_free_space, ensure_space_for_new, obtainable_space, size_of_copy};
pub use remove::{discard, remove, remove_or_keep, remove_unsaved};
pub(crate) use remove::{discard_unstarted, lock_for_removal, release_disk, save_clone};
pub(crate) use sweep::{all_leftovers, sweep_without_waiting};
pub use sweep::{clear_leftovers, sweep};
pub(crate) use trash::lock_trash;
pub use trash::restore::restore_trashed;
pub use trash::{empty_trash, purge_trashed};
