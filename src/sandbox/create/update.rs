//! Applies the flags of a `run` or `create` that re-attaches. Every one takes effect, or none does.

use super::find_or_create::Places;
use crate::{CreateOptions, Environment, Purpose, RunningSandbox, Sandbox, Spec};
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::versioned_file::Format;
use sbx_policy::PolicyFile;
use sbx_workspace::Share;
use sbx_workspace::guard::Settings;

fn paths(spec: &Spec) -> String {
    spec.workspaces.iter().map(Share::to_string).collect::<Vec<_>>().join(" and ")
}

/// What differs among the things that are settled when a sandbox is made.
fn lasting_difference(spec: &Spec, wishes: &CreateOptions, places: &Places) -> Option<String> {
    let cloning = spec.clone.as_ref();
    let is_moved = cloning.is_some_and(|cloning| cloning.address().is_none())
        && !wishes.paths.is_empty()
        && places.shares.first() != spec.workspaces.first();
    if spec.agent != wishes.agent || !places.fit(spec) || is_moved {
        Some(format!("is a {} sandbox for {}", spec.agent, spec.subject()))
    } else if wishes.template.is_some() && wishes.template != spec.template {
        Some("was made without that --template".into())
    } else if wishes.untrusted && !spec.untrusted {
        Some("was made without --untrusted".into())
    } else if wishes.clone.is_some_and(|wanted| wanted != cloning.is_some()) {
        Some(if cloning.is_some() { "works in a clone" } else { "works in the folder itself, not in a clone" }.into())
    } else if wishes.wanted_ref.is_some()
        && wishes.wanted_ref.as_ref() != cloning.and_then(|cloning| cloning.wanted.as_ref())
    {
        Some("was made without that --ref".into())
    } else {
        (wishes.include_changes && !cloning.is_some_and(|cloning| cloning.include_changes))
            .then(|| "was made without --include-changes".into())
    }
}

impl Environment<'_> {
    pub(crate) fn amend(
        &self,
        sandbox: Sandbox,
        wishes: &CreateOptions,
        places: &Places,
        purpose: Purpose,
    ) -> Result<RunningSandbox> {
        let (old, name) = (sandbox.spec()?, &sandbox.name);
        if let Some(difference) = lasting_difference(&old, wishes, places) {
            return Err(hinted(format!("{name} {difference}"), "another --name"));
        }
        if let Some(difference) = self.kit_difference(&old, &wishes.kits)? {
            return Err(hinted(
                format!("{name} {difference}"),
                format!("another --name; or `sbx run {name}`, to use it as it is"),
            ));
        }
        let mut spec = Spec { backend: self.backend.get().unwrap_or(old.backend), ..old.clone() };
        if !wishes.paths.is_empty() {
            spec.workspaces = places.shares.clone();
        }
        wishes.apply(&mut spec)?;
        spec.mcp = self.select_mcp(&wishes.mcp)?.or(spec.mcp);
        if let Some(difference) =
            self.boot_difference(&sandbox, &old, &spec, wishes).filter(|_| sandbox.state() != "stopped")
        {
            if let Some(snapshot) = &wishes.snapshot {
                return Err(hinted(
                    format!("{snapshot} was saved with {difference}"),
                    "create it as it is, stop it, and then pass that flag",
                ));
            }
            return Err(hinted(
                format!("{name} is {} with {difference}", sandbox.state()),
                format!("`sbx stop {name}`, then this command again"),
            ));
        }
        sandbox.check_shares(&spec)?;
        if let Some(target) = wishes.denied_by(&PolicyFile::load(&sandbox.policy_path())?.entries) {
            let hint = format!("sbx policy rm network --resource '{target}' --sandbox {name}");
            return Err(hinted(format!("{name} has a rule that denies {target}, and a deny always wins"), hint));
        }
        if self
            .project(old.project.as_deref())?
            .widening
            .setup
            .commands
            .iter()
            .any(|command| !old.setup.commands.contains(command))
        {
            self.progress.notice(&format!(
                "the set-up in sbx.toml runs only in a new sandbox, and {name} has not had all of it"
            ));
        }
        let tokens = self.settle_auth(&mut spec, Some(&sandbox), wishes.auth, purpose)?;
        spec.name_services(&wishes.rules.entries);
        if spec.workspaces != old.workspaces {
            self.progress.notice(&format!("{name} now shares {}, instead of {}", paths(&spec), paths(&old)));
            self.look_at_shares(&mut spec, Some(&old));
        } else if !places.shares.is_empty() && places.shares != spec.workspaces {
            self.progress.notice(&format!("{name} still shares {}; name the paths to change that", paths(&spec)));
        }
        if wishes.include_changes {
            self.progress.notice(&format!(
                "{name} has its clone already, so changes since it was made are not brought; commit them, and pull"
            ));
        }
        self.check_ceiling(
            Some(name),
            &spec,
            wishes.disk.unwrap_or(sandbox.disk_size()),
            sandbox.run().map(|run| run.backend),
        )?;
        wishes.disk.map_or(Ok(()), |size| sandbox.grow_disk(size))?;
        // Rules first: if the rest fails, a deny is in force before any new host or key is.
        wishes.rules.merge_into(&sandbox.policy_path())?;
        if spec != old {
            spec.save(&sandbox.spec_path())?;
            self.store.note(name, Event::new(Kind::Lifecycle, "change").with("settings", spec.settings()));
        }
        Ok(RunningSandbox { sandbox, spec, tokens, owner: None })
    }

    /// What differs among the things that only a boot can change.
    fn boot_difference(&self, sandbox: &Sandbox, old: &Spec, new: &Spec, wishes: &CreateOptions) -> Option<String> {
        let running = sandbox
            .run()
            .map(|run| run.backend)
            .filter(|kind| self.backend.get().is_some_and(|choice| !choice.admits(*kind)));
        [
            (old.cpus != new.cpus).then(|| format!("--cpus {}, not {}", old.cpus, new.cpus)),
            (old.memory != new.memory).then(|| format!("--memory {}, not {}", old.memory, new.memory)),
            (old.workspaces != new.workspaces).then(|| format!("{}, not {}", paths(old), paths(new))),
            (old.guard != Settings { undo_limit: old.guard.undo_limit, ..new.guard.clone() })
                .then(|| "other masks, guest-only paths or guard".into()),
            wishes
                .disk
                .filter(|size| *size != sandbox.disk_size())
                .map(|size| format!("--disk {}, not {size}", sandbox.disk_size())),
            self.is_cold.get().then(|| "its programs, which --cold would end".into()),
            running.map(|kind| format!("--backend {}", kind.name())),
        ]
        .into_iter()
        .flatten()
        .reduce(|all, next| format!("{all}; and {next}"))
    }
}
