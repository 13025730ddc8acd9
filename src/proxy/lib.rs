//! The only way out of a guest. Each connection is decided, then tunnelled, intercepted or refused.
//!
//! Each layer uses only those after it:
//!
//! - `connection/` takes a guest's stream and decides on it. TLS is intercepted in `connection/tls_intercept.rs`.
//! - `mcp/` serves the MCP servers that run outside the guest.
//! - `http/` takes one request through `http/pipeline.rs`. Keys are injected in `http/inject_secrets.rs`.
//! - `session.rs` is what one connection's requests share, and `state.rs` what all connections do.
//! - `approval/` is the queue of what no rule allows, and holds requests until the user's answer.
//! - `upstream/` dials servers.
//! - `threads.rs` runs the connections, on as many threads as there is use for.

mod access;
mod approval;
mod audit;
mod ca;
mod connection;
mod counters;
mod diagnostics;
mod failure;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod http;
mod mcp;
mod revocation;
mod session;
mod state;
#[cfg(test)]
mod tests;
mod threads;
mod token_meter;
mod upstream;

pub use access::{Access, AccessSource, McpServerAccess};
pub use approval::{Answered, ApprovalRequest, Asker, Attempt, Extent, FirstRequest, Queue, Waiting};
pub use ca::CertAuthority;
pub use counters::{Cause, Counters, Summary, Tally};
pub use state::{Proxy, Records};
pub use token_meter::TokenMeter;
pub use upstream::meter::Meter;
