//! The JSON of an image, as far as sbx needs it. OCI's and Docker's agree on all of this.

use super::digest::Digest;
use anyhow::{Context, Result};
use sbx_base::arch::Arch;
use sbx_base::error::hinted;
use sbx_base::text::{printable, some_of};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use std::collections::BTreeMap;

pub const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
pub const CONFIG_TYPES: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];

pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    let parsed = serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes));
    parsed.with_context(|| format!("its {what} cannot be read"))
}

/// Go writes an empty list or map as `null`.
fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(input: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn name(&self) -> String {
        printable(&format!("{}/{}", self.os, self.architecture))
    }

    /// An attestation, or an image that holds only data, says that it has none.
    fn is_stated(&self) -> bool {
        !["", "unknown"].contains(&self.architecture.as_str())
    }

    fn is_for(&self, guest: Arch) -> bool {
        self.os == "linux" && self.architecture == guest.name()
    }

    pub fn check(&self, guest: Arch) -> Result<()> {
        if self.is_stated() && !self.is_for(guest) { Err(wrong_platform([self.name()], guest)) } else { Ok(()) }
    }
}

fn wrong_platform(platforms: impl IntoIterator<Item = String>, guest: Arch) -> anyhow::Error {
    let theirs = some_of(platforms, 8).unwrap_or("no platform".into());
    hinted(
        format!("it is for another architecture: {theirs}, and the sandbox is linux/{guest}"),
        format!("build or pull it with `--platform linux/{guest}`, or pass another --arch"),
    )
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    #[serde(default, deserialize_with = "nullable")]
    pub annotations: BTreeMap<String, String>,
}

/// An index if it has no config.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub config: Option<Descriptor>,
    #[serde(deserialize_with = "nullable")]
    pub layers: Vec<Descriptor>,
    #[serde(deserialize_with = "nullable")]
    pub manifests: Vec<Descriptor>,
    #[serde(deserialize_with = "nullable")]
    pub annotations: BTreeMap<String, String>,
}

/// The entry for a guest: the one that asks least of its CPU, or else one for any platform.
pub fn choose(entries: &[Descriptor], guest: Arch) -> Result<&Descriptor> {
    let stated =
        || entries.iter().filter_map(|entry| Some((entry, entry.platform.as_ref().filter(|p| p.is_stated())?)));
    let ours = stated().filter(|(_, platform)| platform.is_for(guest));
    let best = ours.min_by_key(|(_, platform)| &platform.variant).map(|(entry, _)| entry);
    best.or_else(|| entries.iter().find(|entry| entry.platform.is_none()))
        .or_else(|| entries.first().filter(|_| stated().next().is_none()))
        .ok_or_else(|| wrong_platform(stated().map(|(_, platform)| platform.name()), guest))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ImageConfig {
    #[serde(flatten)]
    pub platform: Platform,
    #[serde(deserialize_with = "nullable")]
    pub config: Process,
    pub rootfs: Rootfs,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Process {
    #[serde(deserialize_with = "nullable")]
    pub env: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    pub entrypoint: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    pub cmd: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Rootfs {
    /// Of each layer, uncompressed.
    #[serde(deserialize_with = "nullable")]
    pub diff_ids: Vec<Digest>,
}

/// An entry of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Saved {
    pub config: String,
    #[serde(default, deserialize_with = "nullable")]
    pub repo_tags: Vec<String>,
    #[serde(default, deserialize_with = "nullable")]
    pub layers: Vec<String>,
}
