//! Who may be reached. Every decision is a pure function of rules and a parsed request.

mod address;
mod admission;
mod body;
mod ceiling;
mod decide;
mod entry;
mod explain;
mod file;
mod host;
mod links;
mod model;
mod package;
mod path;
mod pattern;
mod preset;
#[cfg(test)]
mod properties;
mod push;
mod rule;
mod target;

pub use address::{Reach, is_metadata};
pub use admission::{PackageRules, Unlisted, Withheld};
pub use body::{Condition, Content, git};
pub use ceiling::{Ceiling, Question, Start, Veto};
pub use decide::{Denial, Permit, Policy, Request, Verdict};
pub use entry::{Entry, Handler};
pub use file::{Inspect, PolicyFile};
pub use host::{Destination, Host};
pub use links::Links;
pub use model::{Field, ModelApi, ModelCheck, Relay};
pub use package::{Ecosystem, Package, PackageGlob, PackageName};
pub use path::{PathGlob, RequestPath};
pub use pattern::Pattern;
pub use preset::Preset;
pub use push::Push;
pub use rule::{Effect, Method, Rule};
pub use target::{Group, Target};
