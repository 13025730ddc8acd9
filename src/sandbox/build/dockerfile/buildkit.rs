//! Boots a guest with the `docker` kit, has it build an image, and receives that image.

use super::stand_in;
use crate::build::build_proxy::{BuildAccess, BuildProxy};
use crate::build::builder_guest::{COLD, as_root, in_guest, vm_config};
use crate::context::Context;
use crate::machine::console::Console;
use crate::machine::guest_client::{Guest, keep_tail};
use crate::provision::guest_defaults::GuestDefaults;
use anyhow::{Context as _, Result, bail, ensure};
use sbx_base::runtime::block_on;
use sbx_base::size::Size;
use sbx_base::text::tail;
use sbx_image::{Base, oci};
use sbx_kit::{Kit, Mode, TemplateValues};
use sbx_net::HostNetwork;
use sbx_protocol::frame::Frame;
use sbx_protocol::{Exec, Request, Root};
use sbx_vmm::Engine;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;

/// The guest's disk holds no larger one.
const MAX_IMAGE: Size = Size::mib(20 << 10);
const TAG: &str = "sbx-built";
/// What a start-up command leaves running must not hold its output open.
const DETACHED: &str = r#"shift; setsid -w "$@" >/dev/null 2>&1 </dev/null"#;
const UNPACK: &str = "mkdir /var/tmp/build; tar -xpf - -C /var/tmp/build";
const BUILD: &str = r#"cd /var/tmp/build; tag=$1; shift
    exec docker buildx build --progress plain --file Dockerfile --tag "$tag" "$@" context"#;
const STORE: &str = r#"mkdir -p /var/tmp/image; cat >"/var/tmp/image/$1""#;
const LOAD: &str = "tar -cf - -C /var/tmp/image --remove-files . | docker load --quiet";

/// An image that the Dockerfile names.
pub struct InputImage {
    pub name: String,
    pub found: oci::Found,
}

pub struct Job<'a> {
    pub args: &'a BTreeMap<String, String>,
    pub target: Option<&'a str>,
    /// The packed context.
    pub archive: File,
    pub images: Vec<InputImage>,
    /// The other images that it names, which are Docker's templates.
    pub templates: Vec<String>,
    pub access: BuildAccess,
    pub hint: &'static str,
}

impl Job<'_> {
    /// `builder` has that kit installed. `output` becomes a `docker save` file, and the guest's disk lies beside it meanwhile.
    ///
    /// Returns the hosts that it was refused, if it succeeded without them.
    pub fn run(&self, ctx: &Context<'_>, engine: &Engine, builder: &Base, output: &Path) -> Result<Option<String>> {
        let kit = &Kit::find("docker")?;
        let disk = output.with_file_name("disk.ext4");
        sbx_host::sparse::copy(&builder.blank(), &disk)?;
        let defaults = GuestDefaults::gather(ctx.env, ctx.registries(builder)?, builder)?;
        let network = HostNetwork::with_roots(defaults.roots(), ctx.env)?;
        let console = Console::default();
        let mut vm_config = vm_config(engine, builder, Root::Sandbox, &disk, &console);
        let proxy = BuildProxy::attach(&mut vm_config, &defaults, &network, &self.access, Default::default())?;
        vm_config.own.files.extend(kit.files(Mode::default(), &TemplateValues(&[])));
        block_on(in_guest(vm_config, COLD, async |guest| self.build_in(guest, builder, kit, output).await))
            .map_err(|error| proxy.explain(error, self.hint))?;
        std::fs::remove_file(&disk)?;
        // Only an image that can be read is worth keeping.
        let source = oci::Source::Local { path: output.into(), name: None, digest: None };
        oci::fetch(ctx.env, &source, ctx.arch(), &ctx.home.cache, &sbx_base::progress::Silent)?;
        Ok(proxy.refused())
    }

    async fn build_in(&self, guest: &Guest, builder: &Base, kit: &Kit, output: &Path) -> Result<()> {
        for step in &kit.startup {
            guest.output(with_arguments(as_root(DETACHED, ""), step.exec("0").command)).await?;
        }
        let mut archive = &self.archive;
        archive.rewind()?;
        guest.feed(as_root(UNPACK, ""), archive).await.context("cannot copy its files")?;

        let mut flags = Vec::new();
        for (index, image) in self.images.iter().enumerate() {
            // An image that was loaded cannot be found by its digest, so each gets a name of sbx's.
            let tag = format!("sbx-input:{index}");
            load(guest, &image.found, &tag).await.with_context(|| format!("cannot load {}", image.name))?;
            flags.push(format!("--build-context={}=docker-image://{tag}", image.name));
        }
        if !self.templates.is_empty() {
            stand_in::import(guest, &stand_in::variables(builder)?)
                .await
                .context("cannot stand in for its template")?;
        }
        flags.extend(
            self.templates.iter().map(|name| format!("--build-context={name}=docker-image://{}", stand_in::TAG)),
        );
        flags.extend(self.args.iter().map(|(name, value)| format!("--build-arg={name}={value}")));
        flags.extend(self.target.iter().map(|target| format!("--target={target}")));
        guest.output(with_arguments(as_root(BUILD, TAG), flags)).await?;
        save(guest, File::create_new(output)?).await.context("cannot copy the image out of the guest")
    }
}

fn with_arguments(mut script: Exec, arguments: Vec<String>) -> Exec {
    script.command.extend(arguments);
    script
}

/// Gives Docker the image, in the format of `docker save`.
async fn load(guest: &Guest, image: &oci::Found, tag: &str) -> Result<()> {
    let names = Vec::from_iter((0..image.layers.len()).map(|index| format!("{index}.tar")));
    for (layer, name) in image.layers.iter().zip(&names) {
        guest.feed(as_root(STORE, name), layer.open()?).await?;
    }
    let manifest = serde_json::json!([{ "Config": "config.json", "RepoTags": [tag], "Layers": names }]);
    guest.feed(as_root(STORE, "config.json"), &image.config_bytes[..]).await?;
    guest.feed(as_root(STORE, "manifest.json"), manifest.to_string().as_bytes()).await?;
    guest.output(as_root(LOAD, "")).await.map(drop)
}

async fn save(guest: &Guest, mut file: File) -> Result<()> {
    let mut stream = guest.open(&Request::Exec(as_root(r#"exec docker save "$1" </dev/null"#, TAG))).await?;
    let mut size = 0;
    let mut errors = Vec::new();
    loop {
        match Frame::read(&mut stream).await.context("the guest stopped")? {
            Frame::Output(data) => {
                size += data.len() as u64;
                ensure!(size <= MAX_IMAGE.0, "it is larger than {MAX_IMAGE}");
                sbx_base::disk_reserve::check(&file, data.len() as u64)?;
                file.write_all(&data)?;
            }
            Frame::ErrorOutput(data) => keep_tail(&mut errors, &data),
            Frame::Exit(0) => return Ok(()),
            Frame::Exit(status) => bail!("it ended with status {status}:{}", tail(&errors, 20)),
            Frame::Failed(_, reason) => bail!("{reason}"),
            _ => {}
        }
    }
}
