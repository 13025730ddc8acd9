//! The host folders that a guest sees, and the file server that shows them.
//!
//! Read-only, containment, masks and the guard are enforced here. A mount flag in the guest enforces nothing.
//!
//! A request comes in through `transport`, is decoded with `fuse`, and is handled by `server`. That makes every change
//! through `overlay`, where `hold_write` decides whether it is held for the user's approval. `guard` has the rules
//! for that, `mask` decides what is hidden, and `changes` records it all for `diff`, `apply` and `undo`.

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
pub mod self_check;
pub mod server;
mod share;
mod spelling;
mod transport;
pub mod watch;

pub use control::FileServerControl;
pub use path_key::PathKey;
pub use process::{FileServerConfig, FileServerProcess, main, start};
pub use quota::Quota;
pub use rooted_dirs::RootedDirs;
pub use share::{Share, agree, parse_all};
pub use transport::Transport;
