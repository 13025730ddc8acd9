//! `sbx doctor`.

use crate::Ui;
use anyhow::Context as _;
use anyhow::Result;
use sbx_base::progress::Progress;
use sbx_sandbox::diagnostics::doctor::{self, Status};

/// Check the host and your settings, and say how to fix what is wrong
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write versions, settings and logs to this file, for a bug report. It has no secret
    #[arg(long, value_name = "FILE")]
    report: Option<std::path::PathBuf>,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let report = doctor::examine(crate::env(), ui);
    if args.json {
        ui.json(&report)?;
    } else {
        for check in &report.checks {
            let status = match check.status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Failed => "FAILED",
            };
            ui.line(format_args!("{status:9}{:13}{}", check.name, check.detail))?;
            if let Some(fix) = &check.fix {
                ui.line(format_args!("{:22}try: {fix}", ""))?;
            }
        }
    }
    if let Some(file) = &args.report {
        let text = sbx_sandbox::diagnostics::report::bug_report(crate::env(), &report)?;
        std::fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))?;
        ui.notice(&format!("wrote {}; it names your folders and the hosts that guests asked for", file.display()));
    }
    Ok(u8::from(!report.ok))
}
