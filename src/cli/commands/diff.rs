//! `sbx diff`.

use crate::change_report::{Row, clone_rows, warn_if_full, warn_if_repository_deleted, warn_of_secrets};
use crate::name_and_paths::NameAndPaths;
use crate::{Ui, pager, patch};
use anyhow::Result;
use sbx_base::error::Hinted;
use sbx_base::path::normalise;
use sbx_base::progress::Progress;
use sbx_base::text::{count, some_of};
use sbx_sandbox::model::changes;
use sbx_sandbox::model::clone_spec::Cloning;
use sbx_sandbox::{Context, Sandbox, Spec, git};
use sbx_workspace::changes::{Change, Changes, Omission, PatchFormat, Runs, is_chosen, pair_renames};
use std::io::{BufReader, BufWriter, IsTerminal, Read, Seek, Write, stdout};
use std::path::{Path, PathBuf};
use tempfile::SpooledTempFile;

/// Past this, output waits in a temporary file.
const MAX_IN_MEMORY: usize = 64 << 20;

/// Show what the agent changed in its last run as a patch, and all that is held
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: NameAndPaths,
    /// Only list the files
    #[arg(long, conflicts_with = "json")]
    stat: bool,
    /// Cover every run that is still kept
    #[arg(long)]
    all: bool,
    /// Cover this run
    #[arg(long, value_name = "NUMBER", conflicts_with = "all")]
    run: Option<u64>,
    /// Print straight to the terminal
    #[arg(long)]
    no_pager: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// It is gathered whole before it is shown, so that no lock is held while the user reads.
struct Diff {
    rows: Vec<Row>,
    /// What `git apply` skips. It comes first, since it has all that is held.
    preamble: SpooledTempFile,
    patch: SpooledTempFile,
    notices: Vec<String>,
    /// Whether it is for a person, who has no use for the content of binary files.
    is_for_terminal: bool,
}

/// A typed path within the clone: from the current folder if that is in the repository, and else as it is listed.
fn path_in_clone(cloning: &Cloning, typed: &Path, rows: &[Row]) -> PathBuf {
    let from_here = || {
        let path = normalise(&crate::env().current_dir.as_ref()?.join(typed));
        Some(path.strip_prefix(&cloning.parts().first()?.host).ok()?.to_owned())
    };
    let as_listed = PathBuf::from_iter(typed.iter().filter(|part| *part != "."));
    let is_changed = |path: &Path| rows.iter().any(|row| Path::new(&row.path).starts_with(path));
    let is_here = |path: &PathBuf| is_changed(path) || typed.symlink_metadata().is_ok() || !is_changed(&as_listed);
    from_here().filter(is_here).unwrap_or(as_listed)
}

impl Diff {
    fn add_clone(&mut self, sandbox: &Sandbox, spec: &Spec, cloning: &Cloning, args: &Args) -> Result<()> {
        let mut rows = clone_rows(sandbox, spec)?;
        let paths = Vec::from_iter(args.target.typed().map(|typed| path_in_clone(cloning, typed, &rows)));
        rows.retain(|row| is_chosen(Path::new(&row.path), &paths));
        if !(args.stat || args.json || rows.is_empty()) {
            let paths = paths.iter().filter(|path| path.is_relative() && !path.starts_with(".."));
            let paths = Vec::from_iter(paths.map(|path| format!("./{}", path.display())));
            let mut options = vec![if self.is_for_terminal { "--patch" } else { "--binary" }, "--find-renames", "--"];
            options.extend(paths.iter().map(String::as_str));
            let narrower = format!("sbx diff {} --stat, and then name some paths", sandbox.name);
            self.patch.write_all(&git::clone_changes(sandbox, spec, &options).hint(narrower)?)?;
            for row in rows.iter().filter(|row| row.flagged) {
                writeln!(self.preamble, "# {}", row.title())?;
            }
        }
        self.rows.append(&mut rows);
        Ok(())
    }

    /// `rows` are those of `listed`, which is in order of path.
    fn add_patch(&mut self, spec: &Spec, changes: &Changes, listed: &[Change], rows: &[Row]) -> Result<()> {
        let format = PatchFormat::new(Path::new(&spec.subject()), !self.is_for_terminal);
        let mut preamble = BufWriter::new(&mut self.preamble);
        let mut left_out = Vec::new();
        let row_of = |change: &Change| &rows[listed.partition_point(|other| other.path < change.path)];
        for file in pair_renames(listed) {
            let mut part = Vec::new();
            let Some(omission) = format.write(&mut part, &changes.file_patch(file))? else {
                if row_of(file.change).flagged {
                    writeln!(self.patch, "# {}", row_of(file.change).title())?;
                }
                self.patch.write_all(&part)?;
                continue;
            };
            for change in file.source.into_iter().chain([file.change]) {
                patch::write_inert(&mut preamble, spec, changes, change, row_of(change), &changes.contents(change))?;
                if omission != Omission::UnknownToGit {
                    left_out.push(format!("{} ({omission})", row_of(change).name()));
                }
            }
        }
        preamble.flush()?;
        if let Some(names) = some_of(left_out, 5).filter(|_| !self.is_for_terminal) {
            self.notices.push(format!("`git apply` will skip {names}"));
        }
        Ok(())
    }

    fn choose_runs(&mut self, changes: &Changes, sandbox: &Sandbox, args: &Args, paths: &[PathBuf]) -> Result<Runs> {
        let name = &sandbox.name;
        if args.all {
            return Ok(Runs::All);
        } else if let Some(run) = args.run {
            return Ok(Runs::One(super::undo::known_run(changes, name, run)?));
        }
        let Some(run) = changes.last_run_with_changes(u64::MAX, paths) else { return Ok(Runs::Current) };
        let mut remarks = Vec::new();
        if changes.run_to_undo() > Some(run) {
            let place = if paths.is_empty() { "" } else { " there" };
            remarks.push(format!("the runs after it changed nothing{place}"));
        }
        if changes.has_earlier_changes(run, paths) {
            remarks.push(format!("earlier runs have more: `sbx diff {name} --all`"));
        }
        if !remarks.is_empty() {
            self.notices.push(format!("this is {}; {}", super::undo::describe(changes, run), remarks.join("; ")));
        }
        Ok(Runs::One(run))
    }

    fn print(&mut self, ui: &Ui, args: &Args) -> Result<()> {
        if args.json {
            return ui.json(&self.rows);
        } else if args.stat {
            return self.rows.iter().try_for_each(|row| ui.line(row.title()));
        }
        self.preamble.rewind()?;
        self.patch.rewind()?;
        let whole = Read::by_ref(&mut self.preamble).chain(&mut self.patch);
        if !self.is_for_terminal {
            return ui.bytes(whole);
        }
        let mut rendered = BufWriter::new(SpooledTempFile::new(MAX_IN_MEMORY));
        patch::render(BufReader::new(whole), &mut rendered, ui.has_colour_output())?;
        let mut rendered = rendered.into_inner().map_err(|error| error.into_error())?;
        rendered.rewind()?;
        if args.no_pager || self.rows.is_empty() { ui.bytes(rendered) } else { pager::show(ui, rendered) }
    }
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let sandbox = args.target.sandbox(ui, "diff")?;
    crate::moved_folders::check_history(ui, &sandbox)?;
    let spec = sandbox.spec()?;
    let mut diff = Diff {
        rows: Vec::new(),
        preamble: SpooledTempFile::new(MAX_IN_MEMORY),
        patch: SpooledTempFile::new(MAX_IN_MEMORY),
        notices: Vec::new(),
        is_for_terminal: stdout().is_terminal(),
    };
    if spec.clone.is_some() && sandbox.is_removed() {
        ui.notice(&format!(
            "{} was removed, so its clone is not shown (`sbx trash ls`, `git branch -r`)",
            sandbox.name
        ));
    } else if let Some(cloning) = &spec.clone {
        sbx_sandbox::driver::while_running(ctx, &sandbox, || diff.add_clone(&sandbox, &spec, cloning, &args))?;
    }

    let changes = changes::open(&sandbox)?;
    let paths = args.target.locate(&spec, |path| !changes.runs_with_steps(&[path.into()]).is_empty());
    let runs = diff.choose_runs(&changes, &sandbox, &args, &paths)?;
    let chosen = changes.list(runs).into_iter().filter(|change| is_chosen(&change.path, &paths));
    let (in_git, listed): (Vec<_>, Vec<_>) = chosen.partition(|change| change.is_in_git_folder);
    let mut rows = Vec::from_iter(listed.iter().map(|change| Row::of(&spec, &changes, change)));
    if !(args.stat || args.json) {
        diff.add_patch(&spec, &changes, &listed, &rows)?;
    }
    diff.rows.append(&mut rows);
    warn_if_full(ui, &changes, &sandbox.name);
    drop(changes);

    diff.print(ui, &args)?;
    for notice in &diff.notices {
        ui.notice(notice);
    }
    if args.json {
        return Ok(0);
    } else if !args.stat {
        warn_of_secrets(ui, &diff.rows);
    }
    if !in_git.is_empty() {
        ui.notice(&format!("not listed: {} in git's own folders", count(in_git.len(), "changed file")));
        warn_if_repository_deleted(ui, &in_git);
    } else if diff.rows.is_empty()
        && let Some(typed) = some_of(args.target.typed().map(|path| path.display().to_string()), 5)
    {
        ui.notice(&format!("{} has changed nothing at {typed}", sandbox.name));
    }
    Ok(0)
}
