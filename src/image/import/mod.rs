//! Makes a base of an OCI image. It takes no guest, and nothing of the image's is run or put on the host's file system.

mod accounts;
mod layers;
mod settings;
mod tools;

pub use settings::variables;

use crate::erofs::Writer;
use crate::oci::{self, Found, Layer, Source};
use crate::tree::{Attributes, Body, Tree, with_mode};
use crate::{Base, Origin};
use anyhow::{Context, Result};
use sbx_base::error::{Hinted, hinted};
use sbx_base::progress::{Progress, Step};
use sbx_host::sparse;
use std::fs::{self, File};
use std::path::Path;

/// The number goes up when the code here changes what is in a base.
pub(crate) const RECIPE: [&str; 4] = ["2", tools::RUN, tools::SUDO, tools::MODPROBE];
/// Of a file of the image's that sbx edits.
const MAX_EDITED: u64 = 16 << 20;
const LAYERS_AHEAD: usize = 2;

/// A root file system that is being written. Links in it lead only to other places in it.
struct Root {
    tree: Tree,
    image: Writer,
}

impl Root {
    fn create(path: &Path) -> Result<Self> {
        Ok(Self { tree: Tree::new(), image: Writer::new(File::create_new(path)?) })
    }

    fn has(&mut self, path: &str) -> bool {
        self.tree.find(path).is_some()
    }

    fn text(&mut self, path: &str) -> Option<String> {
        let Body::File(extent) = self.tree.find(path)?.body else { return None };
        let bytes = (extent.size <= MAX_EDITED).then(|| extent.read(&self.image.file))?.ok()?;
        Some(String::from_utf8_lossy(&bytes).into())
    }

    fn put(&mut self, path: &str, attributes: Attributes, body: Body) -> Result<()> {
        self.tree.overwrite(path, attributes, body).with_context(|| format!("cannot add {path} to it"))
    }

    fn write(&mut self, path: &str, attributes: Attributes, text: &str) -> Result<()> {
        self.put(path, attributes, Body::File(self.image.store_bytes(text.as_bytes())?))
    }

    fn link(&mut self, path: &str, target: &str) -> Result<()> {
        self.put(path, with_mode(0o777), Body::Symlink(target.into()))
    }

    fn folder(&mut self, path: &str, attributes: Attributes) -> Result<()> {
        self.put(path, attributes, Body::Folder(Default::default()))
    }

    /// Later layers are fetched while earlier ones are unpacked.
    fn unpack(&mut self, all: Vec<Layer>, step: &dyn Step) -> Result<()> {
        let mut allowance = layers::Allowance::for_stored(all.iter().map(|layer| layer.size).sum());
        std::thread::scope(|scope| {
            let (sender, fetched) = std::sync::mpsc::sync_channel(LAYERS_AHEAD);
            scope.spawn(move || all.into_iter().all(|layer| sender.send(layer.prefetch(step).map(|()| layer)).is_ok()));
            fetched.into_iter().zip(1..).try_for_each(|(layer, number)| {
                let applied = layers::apply(self, layer?.open()?, &mut allowance);
                applied.with_context(|| format!("layer {number}")).hint("build or save the image again")
            })
        })
    }
}

/// Fills `target`, but for its manifest. The kernel, and the programs that the image lacks, are those of `debian`.
pub fn build(source: &Source, found: Found, debian: &Base, target: &Base, progress: &dyn Progress) -> Result<Origin> {
    let step = progress.step(&format!("Fetching {source}"), Some(found.layers.iter().map(|layer| layer.size).sum()));
    let mut root = Root::create(&target.root())?;
    root.unpack(found.layers, &*step).map_err(oci::tamed)?;
    if !root.has("/bin/sh") {
        return Err(hinted("it has no /bin/sh", "an image with a shell, such as a `debug` or `dev` variant of it"));
    }
    let oci::Config { env, entrypoint, cmd } = found.config;
    let env = settings::variables(env);
    settings::adapt(&mut root, &env)?;
    accounts::add_agent(&mut root)?;
    tools::lend(&mut root, &debian.root(), debian.manifest()?.arch)?;
    let suite = settings::take_over_apt(&mut root);
    root.image.finish(&root.tree)?;

    // Never symbolic links, so that either base can leave the cache without the other.
    fs::create_dir(target.modules())?;
    for module in fs::read_dir(debian.modules())? {
        let module = module?;
        fs::copy(module.path(), target.modules().join(module.file_name()))?;
    }
    fs::hard_link(debian.kernel(), target.kernel())
        .or_else(|_| fs::copy(debian.kernel(), target.kernel()).map(drop))?;
    sparse::copy(&debian.blank(), &target.blank())?;
    sparse::copy(&debian.blank(), &target.layer())?;
    Ok(Origin { source: source.clone(), digest: found.digest, env, entrypoint, cmd, suite })
}
