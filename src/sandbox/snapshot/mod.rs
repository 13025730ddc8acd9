//! Snapshots, forks and templates.

pub mod fork;
pub mod rollback;
pub mod template;
pub mod template_archive;
