//! `sbx selftest`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

use crate::Ui;
use sbx_sandbox::diagnostics::selftest::{self, Outcome};
use sbx_sandbox::{Context, Purpose};

/// Try to break out of a throw-away sandbox that has your settings. Exits with 0 only if every try was blocked and logged
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Where its own files go [default: the folder for temporary files]
    #[arg(long, value_name = "DIR")]
    folder: Option<PathBuf>,
    /// Flags of `sbx create`, to see what they change
    #[arg(last = true, value_name = "FLAGS")]
    flags: Vec<String>,
}

#[derive(Parser)]
#[command(name = "sbx selftest --", no_binary_name = true)]
struct Creation {
    #[command(flatten)]
    args: super::create::Args,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let create = |words: Vec<String>| {
        Creation::try_parse_from(words.iter().chain(&args.flags))?.args.find_or_create(
            ctx,
            Purpose::RunUnattended,
            false,
        )
    };
    let report = selftest::run(ctx, &args.folder.clone().unwrap_or_else(std::env::temp_dir), &create)?;
    if args.json {
        ui.json(&report)?;
        return Ok(u8::from(!report.ok));
    }
    let word = |is_so| if is_so { "yes" } else { "NO" }.to_owned();
    let cells = |it: &Outcome| {
        let result = if it.passed { "pass" } else { "FAIL" };
        [it.name.into(), word(it.blocked), it.logged.map_or("-".into(), word), result.into(), it.detail.clone()]
    };
    ui.table(["PROBE", "BLOCKED", "LOGGED", "RESULT", "AS ROOT IN THE GUEST"], report.probes.iter().map(cells))?;
    let passed = report.probes.iter().filter(|it| it.passed).count();
    ui.line(format_args!("{passed} of {} passed; the log is in `sbx audit {}`", report.probes.len(), report.sandbox))?;
    Ok(u8::from(!report.ok))
}
