//! A command's work on the folders that a guest shares.

mod mask_notice;
mod outdated;
pub mod outer_git;
pub mod relink;
pub mod runs;
pub use outdated::changes_to_edit;
pub(crate) use outdated::stop_if_outdated;
pub(crate) use outer_git::update_outer_git;
pub use relink::relink;
pub(crate) use relink::relink_copy;
pub(crate) use runs::{begin_run, retention};
