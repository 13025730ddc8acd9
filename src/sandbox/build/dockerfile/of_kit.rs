//! Builds a kit's Dockerfile, from the files that the user approved, and under the kit's rules.

use super::build_context::{Archive, Packed};
use super::cached_build::{Beneath, BuildRequest, Built};
use super::dockerignore::Dockerignore;
use crate::build::BuildNetworkPolicy;
use crate::build::overlay::Overlay;
use crate::context::Context;
use anyhow::{Context as _, Result};
use sbx_base::text::decode_lossy;
use sbx_detect::BuildInputs;
use sbx_image::oci;
use sbx_kit::{Bundle, Kit, KitRef, Recipe, Wanted};
use std::io::Write;
use std::path::Path;

/// Docker cannot save an image with no layer, as one that only sets variables is. `overlay.sh` leaves this folder out.
const ONE_LAYER: &str = "\nUSER 0\nWORKDIR /.sbx-built\n";

fn pack(bundle: &Bundle, dockerfile: &str, output: &mut dyn Write) -> Result<Packed> {
    let wanted = Wanted(BuildInputs::all_context_paths(dockerfile));
    let ignore = Dockerignore::parse(&decode_lossy(bundle.file(".dockerignore").unwrap_or_default()));
    let mut archive = Archive::new(output, dockerfile)?;
    for (path, runs, content) in
        bundle.files().filter(|(path, ..)| wanted.has(path) && !ignore.ignores(path.as_bytes()))
    {
        archive.add_bytes(&Path::new("context").join(path), if runs { 0o755 } else { 0o644 }, content)?;
    }
    Ok(Packed { digest: archive.finish()?, masked: Vec::new() })
}

fn build(
    ctx: &Context<'_>,
    kit_ref: &KitRef,
    kit: &Kit,
    recipe: &Recipe,
    network: &BuildNetworkPolicy,
) -> Result<Built> {
    let bundle = ctx.pins().bundle(kit_ref.origin.as_ref().context("a built-in kit has no Dockerfile")?)?;
    let name = format!("the Dockerfile of {}", kit.name);
    let request = BuildRequest {
        name: &name,
        text: &format!("{}{}", recipe.text, if kit.is_agent() { "" } else { ONE_LAYER }),
        args: &recipe.args,
        target: None,
        pack: &|text, output| pack(&bundle, text, output),
        access: network.for_kit(kit.build_entries()),
        hint: "allow that in the kit's rules for its install",
        refresh: false,
    };
    request.run(ctx).with_context(|| format!("cannot build {name}"))
}

/// The image of an agent, if it has a Dockerfile.
pub fn build_workload(
    ctx: &Context<'_>,
    kit_ref: &KitRef,
    kit: &Kit,
    network: &BuildNetworkPolicy,
) -> Result<Option<oci::Source>> {
    kit.docker.recipe.as_ref().map(|recipe| build(ctx, kit_ref, kit, recipe, network)?.source()).transpose()
}

/// What a mixin's last stage adds to the image that it starts from.
pub(in crate::build) fn build_mixin(
    ctx: &Context<'_>,
    kit_ref: &KitRef,
    kit: &Kit,
    recipe: &Recipe,
    network: &BuildNetworkPolicy,
) -> Result<Overlay> {
    let built = build(ctx, kit_ref, kit, recipe, network)?;
    let Beneath { layers: lower, env: inherited, .. } = built.beneath()?;
    let oci::Found { layers, config, .. } =
        oci::fetch(ctx.env, &built.source()?, ctx.arch(), &ctx.home.cache, ctx.progress)?;
    let mut env = config.env;
    env.retain(|name, value| inherited.get(name) != Some(value));
    if let Some((path, old)) = env.get_mut("PATH").zip(inherited.get("PATH")) {
        *path = Vec::from_iter(path.split(':').filter(|folder| old.split(':').all(|it| it != *folder))).join(":");
    }
    Ok(Overlay { layers: layers.into_iter().skip(lower).collect(), env, is_exact: false })
}

#[test]
fn only_what_is_copied_decides_the_digest() {
    let digest = |changed: &str| {
        let mut bundle = Bundle::default();
        bundle.add(".dockerignore", 0, &b"bin/ignored"[..]).unwrap();
        for path in ["k.yaml", "bin/tool", "bin/ignored"] {
            bundle.add(path, 0, if path == changed { &b"new"[..] } else { b"old" }).unwrap();
        }
        pack(&bundle, "FROM scratch\nCOPY bin /bin", &mut std::io::sink()).unwrap().digest
    };
    assert_eq!(["k.yaml", "bin/ignored", "bin/tool"].map(|path| digest(path) == digest("")), [true, true, false]);
}
