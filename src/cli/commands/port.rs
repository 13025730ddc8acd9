//! `sbx port`.

use crate::{Ui, default_name, parse};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_net::PortMapping;
use sbx_sandbox::{Context, Name, Sandbox, driver};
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
        /// The sandbox [default: this folder's]
        #[arg(value_parser = parse::<Name>)]
        name: Option<Name>,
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
    /// The sandbox [default: this folder's]
    name: Option<String>,
    /// The ports, as [[HOST_IP:]HOST_PORT:]PORT. No HOST_PORT means any
    #[arg(value_name = "SPEC", value_parser = parse::<PortMapping>)]
    ports: Vec<PortMapping>,
}

impl Change {
    /// A first word that is a port, and that no sandbox has as its name, is one of the ports.
    fn resolve(self, ui: &Ui, ctx: &Context<'_>) -> Result<(Sandbox, Vec<PortMapping>)> {
        let Self { name, mut ports } = self;
        let word = name.unwrap_or_default();
        let named = word.parse().and_then(|name| ctx.store.get(&name));
        let is_port = word.contains(':') || word.bytes().all(|byte| byte.is_ascii_digit());
        let sandbox = match named {
            Err(_) if is_port && !word.is_empty() => {
                ports.insert(0, word.parse()?);
                default_name::sandbox(ui, None)
            }
            other => other,
        };
        if ports.is_empty() {
            return Err(hinted("no port was given", "a port in the guest, such as 3000, or HOST_PORT:PORT"));
        }
        Ok((sandbox?, ports))
    }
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
            let ports = driver::published_ports(&default_name::sandbox(ui, name)?)?.into_iter().map(|(_, bound)| bound);
            if json {
                ui.json(&Vec::from_iter(ports.map(|port| to_json(&port))))?;
            } else {
                for port in ports {
                    ui.line(describe(&port))?;
                }
            }
        }
        Command::Publish(change) => {
            let (sandbox, ports) = change.resolve(ui, ctx)?;
            driver::publish(ctx, &sandbox, &ports)?;
            for (_, bound) in driver::published_ports(&sandbox)?.iter().filter(|(asked, _)| ports.contains(asked)) {
                ui.line(describe(bound))?;
            }
        }
        Command::Unpublish(change) => {
            let (sandbox, ports) = change.resolve(ui, ctx)?;
            driver::unpublish(ctx, &sandbox, &ports)?;
        }
    }
    Ok(0)
}
