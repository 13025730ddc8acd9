//! Who may be reached. Every decision is a pure function of rules and a parsed request.

mod body;
mod decide;
mod entry;
mod explain;
mod file;
mod model;
mod org;
mod preset;
#[cfg(test)]
mod properties;
mod push;
mod rule;
mod target;

pub use body::{Condition, Content, git};
pub use decide::{Denial, Permit, Policy, Request, Verdict};
pub use entry::{Entry, Handler};
pub use file::{Inspect, PolicyFile};
pub use model::{Field, ModelApi, ModelCheck, Relay};
pub use org::{OrgPolicy, Question, Start, Veto};
pub use preset::Preset;
pub use push::Push;
pub use rule::{Effect, Rule};
pub use target::Target;
