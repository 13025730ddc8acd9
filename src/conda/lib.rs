//! Resolves packages from a conda channel, and turns them into a tar archive that a guest unpacks.
//!
//! It does no I/O of its own, and nothing of a package is run or written on the host.

mod index;
mod prefix;
mod solve;
mod unpack;

pub use index::Index;
pub use solve::{Package, Query};
pub use unpack::Environment;

use url::Url;

/// conda-forge, where conda's own clients look for it.
pub fn default_channel() -> anyhow::Result<Url> {
    let alias = rattler_conda_types::ChannelConfig::default_with_root_dir("/".into()).channel_alias;
    Ok(alias.join("conda-forge/")?)
}

#[cfg(test)]
mod tests;
