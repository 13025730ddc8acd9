//! Installs one tool at a version that was asked for: from conda-forge, or from npm if it is one of Node's package managers.

use super::build_proxy::BuildAccess;
use super::builder_guest::as_root;
use super::layer_guest::{Installed, LayerBuilder, UNPACK, reported_registries};
use super::tool_version::{NoSuchVersion, choose};
use crate::context::Context;
use crate::machine::guest_client::Guest;
use crate::model::env_vars::Variables;
use anyhow::{Context as _, Result, ensure};
use sbx_base::arch::Arch;
use sbx_base::error::Hinted;
use sbx_conda::{Environment, Index, Query};
use sbx_detect::ToolSpec;
use sbx_image::Base;
use sbx_kit::{Step, ToolRecipe};
use sbx_policy::Entry;
use sbx_protocol::Exec;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Seek};

const FOLDER: &str = "/opt/sbx/tools";
const SCRIPT: &str = include_str!("tool.sh");
const NPM_INSTALL: &str = r#"npm install --prefix . --cache /run/npm --globalconfig /etc/npmrc --no-fund --no-audit "$PACKAGE"
PROGRAMS=$(printf '%s\n' node_modules/.bin/*)"#;

/// The base's, and the oldest that conda-forge's packages of today run on.
const GLIBC_OF_BASE: &str = "2.41";
const GLIBC_OF_IMAGE: &str = "2.28";
const MAX_INDEX: u64 = 512 << 20;
const MAX_PACKAGE: u64 = 2 << 30;
const CONDA_HINT: &str = "check the network, or set `conda` under [registries] in config.toml";

/// Fetches conda-forge's index at most once.
pub(crate) struct ToolInstaller<'a, 'ctx> {
    pub ctx: &'a Context<'ctx>,
    index: OnceCell<Index>,
}

/// A tool whose version is chosen, and that only needs a guest.
pub(super) struct Fetched {
    /// Its own, and those of the tools that come with it.
    versions: BTreeMap<String, String>,
    archive: Option<File>,
    /// What precedes `tool.sh`, and the environment variables of both.
    script: &'static str,
    env: Variables,
    access: BuildAccess,
}

impl Fetched {
    pub(super) async fn unpack(&self, guest: &Guest, folder: &str) -> Result<()> {
        let Some(mut archive) = self.archive.as_ref() else { return Ok(()) };
        archive.rewind()?;
        guest.feed(as_root(UNPACK, folder), archive).await.context("cannot unpack it")?;
        Ok(())
    }
}

impl<'a, 'ctx> ToolInstaller<'a, 'ctx> {
    pub fn new(ctx: &'a Context<'ctx>) -> Self {
        Self { ctx, index: OnceCell::new() }
    }

    /// With the tool's name and version, all that decides what its layer holds.
    pub(super) fn cache_key(recipe: &ToolRecipe) -> Result<String> {
        Ok(serde_json::to_string(&(recipe, SCRIPT, NPM_INSTALL))?)
    }

    pub(super) fn install(&self, tool: &ToolSpec, beneath: &Base, folder: &Base) -> Result<()> {
        NoSuchVersion::recall(folder)?;
        let recipe = ToolRecipe::of(&tool.name);
        let mut builder = LayerBuilder::new(self.ctx, beneath)?;
        // An image may have its own version earlier on its PATH.
        if let Some(path) = builder.env.get_mut("PATH").filter(|path| !path.starts_with("/usr/local/bin:")) {
            path.insert_str(0, "/usr/local/bin:");
        }
        let fetched = if recipe.npm.is_empty() {
            self.fetch_from_conda(&builder, tool, &format!("{FOLDER}/{}", tool.name), beneath)
        } else {
            choose_on_npm(&builder, tool, &recipe)
        };
        let fetched = fetched.inspect_err(|error| NoSuchVersion::remember(error, folder))?;
        let label = format!("{} {}", tool.name, fetched.versions.get(&tool.name).map_or("", String::as_str));
        builder
            .fill(folder, &label, &fetched.access, async |guest| set_up(&builder, guest, tool, &recipe, &fetched).await)
    }

    fn index(&self, builder: &LayerBuilder<'_, '_>) -> Result<&Index> {
        if let Some(index) = self.index.get() {
            return Ok(index);
        }
        let _step = self.ctx.progress.step("Reading conda-forge's index", None);
        let channel = builder.registries().conda.clone().map_or_else(sbx_conda::default_channel, Ok)?;
        let download = builder.downloader();
        let platform = match self.ctx.arch() {
            Arch::Amd64 => "linux-64",
            Arch::Arm64 => "linux-aarch64",
        };
        let index = Index::fetch(&channel, platform, |url| download(url, MAX_INDEX)).hint(CONDA_HINT)?;
        Ok(self.index.get_or_init(|| index))
    }

    /// For the guest's `folder`.
    pub(super) fn fetch_from_conda(
        &self,
        builder: &LayerBuilder<'_, '_>,
        tool: &ToolSpec,
        folder: &str,
        beneath: &Base,
    ) -> Result<Fetched> {
        let recipe = &ToolRecipe::of(&tool.name);
        let glibc = if beneath.manifest()?.image.is_some() { GLIBC_OF_IMAGE } else { GLIBC_OF_BASE };
        let index = self.index(builder)?;
        let versions = choose(tool, recipe, index.versions(&recipe.conda))?;
        let specs = [&[format!("{} =={}", recipe.conda, versions.join("|=="))], &recipe.with[..]].concat();
        let packages =
            index.solve(&Query { specs: &specs, provided: &recipe.provided, glibc }).hint("another version")?;
        ensure!(packages.iter().all(|package| package.size <= MAX_PACKAGE), "one of its packages is over 2 GiB");

        let bytes = packages.iter().map(|package| package.size).sum();
        let step = self.ctx.progress.step(&format!("Downloading {tool}"), Some(bytes));
        let download = builder.downloader();
        let archive = BufWriter::new(tempfile::tempfile_in(&self.ctx.home.cache)?);
        let mut environment = Environment::new(archive, folder, &packages);
        let mut versions = BTreeMap::new();
        let mut programs = String::new();
        for package in &packages {
            let own_programs = environment.add(package, &download(&package.url, package.size).hint(CONDA_HINT)?)?;
            step.advance(package.size);
            let is_main = package.name == recipe.conda;
            if is_main || recipe.provides.contains(&package.name) {
                versions.insert(if is_main { &tool.name } else { &package.name }.clone(), package.version.clone());
                programs.extend(own_programs.iter().map(|name| format!("bin/{name}\n")));
            }
        }
        let archive = Some(environment.finish()?.into_inner()?);
        let env = [("PROGRAMS".into(), programs)].into();
        Ok(Fetched { versions, archive, script: "", env, access: BuildAccess::default() })
    }
}

fn choose_on_npm(builder: &LayerBuilder<'_, '_>, tool: &ToolSpec, recipe: &ToolRecipe) -> Result<Fetched> {
    let mut packages = BTreeMap::new();
    for package in &recipe.npm {
        packages.extend(builder.npm().versions(package)?.into_iter().map(|version| (version, package)));
    }
    let newest = choose(tool, recipe, packages.keys().cloned().collect())?.swap_remove(0);
    Ok(Fetched {
        env: [("PACKAGE".into(), format!("{}@{newest}", packages[&newest]))].into(),
        versions: [(tool.name.clone(), newest)].into(),
        archive: None,
        script: NPM_INSTALL,
        access: BuildAccess { entries: Entry::list(&["@npm".parse()?], &[], &[]), host_overrides: Vec::new() },
    })
}

async fn set_up(
    builder: &LayerBuilder<'_, '_>,
    guest: &Guest,
    tool: &ToolSpec,
    recipe: &ToolRecipe,
    fetched: &Fetched,
) -> Result<Installed> {
    let folder = format!("{FOLDER}/{}", tool.name);
    fetched.unpack(guest, &folder).await?;
    let script = format!("set -e\nmkdir -p {folder}\ncd {folder}\n{}\n{SCRIPT}\n{}", fetched.script, recipe.script);
    let env = builder.env.clone().into_iter().chain(fetched.env.clone()).collect();
    guest.output(Exec { env, ..Step::script(script).exec("0") }).await?;

    builder.probe(guest, &tool.name).await.hint("another version; or on an image, one with glibc 2.28 or later")?;
    let mut versions = fetched.versions.clone();
    for other in recipe.provides.iter().filter(|other| !fetched.versions.contains_key(*other)) {
        versions.extend(builder.probe(guest, other).await?.map(|version| (other.clone(), version)));
    }
    let mut env = recipe.env.clone();
    env.extend(builder.env.get("PATH").map(|path| ("PATH".into(), path.clone())));
    Ok(Installed { registries: reported_registries(guest).await?, versions, env, image: None })
}
