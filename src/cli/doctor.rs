use crate::Ui;
use anyhow::Result;
use sbx_sandbox::diagnostics::doctor::{self, Status};

/// Check this computer and your settings, and say how to fix what is wrong
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let report = doctor::examine(ui);
    if args.json {
        ui.json(&report)?;
    }
    for check in report.checks.iter().filter(|_| !args.json) {
        let status = match check.status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Failed => "FAILED",
        };
        ui.line(format_args!("{status:9}{:13}{}", check.name, check.detail))?;
        check.fix.iter().try_for_each(|fix| ui.line(format_args!("{:22}try: {fix}", "")))?;
    }
    Ok(u8::from(!report.ok))
}
