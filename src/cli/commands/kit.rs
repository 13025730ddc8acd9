//! `sbx kit`.

use crate::{Ui, parse};
use anyhow::{Context as _, Result};
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_kit::{Assignment, EXAMPLE, Kit, KitRef, Permissions, Reference};
use sbx_sandbox::{Context, check_arguments, create};
use std::path::PathBuf;

/// List, write and check kits: the agents and toolchains that a sandbox is made of
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the built-in kits, and those that you have approved
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Write a commented kit.toml to start from
    New {
        /// The folder to write it in
        #[arg(value_name = "FOLDER")]
        folder: PathBuf,
    },
    /// Check a kit, and name the parts that sbx does not support
    Validate(Subject),
    /// Show the hosts, secrets and commands of a kit
    Inspect(Subject),
    /// Fetch a kit again, and pin that. Existing sandboxes keep theirs
    Update {
        /// The kit, as `sbx kit ls` shows it
        #[arg(value_parser = parse::<Reference>)]
        kit: Reference,
        /// A value for one of its arguments
        #[arg(long, value_name = "[KIT.]NAME=VALUE", value_parser = parse::<Assignment>)]
        kit_arg: Vec<Assignment>,
        /// Approve what it asks for
        #[arg(short, long)]
        yes: bool,
    },
    /// Forget a kit's pin, and your approval of it
    Rm {
        /// The kit, as `sbx kit ls` shows it
        #[arg(value_parser = parse::<Reference>)]
        kit: Reference,
    },
}

#[derive(clap::Args)]
struct Subject {
    /// A built-in kit, a folder, a descriptor, a ZIP, a git URL or an image
    #[arg(default_value = ".", value_parser = parse::<Reference>)]
    kit: Reference,
    /// A value for one of its arguments
    #[arg(long, value_name = "[KIT.]NAME=VALUE", value_parser = parse::<Assignment>)]
    kit_arg: Vec<Assignment>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Subject {
    fn permissions(&self, ctx: &Context<'_>) -> Result<Permissions> {
        let (mut chosen, _) = create::look_up_kit(ctx, &self.kit, false)?;
        create::fill_in_arguments(ctx, &mut chosen, &self.kit_arg)?;
        check_arguments(std::slice::from_ref(&chosen), &self.kit_arg)?;
        let kit = chosen.kit()?;
        kit.activity.observer()?;
        for need in kit.needs {
            if let Reference::BuiltIn(name) = self.kit.of_need(&need)? {
                Kit::find(&name).with_context(|| format!("{} needs a kit that does not exist", chosen.name))?;
            }
        }
        Permissions::of(&chosen)
    }
}

fn as_json(permissions: &Permissions) -> Result<serde_json::Value> {
    Ok(serde_json::from_str(&permissions.unfilled(&serde_json::to_string(permissions)?))?)
}

fn ls(ui: &Ui, ctx: &Context<'_>, json: bool) -> Result<()> {
    let pinned = ctx.pins().list()?.into_iter().map(KitRef::of);
    let all = Kit::names().map(|name| Ok(KitRef::built_in(name))).chain(pinned).map(|chosen| Permissions::of(&chosen?));
    let all = all.collect::<Result<Vec<_>>>()?;
    if json {
        return ui.json(&all.iter().map(as_json).collect::<Result<Vec<_>>>()?);
    }
    let row = |permissions: Permissions| {
        let untested = permissions.untested.map(|what| format!(" (untested: {what})")).unwrap_or_default();
        [
            permissions.name,
            permissions.kind.into(),
            permissions.source,
            format!("{}{untested}", permissions.description.trim()),
        ]
    };
    ui.table(["NAME", "KIND", "FROM", "DESCRIPTION"], all.into_iter().map(row))
}

fn new(ui: &Ui, folder: PathBuf) -> Result<()> {
    let path = folder.join("kit.toml");
    if path.symlink_metadata().is_ok() {
        return Err(hinted(format!("{} exists", path.display()), "another folder"));
    }
    let written = std::fs::create_dir_all(folder.join("files/home")).and_then(|()| std::fs::write(&path, EXAMPLE));
    written.with_context(|| format!("cannot write {}", path.display()))?;
    let shown = PathBuf::from(".").join(&folder);
    ui.notice(&format!(
        "edit it, and then: sbx run shell --rm --kit {}",
        shlex::try_quote(&shown.components().collect::<PathBuf>().to_string_lossy())?
    ));
    ui.line(path.display())
}

fn inspect(ui: &Ui, permissions: &Permissions) -> Result<()> {
    let from = format!("{} in the {} format, {}", permissions.kind, permissions.format, permissions.source);
    ui.line(format!("{}: {}\n  {from}", permissions.name, permissions.description.trim()))?;
    let argument = |(name, argument): (&String, &sbx_kit::Argument)| {
        let default = argument.default.as_ref().map_or("required".into(), |value| format!("default: {value}"));
        let choices = if argument.choices.is_empty() {
            String::new()
        } else {
            format!("; one of {}", argument.choices.join(", "))
        };
        format!("{name} [{default}{choices}] {}", argument.description)
    };
    for (heading, lines) in [
        ("Pinned as", Vec::from_iter(permissions.pin.clone())),
        ("Untested", Vec::from_iter(permissions.untested.clone())),
        ("Arguments", permissions.args.iter().map(argument).collect()),
        ("It asks to", permissions.lines()),
        ("In the guest it will", permissions.guest_actions()),
        ("Warnings", permissions.warnings.clone()),
    ] {
        if !lines.is_empty() {
            ui.line(format!("{heading}:\n  {}", lines.join("\n  ")))?;
        }
    }
    Ok(())
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    match args.command {
        Command::Ls { json } => ls(ui, ctx, json)?,
        Command::New { folder } => new(ui, folder)?,
        Command::Inspect(subject) if subject.json => ui.json(&as_json(&subject.permissions(ctx)?)?)?,
        Command::Inspect(subject) => inspect(ui, &subject.permissions(ctx)?)?,
        Command::Validate(subject) => {
            let Permissions { name, kind, format, warnings, .. } = subject.permissions(ctx)?;
            if subject.json {
                ui.json(&serde_json::json!({"name": name, "valid": true, "warnings": warnings}))?;
                return Ok(0);
            }
            for warning in &warnings {
                ui.notice(&format!("warning: {warning}"));
            }
            ui.line(format!("{name} is a valid {kind}, in the {format} format"))?
        }
        Command::Update { kit, kit_arg, yes } => {
            let (mut chosen, fetched) = create::look_up_kit(ctx, &kit, true)?;
            let fetched = fetched.ok_or_else(|| hinted(format!("{kit} is built in"), "sbx prepare --update"))?;
            create::fill_in_arguments(ctx, &mut chosen, &kit_arg)?;
            create::get_approval(ctx, &chosen, &fetched, yes)?;
            ui.line(fetched.origin.pin)?
        }
        Command::Rm { kit } if ctx.pins().forget(&kit)? => ui.line(kit)?,
        Command::Rm { kit } => {
            return Err(hinted(format!("{kit} is not pinned"), "one from the FROM column of `sbx kit ls`"));
        }
    }
    Ok(0)
}
