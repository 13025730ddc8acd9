use super::Ui;
use crate::kit::Kit;
use crate::progress::Progress;
use crate::sandbox::Environment;
use anyhow::Result;

/// Build now what a first run would: the base image, and each agent's layer
#[derive(clap::Args)]
pub struct Args {
    /// [default: only the base image]
    #[arg(value_name = "AGENT", value_parser = super::create::Agents)]
    agents: Vec<String>,
    /// Build the kernel, the base and the agents that you have anew. Existing sandboxes keep theirs
    #[arg(long)]
    update: bool,
}

pub fn run(ui: &Ui, environment: &Environment<'_>, args: Args) -> Result<u8> {
    let mut kits = args.agents.iter().map(|name| Kit::find(name)).collect::<Result<Vec<_>>>()?;
    environment.prepare_backend()?;
    if args.update {
        kits.extend(environment.update_base()?);
    }
    environment.prepare_base()?;
    kits.iter().try_for_each(|kit| environment.prepare(kit).map(drop))?;
    ui.notice(&format!("ready, in {}", environment.home.cache.display()));
    Ok(0)
}
