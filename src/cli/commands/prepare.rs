//! `sbx prepare`.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::arch::Arch;
use sbx_base::progress::Progress;
use sbx_image::oci;
use sbx_kit::{Assignment, Reference};
use sbx_sandbox::{Context, KitOptions, build, create};

/// Build now what a first run would: the base image, and each agent's layer
#[derive(clap::Args)]
pub struct Args {
    /// The agents to build [default: only the base image]
    #[arg(value_name = "AGENT", value_parser = super::create::AgentParser)]
    agents: Vec<String>,
    /// Install this mixin on each too
    #[arg(long, value_name = "KIT", value_parser = parse::<Reference>)]
    kit: Vec<Reference>,
    /// A value for an argument of theirs
    #[arg(long, value_name = "[KIT.]NAME=VALUE", value_parser = parse::<Assignment>)]
    kit_arg: Vec<Assignment>,
    /// Build on this OCI image or Dockerfile instead
    #[arg(long, value_name = "REF", value_parser = parse::<oci::Source>)]
    image: Option<oci::Source>,
    /// For guests of this architecture, amd64 or arm64 [default: $SBX_ARCH, or the host's]
    #[arg(long, value_parser = parse::<Arch>)]
    arch: Option<Arch>,
    /// Approve what the kits ask for
    #[arg(short, long)]
    yes: bool,
    /// Rebuild the kernel, the base and the agents that you have, or pull or build the --image again. Existing sandboxes keep theirs
    #[arg(long)]
    update: bool,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let ctx = &ctx.with_arch(args.arch);
    let mut agents = args.agents;
    let mut stacks = Vec::new();
    if agents.is_empty() {
        agents.push("shell".into());
    }
    for agent in agents {
        let mixins = args.kit.clone();
        let image = args.image.clone().map(sbx_sandbox::pin_dockerfile);
        let mut options =
            KitOptions { mixins, args: args.kit_arg.clone(), image, yes: args.yes, ..KitOptions::default() };
        options.set_agent(&agent)?;
        stacks.push(create::kits_and_image(ctx, &options, &Default::default(), &Default::default())?);
    }
    build::host_check::forget_failures(ctx)?;
    build::prepare_backend(ctx)?;
    if args.update {
        match &args.image {
            Some(image) if image.dockerfile().is_some() => {}
            Some(image) => {
                build::image_base(ctx, image, true)?;
            }
            None => stacks.extend(build::update_base(ctx)?.into_iter().map(|stack| (stack, None))),
        }
    }
    let policy = build::BuildNetworkPolicy::new(ctx, &[], &ctx.config.add_host)?;
    for (index, (stack, image)) in stacks.iter().enumerate() {
        let refresh = args.update && args.image.is_some() && index == 0;
        let image = create::prepare_image(ctx, stack, image.as_ref(), refresh)?;
        build::prepare(ctx, stack, image.as_ref(), &policy)?;
    }
    build::prepare_backend(ctx)?;
    ui.notice(&format!("ready, in {}", ctx.home.cache.display()));
    Ok(0)
}
