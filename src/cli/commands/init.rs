//! `sbx init`.

use crate::Ui;
use anyhow::{Context as _, Result};
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_sandbox::Context;
use sbx_sandbox::project::{self, Survey, starter};
use std::io::Write;
use std::path::Path;

/// Write an sbx.toml from what the project has, and trust it
#[derive(clap::Args)]
pub struct Args {
    /// Do not ask on a terminal
    #[arg(short, long)]
    yes: bool,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let folder = Path::new(".").canonicalize().context("cannot open the current folder")?;
    let file = project::locate(&folder);
    if file.symlink_metadata().is_ok() {
        return Err(hinted(format!("{} exists", file.display()), "edit it, or delete it first"));
    }
    // The file is for every checkout, so it names none of this one's paths.
    let survey = Survey::of(&folder, "${WORKSPACE_DIR}", &Default::default());
    for note in &survey.detected.notes {
        ui.notice(note);
    }
    if let Some(container) = &survey.container
        && let Some(names) = sbx_base::text::some_of(container.ignored.clone(), 12)
    {
        ui.notice(&format!("not honoured in {}: {names}", container.file));
    }
    let text = starter::text(survey);
    let written = std::fs::File::create_new(&file).and_then(|mut new| new.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write {}", file.display()))?;
    ui.notice(&format!("wrote {}", file.display()));
    super::trust::review(ui, ctx, &folder, if args.yes { super::trust::Answer::Yes } else { super::trust::Answer::Ask })
}
