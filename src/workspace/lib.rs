//! The host folders that a guest sees, and the file server that shows them.
//!
//! Read-only, containment, masks and the guard are enforced here. A mount flag in the guest enforces nothing.

pub mod archive;
pub mod changes;
pub mod clone;
mod control;
mod copy;
mod fuse;
mod git;
pub mod guard;
mod identity;
pub mod location;
pub mod mask;
mod overlay;
mod path_key;
mod process;
mod quota;
mod rooted_dirs;
pub mod server;
mod share;
mod transport;
pub mod watch;

pub use control::Remote;
pub use path_key::{Key, normalise};
pub use process::{Job, Started, serve, start};
pub use quota::Quota;
pub use rooted_dirs::Folders;
pub use share::{Share, agree, parse_all};
