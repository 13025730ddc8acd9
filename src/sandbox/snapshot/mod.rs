//! Snapshots, forks and templates.

pub mod fork;
pub(crate) mod old_guest;
pub mod rollback;
pub mod template;
pub mod template_archive;
pub use fork::fork;
pub(crate) use fork::{copy_files, create_from_copy};
pub use rollback::{roll_back, save_snapshot};
pub use template::save_template;
pub use template_archive::{export_template, load_template};
