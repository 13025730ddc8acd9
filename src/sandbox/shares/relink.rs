//! Gives a sandbox another host folder, after its own was moved or replaced. Each history stays with its folder.

use super::outer_git::update_outer_git;
use crate::access::project_rules::ProjectRoot;
use crate::context::Context;
use crate::driver::stop::StopMode;
use crate::file_ops::sync_parent;
use crate::model::clone_spec::Origin;
use crate::model::folder_ids::{Displaced, Known, Record, Records, Role};
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::{disk, folder_ids};
use crate::project::{self, Trust};
use crate::{access, driver, git};
use anyhow::Context as _;
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::versioned_file::{self, Format};
use sbx_workspace::Share;
use sbx_workspace::changes::Renames;
use sbx_workspace::clone::Repository;
use sbx_workspace::location::FolderId;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Which history a folder gets that is not the one that the sandbox had.
#[derive(Clone, Copy, PartialEq)]
pub enum History {
    Fresh,
    /// It is a copy of that one, so it takes over.
    TakenOver,
}

/// A share that is new at its path, with the path of the one that it stands in for.
struct Arrival {
    path: PathBuf,
    id: FolderId,
    replaces: Option<PathBuf>,
}

fn text(path: &Path) -> Result<String> {
    Ok(path.to_str().with_context(|| format!("{path:?} is not a plain UTF-8 name"))?.into())
}

/// A share that was at its host path in the guest is at its new one.
fn relocated(share: &Share, host: &Path) -> Result<Share> {
    let moved = Share { host: text(host)?, ..share.clone() };
    moved.at(if share.target == share.host { &moved.host } else { &share.target })
}

/// The records after `arrivals` have come, and the ledger's new name for each folder. `old` and `new` are the shares.
fn rebind(
    mut records: BTreeMap<PathBuf, Record>,
    arrivals: &[Arrival],
    [old, new]: [&[Share]; 2],
    history: History,
) -> (BTreeMap<PathBuf, Record>, Renames) {
    let old_names = Vec::from_iter(records.keys().cloned());
    let mut bound = BTreeMap::new();
    let mut renames = Vec::new();
    for arrival in arrivals {
        let is_same = |record: &Record| matches!(record.known, Known::Id(id) if id.is_surely(arrival.id));
        let takes_over = |name: &PathBuf| {
            records.get(name).is_some_and(|record| history == History::TakenOver || record.may_be(arrival.id))
        };
        let own = records.iter().find(|(_, record)| is_same(record)).map(|(name, _)| name.clone());
        if let Some(name) = own.or(arrival.replaces.clone().filter(takes_over)) {
            records.remove(&name);
            renames.push((name, arrival.path.clone()));
        }
        bound.insert(arrival.path.clone(), Record::new(Known::Id(arrival.id)));
    }
    for (name, mut record) in records {
        let [before, after] = [old, new].map(|shares| shares.iter().find(|share| Path::new(&share.host) == name));
        let mut new_name = name.clone();
        if bound.contains_key(&name) || (before.is_some() && after.is_none()) {
            record.is_former |= before.is_some_and(|share| !share.read_only);
            let stand_ins = (1..).map(|number| PathBuf::from(format!("{} (replaced {number})", name.display())));
            let is_free = |it: &PathBuf| !bound.contains_key(it) && (*it == name || !old_names.contains(it));
            let mut names = record.find(&name).map(|(place, _)| place).into_iter().chain(stand_ins);
            new_name = names.find(is_free).unwrap_or(new_name);
        }
        renames.push((name, new_name.clone()));
        bound.insert(new_name, record);
    }
    (bound, Renames(renames))
}

fn finish_relink(sandbox: &Sandbox) -> Result<()> {
    let staging = sandbox.relink_staging_dir();
    for (from, to) in [(staging.join("changes"), sandbox.changes_folder()), (staging.clone(), sandbox.folder.clone())] {
        for entry in from.read_dir().into_iter().flatten() {
            let entry = entry?;
            if entry.file_type()?.is_file() {
                fs::rename(entry.path(), to.join(entry.file_name()))?;
                fs::File::open(&to)?.sync_all()?;
            }
        }
    }
    Ok(fs::remove_dir_all(staging)?)
}

/// All three files change, or none. With `renames`, the sandbox is stopped first.
fn commit_relink(sandbox: &Sandbox, spec: &Spec, records: &Records, renames: Option<&Renames>) -> Result<()> {
    // A supervisor that starts now waits for this lock before it opens the ledger.
    let _ledger = loop {
        if renames.is_some() {
            driver::stop(sandbox, StopMode::Graceful)?;
        }
        let lock = versioned_file::lock_folder(&sandbox.changes_folder(), || ())?;
        if renames.is_none() || !sandbox.is_running() {
            break lock;
        }
    };
    let _records = folder_ids::lock_records(sandbox)?;
    let staging = sandbox.relink_staging_dir().with_extension("unfinished");
    if staging.exists() {
        fs::remove_dir_all(&staging)?;
    }
    fs::create_dir(&staging)?;
    if let Some(renames) = renames {
        let changes = staging.join("changes");
        fs::create_dir(&changes)?;
        renames.copy_ledger(&sandbox.changes_folder(), &changes)?;
        fs::File::open(changes)?.sync_all()?;
    }
    spec.save(&staging.join("sandbox.json"))?;
    records.save(&staging.join(folder_ids::FILE))?;
    fs::rename(staging, sandbox.relink_staging_dir())?;
    sync_parent(&sandbox.relink_staging_dir())?;
    finish_relink(sandbox)
}

/// `folder` takes the place of a folder of the sandbox's that has left its path: of the one that it is, or whose path
/// it has, or else of the first.
pub fn relink(ctx: &Context<'_>, sandbox: &Sandbox, folder: &Path, history: History) -> Result<()> {
    let name = &sandbox.name;
    let _specs = ctx.store.lock()?;
    if sandbox.relink_staging_dir().exists() {
        let _ledger = versioned_file::lock_folder(&sandbox.changes_folder(), || ())?;
        ctx.progress.notice("finishing the relink that was interrupted");
        return finish_relink(sandbox);
    }
    let old = sandbox.spec()?;
    let folder = Share::parse(&format!("{}:ro", text(folder)?))?;
    let displaced = folder_ids::displaced(sandbox, &old)?;
    let is_meant =
        |it: &&Displaced| [Some(&it.path), it.moved_to.as_ref()].contains(&Some(&folder.host.clone().into()));
    let first = || displaced.iter().min_by_key(|it| it.role == Role::ReadOnly && it.is_replaced);
    let Some(lost) = displaced.iter().find(is_meant).or_else(first) else {
        let hint = format!("`sbx run {}` in another folder makes a sandbox for that", old.agent);
        return Err(hinted(format!("no folder of {name} was moved or replaced"), hint));
    };
    let mut records = folder_ids::records(sandbox, &old)?;
    let id = FolderId::lasting(&folder.open()?)?;
    let record = if lost.role == Role::CloneSource { records.source.as_ref() } else { records.shares.get(&lost.path) };
    let is_same = history == History::TakenOver || record.is_some_and(|record| record.may_be(id));

    let moves = Renames(vec![(lost.path.clone(), folder.host.clone().into())]);
    let spec = relinked(ctx, &old, &moves)?;
    folder.check(&ctx.home)?;
    spec.direct_shares().iter().try_for_each(|share| share.check(&ctx.home))?;
    access::check_org_policy(ctx, Some(name), &spec, disk::size(sandbox), None)?;

    // A share has the same place in both lists, and the outer git folder comes last.
    let old_shares = old.direct_shares();
    let new_shares = spec.direct_shares();
    let mut arrivals = Vec::new();
    for (index, share) in new_shares.iter().enumerate() {
        let path = PathBuf::from(&share.host);
        let replaces = old_shares.get(index).map(|it| PathBuf::from(&it.host));
        // A new working folder brings its own git folder.
        let is_its_git = spec.outer_git.as_ref().is_some_and(|outer| outer.share == *share)
            && spec.workspaces.first().is_some_and(|first| first.host == folder.host);
        let is_replaced = displaced.iter().any(|it| it.path == path && it.is_replaced);
        let is_new_there = is_replaced && (is_its_git || path.starts_with(&folder.host));
        if replaces.as_ref() != Some(&path) || is_new_there {
            arrivals.push(Arrival { path, id: FolderId::lasting(&share.open()?)?, replaces });
        }
    }
    let renames;
    (records.shares, renames) = rebind(records.shares, &arrivals, [&old_shares, &new_shares], history);
    if lost.role == Role::CloneSource {
        records.source = Some(Record::new(Known::Id(id)));
        if !is_same && sandbox.fetched_path().exists() {
            // What reached the old repository has not reached this one.
            fs::remove_file(sandbox.fetched_path())?;
        }
    }
    let changes_shares = !arrivals.is_empty() || old_shares != new_shares;
    if changes_shares && !sandbox.is_stopped() {
        ctx.progress.notice(&format!("stopping {name}, since only a boot can change its folders"));
    }
    if spec.working_folder() != old.working_folder() && !sandbox.moved_mark().exists() {
        versioned_file::write(&sandbox.moved_mark(), old.working_folder().as_bytes())?;
    }
    if let Some((from, to)) = old.project.as_ref().zip(spec.project.as_ref()).filter(|(from, to)| is_same && from != to)
    {
        Trust::follow(&ctx.home, from, to)?;
    }
    if let Some((from, to)) =
        ProjectRoot::of(&old).zip(ProjectRoot::of(&spec)).filter(|(from, to)| is_same && from != to)
    {
        from.copy_rules(&ctx.home, &to)?;
    }
    commit_relink(sandbox, &spec, &records, changes_shares.then_some(&renames))?;
    ctx.store.note(
        name,
        Event::new(Kind::Lifecycle, "relink").with("from", lost.path.to_string_lossy()).with("to", &folder.host),
    );

    if lost.role == Role::CloneSource {
        let top = spec.clone.iter().flat_map(|cloning| cloning.parts()).next();
        if let Some(part) = top
            && sandbox.cloned_mark().exists()
        {
            git::add_remote(ctx, sandbox, part)?;
        }
    } else if !is_same && lost.role == Role::Writable {
        ctx.progress.notice(&format!(
            "what {name} has changed or held so far stays with the old folder: diff, undo and apply act there"
        ));
    }
    Ok(())
}

/// `old` with each host path as `moves` has it.
fn relinked(ctx: &Context<'_>, old: &Spec, moves: &Renames) -> Result<Spec> {
    let mut spec = old.clone();
    let mut kept = Spec { workspaces: Vec::new(), ..old.clone() };
    for (index, share) in spec.workspaces.iter_mut().enumerate() {
        // A share inside the old folder that the new one lacks is reported by itself afterwards.
        match moves.apply(Path::new(&share.host)).filter(|host| index == 0 || host.exists()) {
            Some(host) => *share = relocated(share, &host)?,
            None => kept.workspaces.push(share.clone()),
        }
    }
    if sbx_workspace::agree(spec.workspaces.clone())? != spec.workspaces {
        return Err(hinted("the sandbox shares that folder already", "another folder"));
    }
    if let Some(Origin::Host { parts, .. }) = spec.clone.as_mut().map(|cloning| &mut cloning.origin) {
        for part in parts {
            if let Some(host) = moves.apply(&part.host) {
                Repository::open(&host).map_err(|_| {
                    hinted(format!("{} is no git repository", host.display()), "the top of one, with its submodules")
                })?;
                part.host = host;
            }
        }
    }
    if let Some(outer) = &mut spec.outer_git
        && let Some(host) = moves.apply(Path::new(&outer.share.host))
    {
        outer.share = relocated(&outer.share, &host)?;
        outer.own_folder = moves.apply(&outer.own_folder).unwrap_or(outer.own_folder.clone());
    }
    if let Some(first) = spec.workspaces.first().filter(|_| kept.workspaces.first() != old.workspaces.first()) {
        spec.project = spec.project.as_ref().map(|_| project::locate(Path::new(&first.host)));
    }
    update_outer_git(ctx, &mut spec, Some(&kept));
    Ok(spec)
}

/// A sandbox that has just been made from a snapshot takes the folders that are at its paths now, or follows its own.
pub(crate) fn relink_copy(ctx: &Context<'_>, sandbox: &Sandbox) -> Result<()> {
    for path in Vec::from_iter(folder_ids::host_folders(&sandbox.spec()?).into_iter().map(|(path, _)| path)) {
        let displaced = folder_ids::displaced(sandbox, &sandbox.spec()?)?;
        let Some(lost) = displaced.iter().find(|it| it.path == path && it.keeps_from_starting()) else { continue };
        let folder = if lost.is_replaced { Some(&lost.path) } else { lost.moved_to.as_ref() };
        let Some(folder) = folder else {
            return Err(hinted(lost, "put it back, or run this command in the place where it is now"));
        };
        ctx.progress.notice(&format!("{lost}; using {}", folder.display()));
        relink(ctx, sandbox, folder, History::Fresh)?;
    }
    Ok(())
}
