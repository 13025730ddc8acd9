//! What a sandbox's guest is shown of the host, and the record of what it does there.

use super::cloning::SOURCE;
use super::siblings::{SET_ASIDE, Siblings};
use super::transfer::MAX_TEXT;
use super::{Environment, Sandbox, Spec};
use crate::error::{causes, hinted};
use crate::progress::Progress;
use crate::text::some_of;
use crate::workspace::changes::{Changes, Event, Retention};
use crate::workspace::clone::{self, Repository};
use crate::workspace::guard::Rules;
use crate::workspace::{Key, Share};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

/// The repository of a working folder that does not hold its own git folder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OuterGit {
    /// The git folder that holds the history, which is shared too.
    pub share: Share,
    pub top: PathBuf,
    pub(super) own_folder: PathBuf,
}

impl Spec {
    /// The user's folders that the guest sees. The one that is cloned is not among them.
    pub fn direct_shares(&self) -> Vec<Share> {
        let cloned = usize::from(self.clone.as_ref().is_some_and(|cloning| cloning.address().is_none()));
        self.workspaces.iter().skip(cloned).chain(self.outer_git.iter().map(|outer| &outer.share)).cloned().collect()
    }
}

impl Sandbox {
    pub(super) fn changes_folder(&self) -> PathBuf {
        self.folder.join("changes")
    }

    pub fn changes(&self) -> Result<Changes> {
        Changes::open(&self.changes_folder(), self.written_folders(&self.spec()?)?, || self.run().is_some())
    }

    /// The same, for a command that changes the user's folder.
    pub fn changes_to_edit(&self, progress: &dyn Progress) -> Result<Changes> {
        self.stop_if_outdated(progress)?;
        let changes = self.changes()?;
        if changes.is_read_only {
            let message = format!("{} was started by an older sbx, and is still at work", self.name);
            return Err(hinted(message, format!("sbx stop {}, and then this again", self.name)));
        }
        Ok(changes)
    }

    /// The record of changes can be brought to today's format only once an older sbx has stopped writing it.
    pub(super) fn stop_if_outdated(&self, progress: &dyn Progress) -> Result<()> {
        let is_outdated = self.run().is_some() && Changes::is_outdated(&self.changes_folder());
        if is_outdated && self.attached() == Some(0) && self.jobs()?.iter().all(|job| job.status.is_some()) {
            progress.notice(&format!("stopping {}, which an older sbx started", self.name));
            self.stop(super::Urgency::Gently)?;
        }
        Ok(())
    }

    pub(super) fn served(&self, spec: &Spec) -> Result<Vec<Share>> {
        let mut shares = spec.direct_shares();
        if spec.clone.as_ref().is_some_and(|cloning| cloning.address().is_none()) {
            shares.push(Share {
                host: self.source().canonicalize()?.to_string_lossy().into(),
                target: SOURCE.into(),
                read_only: true,
            });
        }
        Ok(shares)
    }
}

impl Environment<'_> {
    /// Notes what git says of the folders that `spec` has and `old` had not, before a guest can have a say in it.
    pub(super) fn look_at_shares(&self, spec: &mut Spec, old: Option<&Spec>) {
        // A program could have one guest write the index, and then ask for another.
        if spec.is_for_a_program() {
            return;
        }
        let is_new = |share: &Share| old.is_none_or(|old| old.workspaces.iter().all(|known| known.host != share.host));
        for share in spec.direct_shares().iter().filter(|share| is_new(share)) {
            // Naming a file is asking for it to be seen.
            let shown = clone::tracked_files(Path::new(&share.host)).chain([share.host.clone().into()]);
            spec.guard.tracked.extend(shown.filter(|path| Rules::has_masked_name(path)).map(Key));
        }
        match (spec.workspaces.first().filter(|_| spec.clone.is_none()), &mut spec.outer_git) {
            (Some(first), _) if is_new(first) => spec.outer_git = self.outer_git(first, &spec.workspaces),
            (Some(first), Some(outer)) => outer.share.read_only = first.read_only,
            _ => {}
        }
    }

    fn outer_git(&self, first: &Share, all: &[Share]) -> Option<OuterGit> {
        let folder = Path::new(&first.host);
        let repository = Repository::around(folder).ok()?.filter(|_| first.target == first.host)?;
        let [own_folder, common] = repository
            .git_folders()
            .ok()
            .filter(|[_, common]| all.iter().all(|share| !common.starts_with(&share.host)))?;
        // A folder that merely lies beneath some repository, such as one of dotfiles, is not part of it.
        (repository.top == folder || clone::tracked_files(folder).next().is_some()).then_some(())?;
        let share =
            Share { host: common.to_str()?.into(), target: common.to_str()?.into(), read_only: first.read_only };
        let is_allowed = share
            .check(&self.home)
            .and(Share { host: repository.top.to_str()?.into(), ..share.clone() }.check(&self.home))
            .is_ok();
        if !is_allowed || !repository.is_rightful() {
            self.progress.notice(&format!(
                "git will not work in the guest, since {} is not shared; add that path to share it",
                share.host
            ));
            return None;
        }
        self.progress
            .notice(&format!("also sharing {}, so that git works; the guest can read all of its history", share.host));
        Some(OuterGit { share, top: repository.top, own_folder })
    }

    fn refresh_siblings(&self, sandbox: &Sandbox, siblings: Siblings) -> Result<()> {
        let printed = sandbox.capture_exec(siblings.refresh, std::io::empty(), MAX_TEXT);
        match printed.and_then(|output| Ok(output.metadata()?.len())) {
            Ok(0) => {}
            Ok(_) => self.progress.notice(&format!(
                "edits outside the shared folder never reached you, and were set aside: `sbx cp {}:{SET_ASIDE} .`",
                sandbox.name
            )),
            Err(error) if error.is::<super::Unreachable>() => return Err(error),
            Err(error) => self.progress.notice(&format!(
                "git in the guest will take the rest of the repository for deleted: {}",
                causes(&error)
            )),
        }
        Ok(())
    }

    /// Starts a new run, unless a command is still at work, and says what the guest does not see.
    pub(super) fn begin_run(&self, sandbox: &Sandbox, spec: &Spec) -> Result<()> {
        if let Some(siblings) = Siblings::of(spec) {
            self.refresh_siblings(sandbox, siblings)?;
        }
        let mut changes = sandbox.changes()?;
        let journal = &mut changes.journal;
        let mut survey = journal.rules.survey.clone();
        if std::mem::replace(&mut survey.settings.undo_limit, spec.guard.undo_limit) != spec.guard.undo_limit {
            journal.record(&Event::Survey(survey.clone().into()))?;
        }
        let status = super::block_on(async { sandbox.call(super::control::Call::BeginRun).await?.0 })?;
        let is_idle =
            status.attached == 0 && sandbox.jobs()?.iter().all(|job| job.status.is_some() || !job.manner.is_agent);
        if is_idle && !changes.is_read_only {
            let trash = self.config.trash;
            journal.begin_run(Retention { age: trash.keep, bytes: trash.max_copies.0 }, |runs| {
                let runs = some_of(runs.iter().rev().map(ToString::to_string), 5).unwrap_or_default();
                self.progress.notice(&format!(
                    "there is no room to keep the old copies of run {runs} any longer; `max_copies` under [trash] in config.toml sets that"
                ));
            })?;
        }
        let describe = |paths: Vec<&Key>, what: &str, flag: &str| {
            some_of(paths.iter().map(|path| spec.shorten(path).display().to_string()), 3)
                .map(|names| format!("{what}: {names} ({flag})"))
        };
        let guest_only = survey
            .guest_only
            .iter()
            .filter(|path| path.exists() && journal.rules.is_guest_only(&journal.folders, path, true));
        let parts = [
            describe(
                survey.masked.iter().filter(|path| !journal.ledger.shadows.contains_key(*path)).collect(),
                "hidden from the guest",
                "see --unmask",
            ),
            describe(guest_only.collect(), "the guest has its own", "see --share"),
        ];
        parts
            .into_iter()
            .flatten()
            .reduce(|first, second| format!("{first}; {second}"))
            .inspect(|line| self.progress.notice(line));
        Ok(())
    }
}
