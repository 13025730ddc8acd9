//! `sbx port`.

use crate::{Ui, parse};
use anyhow::Result;
use sbx_net::PortMapping;
use sbx_sandbox::{Context, Name, driver};
use serde_json::json;

/// Reach a sandbox's servers from the host
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the published ports
    #[command(alias = "list")]
    Ls {
        /// The sandbox
        #[arg(value_parser = parse::<Name>)]
        name: Name,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Publish ports on loopback, now and at each start
    Publish(Change),
    /// Close published ports
    Unpublish(Change),
}

#[derive(clap::Args)]
struct Change {
    /// The sandbox
    #[arg(value_parser = parse::<Name>)]
    name: Name,
    /// The ports, as [[HOST_IP:]HOST_PORT:]PORT. No HOST_PORT means any
    #[arg(required = true, value_name = "SPEC", value_parser = parse::<PortMapping>)]
    ports: Vec<PortMapping>,
}

/// While its sandbox is stopped, a port that is to be chosen has none yet.
pub fn to_json(port: &PortMapping) -> serde_json::Value {
    let host_port = Some(port.host.port()).filter(|port| *port != 0);
    json!({ "host_ip": port.host.ip(), "host_port": host_port, "sandbox_port": port.guest, "protocol": "tcp" })
}

pub fn describe(port: &PortMapping) -> String {
    let host = if port.host.port() == 0 { "a free port".into() } else { port.host.to_string() };
    format!("{host} -> {}", port.guest)
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    match args.command {
        Command::Ls { name, json } => {
            let ports = driver::published_ports(&ctx.store.get(&name)?)?.into_iter().map(|(_, bound)| bound);
            if json {
                ui.json(&Vec::from_iter(ports.map(|port| to_json(&port))))?;
            } else {
                for port in ports {
                    ui.line(describe(&port))?;
                }
            }
        }
        Command::Publish(Change { name, ports }) => {
            let sandbox = ctx.store.get(&name)?;
            driver::publish(ctx, &sandbox, &ports)?;
            for (_, bound) in driver::published_ports(&sandbox)?.iter().filter(|(asked, _)| ports.contains(asked)) {
                ui.line(describe(bound))?;
            }
        }
        Command::Unpublish(Change { name, ports }) => driver::unpublish(ctx, &ctx.store.get(&name)?, &ports)?,
    }
    Ok(0)
}
