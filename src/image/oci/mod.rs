//! Images and other artifacts in OCI's format, from a registry, a layout or a `docker save` file.
//!
//! All of it may be hostile. Content is used only after its digest has been checked.

mod blob;
mod digest;
mod documents;
mod layer;
mod local;
mod login;
mod registry;
mod source;
#[cfg(test)]
mod tests;

pub use layer::Layer;
pub use source::Source;

use anyhow::{Context, Result, bail, ensure};
use digest::Digest;
use documents::{CONFIG_TYPES, Descriptor, ImageConfig, Manifest, Saved, parse};
use local::Local;
use registry::Registry;
use sbx_base::arch::Arch;
use sbx_base::env::Env;
use sbx_base::error::{Report, hinted};
use sbx_base::progress::Progress;
use sbx_base::size::Size;
use sbx_base::text::{printable, some_of};
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

/// Of all layers together, both as they are stored and uncompressed.
pub const MAX_IMAGE: Size = Size::mib(64 << 10);
/// Of an index, a manifest or a config.
const MAX_DOCUMENT: Size = Size::mib(8);
const MAX_LAYERS: usize = 512;
const MAX_NESTED_INDEXES: usize = 4;
const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub env: BTreeMap<String, String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
}

pub struct Found {
    /// What [`Source::pinned`] takes: the index's if there is one.
    pub digest: String,
    /// The manifest's, over those of the indexes that lead to it.
    pub annotations: BTreeMap<String, String>,
    /// Empty unless it is an image.
    pub config: Config,
    pub config_type: String,
    pub config_bytes: Vec<u8>,
    pub layers: Vec<Layer>,
}

impl Found {
    /// As opposed to another kind of artifact.
    pub fn is_image(&self) -> bool {
        CONFIG_TYPES.contains(&self.config_type.as_str())
    }
}

enum Store {
    Registry(Box<Registry>),
    Local(Local),
}

impl Store {
    /// A registry knows it by `digest`, a folder or an archive by `name`.
    fn blob(&self, digest: &Digest, name: &str, skipped: u64) -> Result<Box<dyn Read>> {
        Ok(match self {
            Self::Registry(registry) => Box::new(registry.blob(&digest.to_string(), skipped)?),
            Self::Local(local) => {
                let mut slice = local.get(name)?;
                (slice.start, slice.size) = (slice.start + skipped, slice.size.saturating_sub(skipped));
                Box::new(slice)
            }
        })
    }

    fn document(&self, digest: &Digest, is_manifest: bool) -> Result<Vec<u8>> {
        let bytes = match self {
            Self::Registry(registry) if is_manifest => registry.manifest(&digest.to_string())?,
            _ => read_document(self.blob(digest, &digest.path(), 0)?)?,
        };
        digest.check(&bytes[..]).map(|()| bytes)
    }
}

fn too_large(limit: Size) -> String {
    format!("it is over the limit of {}", limit.rounded())
}

fn read_document(inner: impl Read) -> Result<Vec<u8>> {
    let message = format!("a manifest or config is over the limit of {}", MAX_DOCUMENT.rounded());
    let mut bytes = Vec::new();
    blob::Limited { inner, left: MAX_DOCUMENT.0, message }.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads the manifest and the config. A layer is fetched when it is opened, into a nameless file in `scratch`.
pub fn fetch(env: &Env, source: &Source, arch: Arch, scratch: &Path, progress: &dyn Progress) -> Result<Found> {
    let _step = progress.wait(&format!("Reading {source}"));
    std::fs::create_dir_all(scratch)?;
    let pin = source.digest().map(str::parse).transpose()?;
    let found = match source {
        Source::Registry(reference) => {
            Registry::open(reference, &sbx_net::HostNetwork::load(env)?, login::settings_path(env))
                .and_then(|registry| from_registry(registry, reference.tag().unwrap_or_default(), pin, arch, scratch))
        }
        Source::Local { path, name, .. } => {
            Local::open(path, scratch).and_then(|local| from_local(local, name.as_deref(), pin, arch, scratch))
        }
    };
    found.map_err(tamed).with_context(|| format!("cannot read {source}"))
}

/// Parsers quote their input, which is a stranger's.
pub fn tamed(error: anyhow::Error) -> anyhow::Error {
    let Report { message, hint } = Report::from(&error);
    Report { message: printable(&message).chars().take(1000).collect(), hint }.into()
}

fn from_registry(registry: Registry, tag: &str, pin: Option<Digest>, arch: Arch, scratch: &Path) -> Result<Found> {
    let bytes = registry.manifest(&pin.as_ref().map_or(tag.into(), Digest::to_string))?;
    let digest = pin.unwrap_or_else(|| Digest::of(&bytes));
    digest.check(&bytes[..])?;
    descend(Store::Registry(registry.into()), &digest, &bytes, arch, scratch)
}

/// Those of `images` that go by `wanted`. Without a name there must be only one.
fn named<T>(mut images: Vec<T>, wanted: Option<&str>, names: impl Fn(&T) -> Vec<String>) -> Result<Vec<T>> {
    let mut known = Vec::from_iter(images.iter().filter_map(|image| names(image).into_iter().next()));
    known.dedup();
    let fits = |name: &String, wanted: &str| {
        [name, name.strip_suffix(":latest").unwrap_or(name)]
            .iter()
            .any(|name| name.strip_suffix(wanted).is_some_and(|start| start.is_empty() || start.ends_with(['/', ':'])))
    };
    images.retain(|image| wanted.is_none_or(|wanted| names(image).iter().any(|name| fits(name, wanted))));
    let is_one = images.iter().all(|image| names(image) == names(&images[0]));
    if is_one && !images.is_empty() {
        return Ok(images);
    }
    let message = if is_one { "it holds no such image" } else { "it holds several images" };
    let choices = some_of(known, 8).map(|names| printable(&format!("add #NAME or #TAG for one of {names}")));
    Err(hinted(message, choices.unwrap_or("save the image again".into())))
}

fn from_local(local: Local, name: Option<&str>, pin: Option<Digest>, arch: Arch, scratch: &Path) -> Result<Found> {
    let index = local.find("index.json").map(|index| parse::<Manifest>(&read_document(index)?, "index.json"));
    let mut entries = index.transpose()?.unwrap_or_default().manifests;
    if entries.is_empty() {
        return from_saved(local, name, pin, arch, scratch);
    }
    let names =
        |entry: &Descriptor| NAME_ANNOTATIONS.iter().filter_map(|key| entry.annotations.get(*key).cloned()).collect();
    // Several tags of one image are no choice.
    entries.dedup_by(|a, b| name.is_none() && a.digest == b.digest);
    let digest = match pin {
        Some(digest) => digest,
        None => documents::choose(&named(entries, name, names)?, arch)?.digest.clone(),
    };
    let store = Store::Local(local);
    let bytes = store.document(&digest, true)?;
    descend(store, &digest, &bytes, arch, scratch)
}

/// The format of `docker save` before Docker 25. An image's digest is that of its config.
fn from_saved(local: Local, name: Option<&str>, pin: Option<Digest>, arch: Arch, scratch: &Path) -> Result<Found> {
    let list =
        local.find("manifest.json").ok_or_else(|| hinted("it has no index.json or manifest.json", local::FORMS))?;
    let mut images: Vec<Saved> = parse(&read_document(list)?, "manifest.json")?;
    let config = |image: &Saved| read_document(local.get(&image.config)?);
    images
        .retain(|image| pin.as_ref().is_none_or(|pin| config(image).is_ok_and(|bytes| pin.check(&bytes[..]).is_ok())));
    let image = named(images, name, |image| image.repo_tags.clone())?.swap_remove(0);
    let bytes = config(&image)?;
    let stem = image.config.trim_end_matches(".json").rsplit(['/', ':']).next().unwrap_or_default();
    if let Ok(digest) = format!("sha256:{stem}").parse::<Digest>() {
        digest.check(&bytes[..])?;
    }
    let digests = parse::<ImageConfig>(&bytes, "config")?.rootfs.diff_ids;
    ensure!(digests.len() == image.layers.len(), "its config and its manifest.json list different layers");
    let mut layers = Vec::new();
    for (digest, name) in digests.into_iter().zip(image.layers) {
        let media_type = "application/vnd.oci.image.layer.v1.tar".into();
        let size = local.get(&name)?.size;
        layers
            .push((Descriptor { media_type, digest, size, platform: None, annotations: BTreeMap::new() }, Some(name)));
    }
    found(Store::Local(local), &Digest::of(&bytes), (CONFIG_TYPES[1].into(), bytes), layers, arch, scratch)
}

/// From an index or a manifest that has been checked, to the manifest for a guest.
fn descend(store: Store, digest: &Digest, bytes: &[u8], arch: Arch, scratch: &Path) -> Result<Found> {
    let mut manifest = parse::<Manifest>(bytes, "manifest")?;
    let mut annotations = BTreeMap::new();
    for _ in 0..=MAX_NESTED_INDEXES {
        annotations.extend(manifest.annotations);
        if let Some(config) = manifest.config {
            let config = (config.media_type, store.document(&config.digest, false)?);
            let layers = manifest.layers.into_iter().map(|layer| (layer, None)).collect();
            return Ok(Found { annotations, ..found(store, digest, config, layers, arch, scratch)? });
        }
        if manifest.manifests.is_empty() {
            return Err(hinted(
                "its manifest is empty, or in Docker's first format",
                "push it again with a newer tool",
            ));
        }
        let entry = documents::choose(&manifest.manifests, arch)?;
        annotations.extend(entry.annotations.clone());
        manifest = parse(&store.document(&entry.digest, true)?, "manifest")?;
    }
    bail!("its indexes are nested more than {MAX_NESTED_INDEXES} deep")
}

fn found(
    store: Store,
    digest: &Digest,
    (config_type, config_bytes): (String, Vec<u8>),
    layers: Vec<(Descriptor, Option<String>)>,
    arch: Arch,
    scratch: &Path,
) -> Result<Found> {
    ensure!(layers.len() <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers");
    ensure!(
        layers.iter().fold(0, |sum, (layer, _)| layer.size.saturating_add(sum)) <= MAX_IMAGE.0,
        too_large(MAX_IMAGE)
    );
    let is_image = CONFIG_TYPES.contains(&config_type.as_str());
    let image: ImageConfig = if is_image { parse(&config_bytes, "config")? } else { ImageConfig::default() };
    image.platform.check(arch)?;
    let documents::Process { env, entrypoint, cmd } = image.config;
    let env = env.iter().filter_map(|entry| entry.split_once('=')).map(|(name, value)| (name.into(), value.into()));
    let store = Arc::new(store);
    let layer = |(Descriptor { media_type, digest, size, .. }, saved_as)| Layer {
        media_type,
        size,
        digest,
        saved_as,
        store: store.clone(),
        scratch: scratch.into(),
        checked: Default::default(),
    };
    Ok(Found {
        digest: digest.to_string(),
        annotations: BTreeMap::new(),
        config: Config { env: env.collect(), entrypoint, cmd },
        config_type,
        config_bytes,
        layers: layers.into_iter().map(layer).collect(),
    })
}
