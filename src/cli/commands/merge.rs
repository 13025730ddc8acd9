//! `sbx merge`.

use crate::{Ui, parse, patch};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_base::text::some_of;
use sbx_sandbox::transfer::merge::Merge;
use sbx_sandbox::{Context, Keep, Name, Sandbox, driver, removal, transfer};
use sbx_workspace::clone::{MergeOutcome, MergeStyle, Trigger};
use sbx_workspace::guard::Rules;

/// Merge a clone's work, uncommitted files included, into your branch
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox [default: this folder's only clone]
    #[arg(value_parser = parse::<Name>)]
    name: Option<Name>,
    /// Make one commit of it
    #[arg(long)]
    squash: bool,
    /// Remove the sandbox afterwards, unless there is a conflict
    #[arg(long)]
    rm: bool,
    /// Do not ask about files that the host may run, an agent that has not finished, or a clone of another branch
    #[arg(short, long)]
    yes: bool,
}

impl Args {
    /// Whether to go on in spite of `concern`.
    fn agrees(&self, ui: &Ui, name: &Name, concern: &str, question: &str) -> Result<bool> {
        if self.yes {
            return Ok(true);
        }
        let flags = [(self.squash, " --squash"), (self.rm, " --rm")].map(|(is_on, flag)| if is_on { flag } else { "" });
        ui.confirm(&format!("{concern}. {question}")).ok_or_else(|| {
            let message = format!("{concern}, and there is no terminal to ask on, so nothing was merged");
            hinted(message, format!("sbx merge {name}{} -y", flags.concat()))
        })
    }
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let sandbox = ctx.store.get(&super::fetch::clone_or_here(ui, ctx, args.name.clone())?)?;
    let name = &sandbox.name;
    transfer::cloning_of(&sandbox)?;
    let mut concern = crate::in_use::unfinished_agent(&sandbox);
    if args.rm {
        concern = concern.or(crate::in_use::attached_command(&sandbox));
    }
    let question = if args.rm { "Merge what it has now, and end it?" } else { "Merge what it has now?" };
    if let Some(concern) = concern
        && !args.agrees(ui, name, &concern, question)?
    {
        return Ok(1);
    }
    driver::while_running(ctx, &sandbox, || merge(ui, ctx, &sandbox, &args))
}

fn merge(ui: &Ui, ctx: &Context<'_>, sandbox: &Sandbox, args: &Args) -> Result<u8> {
    let name = &sandbox.name;
    let style = if args.squash { MergeStyle::Squash } else { MergeStyle::Merge };
    let merge = Merge::prepare(ctx, sandbox, style)?;
    let branch = merge.repository.checkout_name();
    if !merge.plan.is_empty() && sandbox.spec()?.clone.is_some_and(|cloning| cloning.include_changes) {
        ui.notice(&format!("the work of {name} includes the uncommitted changes that it began with; if you still have them, commit them first"));
    }
    if !merge.plan.is_empty() && !is_approved(ui, name, &merge, args)? {
        return Ok(1);
    }
    match merge.perform(ctx)? {
        None => ui.notice(&format!("nothing to merge: {branch} has all that {name} has checked out")),
        Some(MergeOutcome::Merged(printed)) => {
            // The merge is done, and the removal must follow, whether or not anyone reads this.
            let _ = ui.line(printed.replace(" (no commit created; -m option ignored)", ""));
            ui.notice(&format!("merged {name} into {branch}"));
            report_what_needs_a_look(ui, sandbox, &merge)?;
        }
        Some(MergeOutcome::Unfinished { printed, conflicts }) => {
            ui.line(printed)?;
            return Err(unfinished(name, conflicts, args));
        }
    }
    if let Some(left_out) = &merge.left_out {
        let hint = format!("`sbx fetch {name}` brings branches, and `sbx rm {name}` saves all of it as refs");
        if args.rm && merge.plan.is_empty() {
            return Err(hinted(format!("{name} was not removed, since its work is elsewhere: {left_out}"), hint));
        }
        let hint = if args.rm { String::new() } else { format!(" ({hint})") };
        ui.notice(&format!("not merged: {left_out}{hint}"));
    }
    if args.rm {
        let _step = ui.wait(&format!("Removing {name}"));
        removal::remove(ctx, sandbox, Keep::Everything)?;
    }
    Ok(0)
}

fn is_approved(ui: &Ui, name: &Name, merge: &Merge<'_>, args: &Args) -> Result<bool> {
    if let Some(start) = &merge.other_start {
        let concern = format!("{name} began on {start}, which {} lacks", merge.repository.checkout_name());
        if !args.agrees(ui, name, &concern, "Merge those commits too?")? {
            return Ok(false);
        }
    }
    for trigger in &merge.triggers {
        show(ui, trigger)?;
    }
    let paths = std::collections::BTreeSet::from_iter(merge.triggers.iter().map(|it| format!("{:?}", it.path)));
    match some_of(paths, 10) {
        Some(paths) => args.agrees(ui, name, &format!("{name} changes {paths}, which the host may run"), "Merge?"),
        None => Ok(true),
    }
}

fn show(ui: &Ui, trigger: &Trigger) -> Result<()> {
    let change = match &trigger.sides {
        [None, _] => "added",
        [_, None] => "deleted",
        _ => "modified",
    };
    let place = trigger.only_in.as_ref().map(|commit| format!(", as commit {commit} has it")).unwrap_or_default();
    patch::show(ui, |out| {
        writeln!(out, "# {change} {:?}{place}", trigger.path)?;
        patch::write_edit(out, &trigger.sides)
    })
}

fn report_what_needs_a_look(ui: &Ui, sandbox: &Sandbox, merge: &Merge<'_>) -> Result<()> {
    let rules = Rules::of(sandbox.spec()?.guard);
    let is_unseen = |path: &String| merge.triggers.iter().all(|trigger| trigger.path != *path);
    let flagged = merge.plan.paths().filter(|path| rules.flags_name(path)).filter(is_unseen);
    if let Some(names) = some_of(flagged.map(|path| path.escape_debug().to_string()), 5) {
        ui.notice(&format!("flagged, so read before you run: {names}"));
    }
    if let Some(names) = some_of(merge.plan.submodules().map(|path| path.escape_debug().to_string()), 5) {
        ui.notice(&format!("`git submodule update` checks out the merged commit of {names}"));
    }
    Ok(())
}

fn unfinished(name: &Name, conflicts: Vec<String>, args: &Args) -> anyhow::Error {
    let abort = if args.squash { "git reset --merge" } else { "git merge --abort" };
    let (message, first) = match some_of(conflicts.iter().map(|path| path.escape_debug().to_string()), 10) {
        Some(names) => (format!("the merge has conflicts in {names}"), "resolve them, `git add` and `git commit`"),
        None => ("the merge is staged, but git could not commit it".into(), "`git commit`"),
    };
    let (kept, then) = if args.rm {
        (format!(", so {name} was not removed"), format!(", then `sbx rm {name}`"))
    } else {
        Default::default()
    };
    hinted(format!("{message}{kept}"), format!("{first}{then}; or `{abort}`"))
}
