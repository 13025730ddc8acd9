//! What is stored about sandboxes, snapshots and templates.

pub mod crash_record;
pub mod env_vars;
pub mod folder_ids;
pub mod jobs;
pub mod lease;
pub mod limits;
pub mod name;
pub mod snapshot_store;
pub mod spec;
pub mod staging_dir;
pub mod store;
pub mod system_log;
