//! Who may be reached. Every decision is a pure function of rules and a parsed request.

mod address;
mod decide;
mod file;
mod host;
mod links;
mod path;
mod pattern;
mod preset;
mod rule;

pub use address::Reach;
pub use decide::{Denial, Permit, Policy, Verdict};
pub use file::{Entry, PolicyFile};
pub use host::{Destination, Host};
pub use links::Links;
pub use path::{PathGlob, RequestPath};
pub use pattern::{Group, Pattern, Target};
pub use preset::Preset;
pub use rule::{Effect, Method, Rule};
