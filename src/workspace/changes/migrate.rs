//! Turns an event log of format 1 into today's.
//!
//! That one has an old copy for each path and run, and only the stamp of what the guest left. The blob store stays as
//! it is.

use super::blob_store::BLOB_STORE_FOLDER;
use super::event_log::{EVENT_LOG_FILE, Origin, Run};
use super::state::{Account, Author, Place, ReplacedBy, State, Step, Version};
use super::{Event, Object, OverlayEntry, OverlayKind, Recorder, Stamp};
use crate::git::MAX_FILE;
use crate::git::refs::{Packed, parse_packed, parse_ref};
use crate::guard::Scan;
use crate::guard::git_file::{GitFile, classify};
use crate::path_key::PathKey;
use crate::rooted_dirs::RootedDirs;
use anyhow::{Context, Result};
use sbx_base::time::Timestamp;
use sbx_host::fs::{Metadata, file_type};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

/// Where format 1 has what `undo` and `apply` replaced, as `TIME/host/PATH` and `TIME/held/PATH`.
const REPLACED: &str = "replaced";

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum OldEvent {
    Run(u64),
    Survey(Box<Scan>),
    History(PathKey, Option<OldHistory>),
    Left(PathKey, OldLeft),
    Shadow(PathKey, Option<OverlayEntry>),
}

#[derive(Deserialize)]
struct OldHistory {
    versions: Vec<OldVersion>,
    left: OldLeft,
}

#[derive(Deserialize)]
struct OldVersion {
    run: u64,
    state: OldState,
    /// Someone else changed the path after the guest did.
    is_mixed: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum OldState {
    Absent,
    Folder { mode: u16 },
    Kept { object: Object, mode: u16, size: u64 },
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum OldLeft {
    Busy,
    Absent,
    As(Stamp),
}

/// Whether the record in `folder` has format 1.
pub fn is_needed(folder: &Path) -> bool {
    let first_line =
        File::open(folder.join(EVENT_LOG_FILE)).ok().and_then(|file| BufReader::new(file).lines().next()?.ok());
    first_line.is_some_and(|line| matches!(serde_json::from_str(&line), Ok(Event::Version(1))))
}

/// Only while no file server runs, and with the folder locked. It can be killed and done again.
pub fn migrate(folder: &Path, folders: RootedDirs) -> Result<()> {
    let mut recorder = convert(folder, folders)?;
    import_replaced(&mut recorder, &folder.join(REPLACED))?;
    recorder.close_all_steps()?;
    sbx_host::fs::sync_file_system(&recorder.blob_store.0)?;
    recorder.compact(folder)?;
    match std::fs::remove_dir_all(folder.join(REPLACED)) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// The same record in today's format, in an event log that has no name. Nothing in `folder` changes.
pub fn convert(folder: &Path, folders: RootedDirs) -> Result<Recorder> {
    let mut recorder =
        Recorder::new(folders, (tempfile::tempfile_in(folder)?, File::open(folder.join(BLOB_STORE_FOLDER))?))?;
    recorder.event_log.is_users = true;
    let mut histories = BTreeMap::new();
    let old_log = File::open(folder.join(EVENT_LOG_FILE)).context("cannot read the record of changes")?;
    let run_event = |run| Event::Run(run, Some(Run { started: None, is_undone: false }));
    let mut newest_run = 0;
    for line in BufReader::new(old_log).split(b'\n') {
        // The other events have no lasting effect, and what does not parse was cut short.
        match serde_json::from_slice(&line?) {
            Ok(OldEvent::Run(run)) => newest_run = run,
            Ok(OldEvent::Survey(scan)) => recorder.record(&Event::Survey(scan))?,
            Ok(OldEvent::History(path, Some(history))) => _ = histories.insert(path, history),
            Ok(OldEvent::History(path, None)) => _ = histories.remove(&path),
            Ok(OldEvent::Left(path, left)) => _ = histories.entry(path).and_modify(|history| history.left = left),
            Ok(OldEvent::Shadow(path, overlaid)) => {
                let with_origin = |overlaid: OverlayEntry| match overlaid.kind {
                    OverlayKind::Held => {
                        OverlayEntry { origin: Origin { stamp: overlaid.base, ..Origin::default() }, ..overlaid }
                    }
                    _ => overlaid,
                };
                recorder.record(&Event::Shadow(path, overlaid.map(with_origin)))?;
            }
            Err(_) => {}
        }
    }
    let changed_runs = histories.values().flat_map(|history| history.versions.iter().map(|version| version.run));
    for run in std::collections::BTreeSet::from_iter(changed_runs.chain([newest_run])) {
        recorder.record(&run_event(run))?;
    }
    let old_packed = old_packed_refs(&recorder, &histories);
    for (path, history) in &histories {
        let steps = steps_of(&mut recorder, path, history, &old_packed)?;
        recorder.record(&Event::Steps(path.clone(), steps))?;
    }
    // A ref that was only packed has no history of its own.
    for (file, versions) in &old_packed {
        for (run, refs) in versions.iter().rev() {
            for (name, value) in refs {
                let path = file.with_file_name(name);
                if !recorder.event_log.steps.contains_key(&*path)
                    && recorder.present(&path).is_ok_and(|now| now.is_absent())
                {
                    recorder
                        .record(&Event::Begin(PathKey(path), closed(*run, State::Ref(value.clone()), State::Absent)))?;
                }
            }
        }
    }
    Ok(recorder)
}

/// Each `packed-refs` that the guest changed, as it was before each run that did.
type OldPacked = BTreeMap<PathKey, Vec<(u64, Packed)>>;

fn old_packed_refs(recorder: &Recorder, histories: &BTreeMap<PathKey, OldHistory>) -> OldPacked {
    let refs_in = |version: &OldVersion| match version.state {
        OldState::Kept { object, .. } => parse_packed(&read(recorder, object).unwrap_or_default()),
        _ => Packed::new(),
    };
    histories
        .iter()
        .filter(|(path, _)| matches!(classify(&recorder.rules, path), Some((_, GitFile::PackedRefs))))
        .map(|(path, history)| (path.clone(), history.versions.iter().map(|old| (old.run, refs_in(old))).collect()))
        .collect()
}

fn read(recorder: &Recorder, object: Object) -> Option<Vec<u8>> {
    recorder.blob_store.open(object).ok()?.read(MAX_FILE).ok()
}

fn closed(run: u64, before: State, after: State) -> Step {
    Step {
        run,
        time: Timestamp::now(),
        before,
        after,
        stamp: None,
        is_open: false,
        checkout: None,
        moved_from: None,
        is_unseen: false,
        is_accepted: false,
    }
}

fn state_of(recorder: &mut Recorder, path: &Path, version: &OldVersion, old_packed: &OldPacked) -> Result<State> {
    let git_folder = classify(&recorder.rules, path).filter(|(_, file)| *file == GitFile::Ref).map(|(git, _)| git);
    let value = git_folder.and_then(|git| match version.state {
        OldState::Kept { object, .. } => parse_ref(&read(recorder, object)?),
        OldState::Folder { .. } => None,
        OldState::Absent => {
            let file = git.join("packed-refs");
            let name = path.strip_prefix(git).ok()?;
            match old_packed.get(&*file).into_iter().flatten().find(|(run, _)| *run >= version.run) {
                Some((_, refs)) => refs.get(name).cloned(),
                None => recorder.packed_refs_at(&file)?.get(name).cloned(),
            }
        }
    });
    Ok(match (value, version.state) {
        (Some(value), _) => State::Ref(value),
        (None, OldState::Absent) => State::Absent,
        (None, OldState::Folder { mode }) => State::Folder { mode },
        (None, OldState::Kept { object, mode, size: bytes }) => {
            let size = recorder.blob_store.open(object).and_then(|file| file.metadata()).map_or(0, |found| found.size);
            let place = Place::Vault { object, bytes, run: version.run, account: Account::Destroyed };
            State::File { mode, body: recorder.new_content(place, Author::Fixed, size)? }
        }
    })
}

/// What format 1 did not record is a version that equals no other, so undoing it is a conflict, as it was.
fn unknown(recorder: &mut Recorder, mode: u16) -> Result<State> {
    if file_type(mode).is_dir() {
        return Ok(State::Folder { mode });
    }
    Ok(State::File { mode, body: recorder.new_content(Place::Lost, Author::Fixed, 0)? })
}

fn steps_of(recorder: &mut Recorder, path: &Path, history: &OldHistory, old_packed: &OldPacked) -> Result<Vec<Step>> {
    let befores: Vec<State> =
        history.versions.iter().map(|version| state_of(recorder, path, version, old_packed)).collect::<Result<_>>()?;
    let now = recorder.folders.metadata(path).ok().map(|now| now.as_ref().map(Stamp::of));
    let mut steps = Vec::new();
    for (index, version) in history.versions.iter().enumerate() {
        let mut step = closed(version.run, befores[index].clone(), befores[index].clone());
        match (befores.get(index + 1), history.left) {
            _ if version.is_mixed => step.after = unknown(recorder, step.before.mode().unwrap_or(0o100644))?,
            (Some(next), _) => step.after = next.clone(),
            // Closing it describes what is there.
            (None, OldLeft::Busy) => step.is_open = true,
            (None, OldLeft::Absent) if now == Some(None) => step.is_open = true,
            (None, OldLeft::As(stamp)) if now == Some(Some(stamp)) => step.is_open = true,
            (None, OldLeft::Absent) => step.after = State::Absent,
            (None, OldLeft::As(stamp)) => step.after = unknown(recorder, stamp.mode())?,
        }
        steps.push(step);
    }
    Ok(steps)
}

fn import_replaced(recorder: &mut Recorder, replaced: &Path) -> Result<()> {
    if !replaced.exists() {
        return Ok(());
    }
    for entry in walkdir::WalkDir::new(replaced).min_depth(3).sort_by_file_name() {
        let entry = entry?;
        if entry.file_type().is_dir() {
            continue;
        }
        let mut parts = entry.path().strip_prefix(replaced)?.iter();
        let time = parts.next().and_then(|time| time.to_str()?.parse().ok()).unwrap_or_else(Timestamp::now);
        let is_held = parts.next().is_some_and(|side| side == "held");
        let object = recorder
            .blob_store
            .make(|blob_store, name| {
                rustix::fs::linkat(rustix::fs::CWD, entry.path(), blob_store, name, rustix::fs::AtFlags::empty())
            })?
            .0;
        let found = Metadata::at(rustix::fs::CWD, entry.path())?;
        let run = recorder.event_log.run;
        let place = Place::Vault { object, bytes: found.size, run, account: Account::Replaced };
        let body = recorder.new_content(place, Author::Fixed, found.size)?;
        recorder.record(&Event::Kept(Version {
            path: PathKey(Path::new("/").join(parts.as_path())),
            state: State::File { mode: found.mode, body },
            run,
            time,
            replaced_by: if is_held { ReplacedBy::Dropped } else { ReplacedBy::Command },
            offset: None,
            backup_of: None,
        }))?;
    }
    Ok(())
}
