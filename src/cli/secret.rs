use super::{Ui, parse, terminal};
use crate::error::hinted;
use crate::home::Home;
use crate::progress::Progress;
use crate::sandbox::Name;
use crate::secret::{Secret, Service, Store};
use anyhow::{Context, Result};
use std::io::{IsTerminal, Read};
use std::path::PathBuf;

/// Store the keys that the proxy adds to requests. A guest never sees them
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Store a key, from a hidden prompt or from standard input
    Set(Which),
    /// List the stored keys, without their values
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a stored key
    Rm(Which),
}

#[derive(clap::Args)]
struct Which {
    /// anthropic or openai
    service: String,
    /// For this sandbox only [default: for all]
    #[arg(long, value_name = "NAME", value_parser = parse::<Name>)]
    sandbox: Option<Name>,
}

impl Which {
    fn resolve(&self) -> Result<(String, PathBuf)> {
        let folder = match &self.sandbox {
            Some(name) => super::store()?.get(name)?.folder,
            None => Home::locate()?.state,
        };
        Ok((Service::find(&self.service)?.name, folder))
    }
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    match args.command {
        Command::Set(which) => {
            let (service, folder) = which.resolve()?;
            Store::put(&folder, &service, Some(Secret::new(&read_value(&service)?)?))?;
            ui.notice(&format!("stored the key for {service}"));
        }
        Command::Rm(which) => {
            let (service, folder) = which.resolve()?;
            if !Store::put(&folder, &service, None)? {
                return Err(hinted(format!("no key is stored there for {service}"), "sbx secret ls"));
            }
            ui.notice(&format!("removed the key for {service}"));
        }
        Command::Ls { json } => list(ui, json)?,
    }
    Ok(0)
}

fn read_value(service: &str) -> Result<String> {
    if std::io::stdin().is_terminal() {
        return terminal::read_hidden(&format!("Key for {service}: "));
    }
    let mut bytes = Vec::new();
    std::io::stdin().take(1 << 20).read_to_end(&mut bytes).context("cannot read the key")?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn list(ui: &Ui, json: bool) -> Result<()> {
    let own = super::store()?.list()?.into_iter().map(|sandbox| (Some(sandbox.name), sandbox.folder));
    let mut rows = Vec::new();
    for (sandbox, folder) in [(None, Home::locate()?.state)].into_iter().chain(own) {
        rows.extend(Store::open(&folder)?.secrets.into_keys().map(|service| (service, sandbox.clone())));
    }
    if json {
        return ui.json(&Vec::from_iter(
            rows.iter().map(|(service, sandbox)| serde_json::json!({ "service": service, "sandbox": sandbox })),
        ));
    }
    let row = |(service, sandbox): (String, Option<Name>)| {
        [service, sandbox.map_or("(global)".into(), |name| name.to_string())]
    };
    ui.table(["SERVICE", "SCOPE"], rows.into_iter().map(row))
}
