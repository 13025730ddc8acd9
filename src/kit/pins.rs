//! Gets the kits that are not built in, pins each to what it first was, and remembers what the user approved.

use crate::bundle::Wanted;
use crate::descriptor::MAX_TEXT;
use crate::{Bundle, KitRef, Origin, Permissions, Reference, docker, git};
use anyhow::{Context, Result, ensure};
use sbx_base::arch::Arch;
use sbx_base::env::Env;
use sbx_base::error::Hinted;
use sbx_base::hash::sha256;
use sbx_base::home::Home;
use sbx_base::progress::Progress;
use sbx_base::versioned_file::{self, Format};
use sbx_image::oci;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

const V3_DESCRIPTOR: &str = "vnd.docker.sandbox.kit.descriptor";

pub struct Pins {
    folder: PathBuf,
    /// That of the guests that the kits are for.
    arch: Arch,
}

/// `kits/pins.json`, by reference.
#[derive(Default, Serialize, Deserialize)]
struct Stored {
    kits: BTreeMap<String, Pin>,
}

#[derive(Serialize, Deserialize)]
struct Pin {
    origin: Origin,
    /// The digest of each list of permissions that the user approved.
    agreed: BTreeSet<String>,
}

pub struct Fetched {
    pub origin: Origin,
    /// Its packed files, unless they are stored already.
    files: Option<Vec<u8>>,
}

impl Format for Stored {
    const VERSION: u32 = 1;
}

fn consent(permissions: &Permissions) -> String {
    sha256(permissions.lines().join("\n").as_bytes())
}

/// Docker has published kits in three ways: as an image with an annotation, as a descriptor with a layer, and as a ZIP.
fn of_image(found: oci::Found, reference: &Reference) -> Result<(Bundle, Option<BTreeMap<String, String>>)> {
    let mut bundle = Bundle::default();
    if let Some(text) = found.annotations.get(V3_DESCRIPTOR) {
        bundle.add("spec.yaml", 0, text.as_bytes())?;
        return Ok((bundle, (!found.layers.is_empty()).then_some(found.config.env)));
    }
    let is_spec = found.config_type.ends_with("yaml");
    for layer in found.layers.iter().filter(|layer| !layer.media_type.contains("empty")) {
        if layer.media_type.ends_with("zip") && !layer.media_type.ends_with("gzip") {
            let mut file = tempfile::tempfile()?;
            std::io::copy(&mut layer.open()?, &mut file)?;
            return Ok((Bundle::of_zip(file)?, None));
        }
        ensure!(!found.config_type.contains("image"), "{reference} is an image and not a kit; pass it to --image");
        bundle.add_tar(layer.open()?)?;
    }
    if is_spec {
        ensure!(found.config_bytes.len() <= MAX_TEXT, "its descriptor is larger than 1 MiB");
        bundle = bundle.with_files_in_place();
        bundle.add("spec.yaml", 0, &found.config_bytes[..])?;
    }
    Ok((bundle, None))
}

fn fetch(env: &Env, reference: &Reference, arch: Arch, scratch: &Path, progress: &dyn Progress) -> Result<Fetched> {
    let _step = progress.wait(&format!("Getting {reference}"));
    let (pin, (bundle, overlay)) = match reference {
        Reference::BuiltIn(name) => anyhow::bail!("{name} is built in"),
        Reference::Path(path) => (None, (Bundle::read(path, &Wanted::default())?, None)),
        Reference::Git(repository) => {
            git::fetch(repository, scratch)?;
            git::read(repository, scratch, &Wanted::default()).map(|(commit, all)| (Some(commit), (all, None)))?
        }
        Reference::Image(source) => {
            let found = oci::fetch(env, source, arch, scratch, progress)?;
            (Some(found.digest.clone()), of_image(found, reference)?)
        }
    };
    let mut descriptor = bundle.descriptor(&reference.to_string(), reference.stem())?;
    let bundle = match reference {
        Reference::Path(path) if !descriptor.is_ours() => {
            docker::gather(&mut descriptor, bundle, &|wanted| Bundle::read(path, wanted))?
        }
        Reference::Git(repository) if !descriptor.is_ours() => {
            docker::gather(&mut descriptor, bundle, &|wanted| Ok(git::read(repository, scratch, wanted)?.1))?
        }
        _ => bundle,
    };
    let packed = bundle.pack()?;
    let files = sha256(&packed);
    let has_files = bundle.has("files/") && !descriptor.companions.has_dockerfile();
    let seeds = has_files && bundle.has("files/workspace/");
    let pin = pin.unwrap_or(format!("sha256:{files}"));
    Ok(Fetched {
        origin: Origin { reference: reference.clone(), pin, files, descriptor, overlay, has_files, seeds },
        files: Some(packed),
    })
}

impl Pins {
    pub fn new(home: &Home, arch: Arch) -> Self {
        Self { folder: home.state.join("kits"), arch }
    }

    fn load(&self) -> Result<Stored> {
        Ok(Stored::load(&self.folder.join("pins.json"))?.unwrap_or_default())
    }

    fn edit<T>(&self, change: impl FnOnce(&mut Stored) -> Result<T>) -> Result<T> {
        let _lock = versioned_file::lock_folder(&self.folder, || ())?;
        let mut all = self.load()?;
        let result = change(&mut all)?;
        all.save(&self.folder.join("pins.json"))?;
        for entry in self.folder.read_dir()?.flatten() {
            let is_wanted = |files: &str| all.kits.values().any(|pin| pin.origin.files == files);
            if entry.file_name().to_string_lossy().strip_suffix(".tar").is_some_and(|files| !is_wanted(files)) {
                std::fs::remove_file(entry.path())?;
            }
        }
        Ok(result)
    }

    pub fn list(&self) -> Result<Vec<Origin>> {
        Ok(self.load()?.kits.into_values().map(|pin| pin.origin).collect())
    }

    /// What is on the host is read anew. What is elsewhere stays as it was pinned, unless it is to be `fresh`.
    pub fn find(&self, env: &Env, reference: &Reference, fresh: bool, progress: &dyn Progress) -> Result<Fetched> {
        let is_pinned = !fresh && !matches!(reference, Reference::Path(_));
        if let Some(Pin { origin, .. }) = self.load()?.kits.remove(&reference.to_string()).filter(|_| is_pinned) {
            return Ok(Fetched { origin, files: None });
        }
        let fetched = fetch(env, reference, self.arch, tempfile::tempdir()?.path(), progress);
        let fetched = fetched.with_context(|| format!("cannot load the kit {reference}"));
        fetched.hint(
            "a folder, a ZIP, a git URL or an image with a kit.toml or spec.yaml; `sbx kit ls` has the built-in ones",
        )
    }

    /// The pin that it had when the user last approved it, and whether that was this very kit with these permissions.
    pub fn approval(&self, fetched: &Fetched, permissions: &Permissions) -> Result<(Option<String>, bool)> {
        let known = self.load()?.kits.remove(&fetched.origin.reference.to_string());
        let is_agreed = known
            .as_ref()
            .is_some_and(|pin| pin.origin == fetched.origin && pin.agreed.contains(&consent(permissions)));
        Ok((known.map(|pin| pin.origin.pin), is_agreed))
    }

    pub fn agree(&self, Fetched { origin, files }: &Fetched, permissions: &Permissions) -> Result<()> {
        self.edit(|all| {
            if let Some(files) = files {
                versioned_file::write(&self.folder.join(format!("{}.tar", origin.files)), files)?;
            }
            let earlier = all.kits.remove(&origin.reference.to_string()).filter(|pin| pin.origin == *origin);
            let agreed = earlier.into_iter().flat_map(|pin| pin.agreed).chain([consent(permissions)]).collect();
            all.kits.insert(origin.reference.to_string(), Pin { origin: origin.clone(), agreed });
            Ok(())
        })
    }

    /// Whether it was pinned.
    pub fn forget(&self, reference: &Reference) -> Result<bool> {
        self.edit(|all| Ok(all.kits.remove(&reference.to_string()).is_some()))
    }

    pub fn bundle(&self, origin: &Origin) -> Result<Bundle> {
        let path = self.folder.join(format!("{}.tar", origin.files));
        let mut bundle = Bundle::default();
        let read = File::open(&path).map_err(Into::into).and_then(|file| bundle.add_tar(file));
        let read = read.with_context(|| format!("cannot read {}", path.display()));
        read.hint(format!("sbx kit rm {}", origin.reference)).map(|()| bundle)
    }

    /// The services whose keys some pinned kit asks for.
    pub fn services(&self) -> Result<Vec<String>> {
        let kits = self.list()?.into_iter().filter_map(|origin| KitRef::of(origin).ok()?.kit().ok());
        Ok(kits.flat_map(|kit| kit.credentials).map(|credential| credential.service).collect())
    }
}
