//! Everything about packages.
//!
//! - `registries/` finds where each registry is, from the user's settings and the host's own clients.
//! - `formats/` reads each ecosystem's URLs, listings and files.
//! - `rules.rs` and `lockfiles/` decide which packages a guest may have.
//! - `gateway/` serves a guest's requests to registries under those rules, through `cache.rs`.

mod cache;
mod digest;
mod formats;
pub mod gateway;
mod group;
mod link_grants;
pub mod lockfiles;
mod name;
pub mod registries;
mod rules;
#[cfg(test)]
mod tests;

pub use cache::Cache;
pub use formats::listing::Listing;
pub use formats::{deb, npm_audit, pypi_api};
pub use group::Group;
pub use link_grants::{FollowUp, Link, LinkGrants, Referrer};
pub use name::{Ecosystem, Package, PackageGlob, PackageName};
pub use registries::Registries;
pub use rules::{PackageRules, Unlisted, Withheld};

use digest::{Digest, Hasher};

/// The Debian release that the base image is built from.
pub const DEBIAN_SUITE: &str = "trixie";
