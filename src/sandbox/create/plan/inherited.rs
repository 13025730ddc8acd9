//! Follows a project's settings into a new guest: what the project has dropped goes, and what a flag has set stays.

use super::guard;
use crate::context::Context;
use crate::create::options::GuardOptions;
use crate::model::spec::{Inherited, Spec};
use crate::project::{EffectiveProject, Needs};
use anyhow::Result;
use sbx_net::PortMapping;
use sbx_vmm::Resources;
use sbx_workspace::guard::Settings;

/// All that the project gives a sandbox now.
pub(super) fn of_project(project: &EffectiveProject, needs: &Needs) -> Result<Inherited> {
    let widening = &project.widening;
    let mut patterns = Settings::default();
    guard::apply(&guard::of_project(project), &mut patterns)?;
    let mut ports = widening.publish.clone();
    for port in needs.container.iter().flat_map(|container| &container.ports) {
        if ports.iter().all(|published| published.guest != *port) {
            ports.push(format!("{port}:{port}").parse()?);
        }
    }
    let Settings { mask, unmask, guest_only, share, .. } = patterns;
    let mounts = widening.mounts.clone();
    Ok(Inherited { mask, unmask, guest_only, share, mounts, ports, cpus: widening.cpus, memory: widening.memory })
}

/// A pattern that the user has set too is theirs from then on.
pub(super) fn disown(inherited: &mut Inherited, own: &GuardOptions) {
    for (lists, patterns) in [
        ([&mut inherited.mask, &mut inherited.unmask], [&own.mask, &own.unmask]),
        ([&mut inherited.guest_only, &mut inherited.share], [&own.guest_only, &own.share]),
    ] {
        for list in lists {
            list.retain(|pattern| patterns.into_iter().flatten().all(|own| own.trim() != pattern));
        }
    }
}

/// Replaces the `old` patterns in a pair of opposite lists with the `new`, and leaves out of those what the user has set.
fn replace_patterns(mut lists: [&mut Vec<String>; 2], old: [&Vec<String>; 2], new: [&mut Vec<String>; 2]) {
    for (list, old) in lists.iter_mut().zip(old) {
        list.retain(|pattern| !old.contains(pattern));
    }
    let own = [lists[0].clone(), lists[1].clone()].concat();
    for (list, new) in lists.into_iter().zip(new) {
        new.retain(|pattern| !own.contains(pattern));
        // A later pattern may take back an earlier one, so the user's stay last.
        list.splice(..0, new.iter().cloned());
    }
}

/// For a new guest of a sandbox that exists, once its software is chosen.
pub(crate) fn follow_project(
    ctx: &Context<'_>,
    spec: &mut Spec,
    project: &EffectiveProject,
    needs: &Needs,
) -> Result<()> {
    let old = spec.provenance.as_ref().map(|it| it.inherited.clone()).unwrap_or_default();
    let mut new = of_project(project, needs)?;
    let Settings { mask, unmask, guest_only, share, .. } = &mut spec.guard;
    replace_patterns([mask, unmask], [&old.mask, &old.unmask], [&mut new.mask, &mut new.unmask]);
    replace_patterns([guest_only, share], [&old.guest_only, &old.share], [&mut new.guest_only, &mut new.share]);

    spec.cpus = new.cpus.filter(|_| new.cpus != old.cpus).unwrap_or(spec.cpus);
    spec.memory = new.memory.filter(|_| new.memory != old.memory).unwrap_or(spec.memory);
    Resources::of_host().check_guest(spec.size())?;

    let working_folder = spec.workspaces.first().cloned();
    let is_dropped = |mount: String| old.mounts.contains(&mount) && !new.mounts.contains(&mount);
    spec.workspaces.retain(|share| Some(share) == working_folder.as_ref() || !is_dropped(share.to_string()));
    let added = Vec::from_iter(new.mounts.iter().filter(|mount| !old.mounts.contains(mount)).cloned());
    for share in sbx_workspace::parse_all(&added)? {
        if spec.workspaces.iter().all(|known| known.host != share.host) {
            share.check(&ctx.home)?;
            spec.workspaces.push(share);
        }
    }
    spec.workspaces = sbx_workspace::agree(spec.workspaces.clone())?;

    let dropped = old.ports.iter().filter(|port| !new.ports.contains(port) && !spec.is_fixed(port));
    spec.unpublish(&Vec::from_iter(dropped.copied()));
    spec.publish_or_move(&Vec::<PortMapping>::from_iter(
        new.ports.iter().filter(|it| !old.ports.contains(it)).copied(),
    ));
    publish_for_kits(spec)?;
    if let Some(provenance) = &mut spec.provenance {
        provenance.inherited = new;
    }
    Ok(())
}

pub(super) fn publish_for_kits(spec: &mut Spec) -> Result<()> {
    for port in &spec.kit()?.ports {
        spec.publish_or_move(&[port.to_string().parse()?]);
    }
    Ok(())
}
