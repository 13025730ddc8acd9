//! What a sandbox's guest is shown of the host, and the record of what it does there.

use crate::client::exec_capture::MAX_TEXT;
use crate::git::clone::SOURCE;
use crate::git::siblings::{SET_ASIDE, Siblings};
use crate::provision::git_config::{self, HostGit};
use crate::{Environment, Sandbox, Spec};
use anyhow::Result;
use sbx_base::error::{causes, hinted};
use sbx_base::progress::Progress;
use sbx_base::text::some_of;
use sbx_workspace::changes::{Changes, Event, Journal, Retention, ShadowKind};
use sbx_workspace::clone::{self, Repository};
use sbx_workspace::guard::{Outside, Settings};
use sbx_workspace::mask::Visibility;
use sbx_workspace::{Key, Share};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

/// Of the hidden files, so many are named at the start. `sbx inspect` has them all.
const MAX_NAMED: usize = 8;

/// The repository of a working folder that does not hold its own git folder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OuterGit {
    /// The git folder that holds the history, which is shared too.
    pub share: Share,
    pub top: PathBuf,
    pub(crate) own_folder: PathBuf,
}

impl Spec {
    pub(crate) fn guard_settings(&self) -> Settings {
        Settings { hides_committed: self.is_for_a_program(), ..self.guard.clone() }
    }

    /// The user's folders that the guest sees. The one that is cloned is not among them.
    pub fn direct_shares(&self) -> Vec<Share> {
        let cloned = usize::from(self.clone.as_ref().is_some_and(|cloning| cloning.address().is_none()));
        self.workspaces.iter().skip(cloned).chain(self.outer_git.iter().map(|outer| &outer.share)).cloned().collect()
    }
}

impl Sandbox {
    pub(crate) fn changes_folder(&self) -> PathBuf {
        self.folder.join("changes")
    }

    pub fn changes(&self) -> Result<Changes> {
        Changes::open(&self.changes_folder(), self.written_folders(&self.spec()?)?, || self.run().is_some())
    }

    /// The files that were kept from its guest, in whole or in part, when it last looked.
    pub fn hidden_files(&self) -> Result<Vec<String>> {
        let (spec, changes) = (self.spec()?, self.changes()?);
        Ok(changes.journal.rules.survey.masked.iter().map(|path| spec.shorten(path).display().to_string()).collect())
    }

    /// The same as [`Self::changes`], for a command that changes the user's folder.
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
    pub(crate) fn stop_if_outdated(&self, progress: &dyn Progress) -> Result<()> {
        let is_outdated = self.run().is_some() && Changes::is_outdated(&self.changes_folder());
        if is_outdated && self.attached() == Some(0) && self.jobs()?.iter().all(|job| job.status.is_some()) {
            progress.notice(&format!("stopping {}, which an older sbx started", self.name));
            self.stop(crate::StopMode::Graceful)?;
        }
        Ok(())
    }

    pub(crate) fn served(&self, spec: &Spec) -> Result<Vec<Share>> {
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
    /// Notes the repository around a working folder that `spec` has and `old` had not, before a guest can have a say in it.
    pub(crate) fn look_at_shares(&self, spec: &mut Spec, old: Option<&Spec>) {
        // A program gets no more than it was offered.
        if spec.is_for_a_program() {
            return;
        }
        let is_new = |share: &Share| old.is_none_or(|old| old.workspaces.iter().all(|known| known.host != share.host));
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
            Err(error) if error.is::<crate::Unreachable>() => return Err(error),
            Err(error) => self.progress.notice(&format!(
                "git in the guest will take the rest of the repository for deleted: {}",
                causes(&error)
            )),
        }
        Ok(())
    }

    pub(crate) fn retention(&self) -> Retention {
        Retention { age: self.config.trash.keep, bytes: self.config.trash.max_copies.0 }
    }

    /// Starts a new run, unless a command is still at work, and says what the guest does not see.
    pub(crate) fn begin_run(&self, sandbox: &Sandbox, spec: &Spec) -> Result<()> {
        if let Some(siblings) = Siblings::of(spec) {
            self.refresh_siblings(sandbox, siblings)?;
        }
        let mut changes = sandbox.changes()?;
        let journal = &mut changes.journal;
        let mut survey = journal.rules.survey.clone();
        if std::mem::replace(&mut survey.settings.undo_limit, spec.guard.undo_limit) != spec.guard.undo_limit {
            journal.record(&Event::Survey(survey.clone().into()))?;
        }
        let status = crate::block_on(async { sandbox.call(crate::rpc::Call::BeginRun).await?.0 })?;
        let is_idle =
            status.attached == 0 && sandbox.jobs()?.iter().all(|job| job.status.is_some() || !job.manner.is_agent);
        if is_idle && !changes.is_read_only {
            journal.begin_run(self.retention(), |runs| {
                let runs = some_of(runs.iter().rev().map(ToString::to_string), 5).unwrap_or_default();
                self.progress.notice(&format!(
                    "there is no room to keep the old copies of run {runs} any longer; `max_copies` under [trash] in config.toml sets that"
                ));
            })?;
        }
        if let Some((trigger, command)) = survey.unfollowed.as_ref().filter(|_| journal.ledger.run == 1) {
            self.progress.notice(&format!(
                "{} runs `{command}`, and with it code that the agent can change; sbx does not hold that code",
                spec.shorten(trigger).display()
            ));
        }
        self.say_what_is_hidden(spec, journal);
        Ok(())
    }

    fn say_what_is_hidden(&self, spec: &Spec, journal: &Journal) {
        let survey = &journal.rules.survey;
        let names = |paths: Vec<&Key>, most: usize| {
            some_of(paths.iter().map(|path| spec.shorten(path).display().to_string()), most)
        };
        let is_covered =
            |path: &&Key| journal.ledger.shadows.get(*path).is_some_and(|shadow| shadow.kind != ShadowKind::View);
        let concealed =
            survey.masked.iter().filter(|path| !is_covered(path)).map(|path| (path, journal.visibility(path)));
        let concealed =
            concealed.filter(|(path, visibility)| *visibility != Visibility::Shown && path.symlink_metadata().is_ok());
        let (hidden, replaced): (Vec<_>, Vec<_>) =
            concealed.partition(|(_, visibility)| *visibility == Visibility::Hidden);
        let [hidden, replaced] =
            [hidden, replaced].map(|all| names(all.into_iter().map(|(path, _)| path).collect(), MAX_NAMED));
        let guest_only = survey
            .guest_only
            .iter()
            .filter(|path| path.exists() && journal.rules.is_guest_only(&journal.folders, path, true));
        let parts = [
            hidden.map(|names| format!("hidden from the guest: {names} (see --unmask)")),
            replaced.map(|names| format!("shown without their secrets: {names}")),
            names(guest_only.collect(), 3).map(|names| format!("the guest has its own: {names} (see --share)")),
        ];
        let line = Vec::from_iter(parts.into_iter().flatten()).join("; ");
        if !line.is_empty() {
            self.progress.notice(&line);
        }
        if let Some(names) = names(survey.packed.iter().collect(), MAX_NAMED) {
            self.progress.notice(&format!(
                "git has packed a copy of {names}, which the guest can read; --clone leaves that out, or drop the stash \
                 or commit that has it and run `git reflog expire --expire-unreachable=now --all; git gc --prune=now`"
            ));
        }
    }

    /// What bears on these shares from outside them.
    pub(crate) fn outside(&self, git: &HostGit, shares: &[Share]) -> Outside {
        let roots =
            Vec::from_iter(shares.iter().map(|share| Path::new(&share.host)).map(|root| (root, git.ignored_in(root))));
        let mut outside = Outside::gather(&self.home, git_config::configs(), &roots);
        // In the ledger, whatever starts with a slash is a path of the host's.
        outside.ignore_files = git
            .ignore_files()
            .into_iter()
            .map(|(path, text)| (path.trim_start_matches('/').into(), format!("\n{text}")))
            .collect();
        outside
    }
}
