//! What a guest boots from, and the cache that keeps it.
//!
//! An entry is built in a scratch folder under the cache's lock, and renamed into place when whole.
//! It never changes afterwards.

pub mod debian;
mod download;
mod erofs;
mod extent;
pub mod import;
pub mod initramfs;
mod kernel;
pub mod oci;
mod pinned_hosts;
pub mod qemu;
pub mod rootfs;
mod tree;

pub use debian::{Archive, sources as apt_sources};
pub use download::Downloader;

use anyhow::{Context, Result};
use sbx_base::arch::Arch;
use sbx_base::progress::Progress;
use sbx_base::versioned_file::{self, Format};
use sbx_packages::Registries;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// Run in a guest to finish the base. The second is its argument, and asks the tools for their versions and registries.
pub const SETUP_SCRIPT: &str = include_str!("setup.sh");
pub const DEFAULTS_SCRIPT: &str = include_str!("defaults.py");
/// Goes up when the code that builds an entry changes what is in it.
const RECIPE: &str = "2";

/// The entries of one architecture. Those of both lie in the same folder, under other names.
#[derive(Clone)]
pub struct Cache {
    folder: PathBuf,
    pub arch: Arch,
}

/// The kernel and the root file system that all agents share.
pub struct Base(pub PathBuf);

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// Tells this build from another of the same recipe, since a layer fits only its own base.
    pub id: String,
    #[serde(default = "unrecorded_arch")]
    pub arch: Arch,
    pub registries: Registries,
    /// Absent for sbx's own base.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<Origin>,
    /// The versions of `node`, `npm` and `python` in sbx's own base. Empty for an OCI image.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub versions: BTreeMap<String, String>,
    /// What its tools need to be set.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
}

/// sbx 0.1.0 had no other.
fn unrecorded_arch() -> Arch {
    Arch::Amd64
}

/// The OCI image that a base was made of.
#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    pub source: oci::Source,
    pub digest: String,
    pub env: BTreeMap<String, String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// Its release of Debian, if its apt is to use the host's mirror.
    pub suite: Option<String>,
}

impl Manifest {
    /// The environment variables of its OCI image, and of its tools.
    pub fn variables(&self) -> BTreeMap<String, String> {
        self.image.iter().flat_map(|image| image.env.clone()).chain(self.env.clone()).collect()
    }

    /// The release of Debian that the guest's apt is to ask the host's mirror for, if any.
    pub fn suite(self) -> Option<String> {
        self.image.map_or(Some(debian::SUITE.into()), |image| image.suite)
    }
}

impl Format for Manifest {
    const VERSION: u32 = 1;
}

impl Base {
    /// In the cache, it stands for all that decides what it holds.
    pub fn name(&self) -> String {
        self.0.file_name().unwrap_or_default().to_string_lossy().into()
    }

    pub fn kernel(&self) -> PathBuf {
        self.0.join("kernel")
    }

    pub fn modules(&self) -> PathBuf {
        self.0.join("modules")
    }

    pub fn root(&self) -> PathBuf {
        self.0.join("root.erofs")
    }

    /// What the packages' scripts changed; in a sandbox, also what its kit installed.
    pub fn layer(&self) -> PathBuf {
        self.0.join("layer.ext4")
    }

    /// An empty writable disk.
    pub fn blank(&self) -> PathBuf {
        self.0.join("blank.ext4")
    }

    pub fn manifest_path(&self) -> PathBuf {
        self.0.join("manifest.json")
    }

    pub fn manifest(&self) -> Result<Manifest> {
        Manifest::load(&self.manifest_path())?.with_context(|| format!("{} is missing", self.manifest_path().display()))
    }

    /// Makes `target` this base with another layer. Hard links keep it whole when the cache is cleared.
    pub fn link_into(&self, target: &Self, layer: &Path) -> Result<()> {
        fs::create_dir_all(target.modules())?;
        let mut pairs = vec![(layer.to_owned(), target.layer())];
        pairs.extend([Self::kernel, Self::root, Self::manifest_path].map(|file| (file(self), file(target))));
        // A template from a file has none.
        if self.blank().exists() {
            pairs.push((self.blank(), target.blank()));
        }
        for module in fs::read_dir(self.modules())? {
            let module = module?;
            pairs.push((module.path(), target.modules().join(module.file_name())));
        }
        for (from, to) in pairs {
            let linked = fs::hard_link(&from, &to).or_else(|_| std::os::unix::fs::symlink(&from, &to));
            linked.with_context(|| format!("cannot create {}", to.display()))?;
        }
        Ok(())
    }
}

/// What stays only takes up room, and the next build tries again.
fn remove_leftovers(folder: &Path) {
    if let Err(error) = fs::remove_dir_all(folder)
        && error.kind() != std::io::ErrorKind::NotFound
    {
        tracing::warn!(folder = %folder.display(), %error, "cannot remove what an image build left");
    }
}

impl Cache {
    pub fn new(folder: &Path, arch: Arch) -> Self {
        Self { folder: folder.into(), arch }
    }

    fn digest(&self, parts: &[&str]) -> String {
        sbx_base::hash::sha256([&[self.arch.name()], parts].concat().join("\0").as_bytes())[..12].into()
    }

    /// Each update makes a new one, since sandboxes may lead to the old one by name.
    fn generation(&self, offset: u32) -> Base {
        let start = format!("base-{}-", self.digest(&[RECIPE, rootfs::PACKAGES, SETUP_SCRIPT, DEFAULTS_SCRIPT]));
        let names = fs::read_dir(&self.folder)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok());
        let newest = names.filter_map(|name| name.strip_prefix(&start)?.parse::<u32>().ok()).max().unwrap_or(1);
        Base(self.folder.join(format!("{start}{}", newest.saturating_add(offset))))
    }

    pub fn base(&self) -> Base {
        self.generation(0)
    }

    pub fn next_base(&self) -> Base {
        self.generation(self.base().0.exists().into())
    }

    /// A base with a kit installed. `recipe` is all that decides what is in it.
    pub fn layer(&self, kit: &str, recipe: &[&str]) -> Base {
        Base(self.folder.join(format!("{kit}-{}", self.digest(recipe))))
    }

    /// Where an OCI image goes, with the kernel and the tools of that base.
    pub fn image(&self, source: &oci::Source, image_digest: &str, base: &Manifest) -> Base {
        let source = source.to_string();
        let recipe = [&base.id, &source, image_digest].into_iter().chain(import::RECIPE);
        Base(self.folder.join(format!("image-{}", self.digest(&Vec::from_iter(recipe)))))
    }

    /// What `source` stood for when it was last pulled.
    pub fn pulled(&self, source: &oci::Source) -> Option<Base> {
        let base = self.base().manifest().ok()?;
        let is_it = |entry: &fs::DirEntry| {
            let origin = Base(entry.path()).manifest().ok().and_then(|manifest| manifest.image);
            origin.is_some_and(|origin| self.image(source, &origin.digest, &base).0 == entry.path())
        };
        let all = fs::read_dir(&self.folder).ok()?.flatten().filter(is_it);
        all.max_by_key(|entry| entry.metadata().and_then(|found| found.modified()).ok()).map(|entry| Base(entry.path()))
    }

    /// It is fetched anew for each base, since it runs on the host and faces the guest.
    pub fn qemu(&self) -> PathBuf {
        self.folder.join(format!("qemu-{}", self.digest(&[&self.base().name(), Arch::HOST.name()])))
    }

    /// Debian's packages wait here until their build is done, so that an interrupted one need not fetch them again.
    pub fn downloads(&self) -> PathBuf {
        self.folder.join("downloads")
    }

    /// Only for a build in [`Self::fill`], which has the cache's lock.
    pub fn discard_downloads(&self) {
        remove_leftovers(&self.downloads());
    }

    /// Runs `build` on a scratch folder and makes that `entry`, unless another process got there first.
    pub fn fill(&self, entry: &Path, progress: &dyn Progress, build: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if entry.exists() {
            return Ok(());
        }
        sbx_host::fs::check_file_system(&self.folder, sbx_host::fs::FolderUse::Cache)?;
        let _lock = versioned_file::lock_folder(&self.folder, || {
            progress.notice("waiting for another sbx, which is filling the cache")
        })?;
        if entry.exists() {
            return Ok(());
        }
        let scratch = self.folder.join("unfinished");
        remove_leftovers(&scratch);
        sbx_base::home::create_private(&scratch)?;
        let built = build(&scratch).and_then(|()| {
            sbx_host::fs::sync_file_system(File::open(&scratch)?)?;
            Ok(fs::rename(&scratch, entry)?)
        });
        if built.is_ok() {
            tracing::info!(entry = %entry.display(), "added an entry to the image cache");
        } else {
            remove_leftovers(&scratch);
        }
        built
    }
}

#[cfg(test)]
mod tests {
    use crate::*;
    use sbx_base::progress::Silent;
    use std::sync::atomic::{AtomicU32, Ordering};

    #[test]
    fn a_new_base_calls_for_a_new_qemu() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path(), Arch::HOST);
        let first = cache.qemu();
        fs::create_dir(cache.next_base().0).unwrap();
        assert_eq!(cache.qemu(), first);
        fs::create_dir(cache.next_base().0).unwrap();
        assert_ne!(cache.qemu(), first);
    }

    #[test]
    fn no_entry_serves_both_architectures() {
        let entries = |arch| {
            let cache = Cache::new(Path::new("/cache"), arch);
            [cache.base().0, cache.layer("kit", &["recipe"]).0, cache.qemu()]
        };
        assert!(entries(Arch::Amd64).iter().all(|entry| !entries(Arch::Arm64).contains(entry)));
    }

    #[test]
    fn a_failed_build_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let build = |scratch: &Path| {
            fs::write(scratch.join("file"), "half")?;
            anyhow::bail!("cut short")
        };
        assert!(Cache::new(folder.path(), Arch::HOST).fill(&folder.path().join("entry"), &Silent, build).is_err());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }

    #[test]
    fn racing_builds_run_once() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path(), Arch::HOST);
        let entry = folder.path().join("entry");
        let builds = AtomicU32::new(0);
        let build =
            |scratch: &Path| Ok(fs::write(scratch.join("file"), builds.fetch_add(1, Ordering::SeqCst).to_string())?);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| cache.fill(&entry, &Silent, build).unwrap());
            }
        });
        assert_eq!((fs::read_to_string(entry.join("file")).unwrap().as_str(), builds.into_inner()), ("0", 1));
    }
}
