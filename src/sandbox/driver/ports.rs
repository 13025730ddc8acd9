//! Changes which of a sandbox's ports are published.

use super::start::start;
use crate::context::Context;
use crate::model::disk;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::store::Store;
use crate::{access, client};
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::versioned_file::Format;
use sbx_net::PortMapping;

/// Each port as it was asked for, and as it is bound, if it is.
pub fn published_ports(sandbox: &Sandbox) -> Result<Vec<(PortMapping, PortMapping)>> {
    match client::status(sandbox) {
        Some(status) => Ok(status.ports),
        None => Ok(sandbox.spec()?.ports.into_iter().map(|port| (port, port)).collect()),
    }
}

/// Adds ports that the user has typed. It fails for one that is taken, so that none is stored that would keep the
/// sandbox from starting.
pub(crate) fn claim(store: &Store, spec: &mut Spec, ports: &[PortMapping]) -> Result<()> {
    let known = spec.fixed_ports();
    for port in ports {
        spec.publish(*port)?;
    }
    for port in ports.iter().filter(|port| !known.contains(port)) {
        let Err(error) = port.bind(&spec.ports) else { continue };
        let holder = holder_of(&store.list()?, port);
        let is_open_already = |(sandbox, bound): &(Sandbox, PortMapping)| {
            bound == port && sandbox.spec().is_ok_and(|it| it.id == spec.id)
        };
        if !holder.as_ref().is_some_and(is_open_already) {
            return Err(unavailable(port, &error, holder));
        }
    }
    Ok(())
}

/// Fails if a sandbox that is about to start cannot have one of its fixed ports.
pub(crate) fn check_free(store: &Store, sandbox: &Sandbox, spec: &Spec) -> Result<()> {
    for port in &spec.fixed_ports() {
        if let Err(error) = port.bind(&spec.ports) {
            let mut others = store.list()?;
            others.retain(|other| other.name != sandbox.name);
            return Err(unavailable(port, &error, holder_of(&others, port)));
        }
    }
    Ok(())
}

/// The running sandbox that listens on this host port, and its mapping.
fn holder_of(sandboxes: &[Sandbox], port: &PortMapping) -> Option<(Sandbox, PortMapping)> {
    let publishing = sandboxes.iter().filter(|sandbox| sandbox.spec().is_ok_and(|spec| !spec.ports.is_empty()));
    let mut open = publishing.flat_map(|sandbox| {
        client::status(sandbox).into_iter().flat_map(|status| status.ports).map(|(_, bound)| (sandbox.clone(), bound))
    });
    open.find(|(_, bound)| bound.host.port() == port.host.port())
}

fn unavailable(port: &PortMapping, error: &std::io::Error, holder: Option<(Sandbox, PortMapping)>) -> anyhow::Error {
    let instead = format!("another port, or just {} to get a free one", port.guest);
    match holder {
        Some((Sandbox { name, .. }, bound)) => hinted(
            format!("cannot listen on {}: the sandbox {name} has that port", port.host),
            format!("{instead}; or `sbx port unpublish {name} {bound}`"),
        ),
        None => hinted(
            format!("cannot listen on {}: {error}", port.host),
            format!("{instead}; `sbx port unpublish` drops a stored one"),
        ),
    }
}

fn change_ports(ctx: &Context<'_>, sandbox: &Sandbox, change: impl FnOnce(&mut Spec) -> Result<()>) -> Result<()> {
    let locked = ctx.store.lock()?;
    let mut spec = sandbox.spec()?;
    change(&mut spec)?;
    access::check_org_policy(
        ctx,
        Some(&sandbox.name),
        &spec,
        disk::size(sandbox),
        sandbox.run().map(|run| run.backend),
    )?;
    spec.save(&sandbox.spec_path())?;
    ctx.store.note(&sandbox.name, Event::new(Kind::Lifecycle, "change").with("settings", spec.settings()));
    drop(locked);
    if sandbox.is_running() { start(ctx, sandbox) } else { Ok(()) }
}

pub fn publish(ctx: &Context<'_>, sandbox: &Sandbox, ports: &[PortMapping]) -> Result<()> {
    change_ports(ctx, sandbox, |spec| claim(&ctx.store, spec, ports))
}

/// Publishes a guest's port on the same port of the host, or on a free one whenever that is taken.
pub fn publish_same_port(ctx: &Context<'_>, sandbox: &Sandbox, port: u16) -> Result<()> {
    let mapping = format!("{port}:{port}").parse()?;
    change_ports(ctx, sandbox, |spec| {
        spec.publish_or_move(&[mapping]);
        Ok(())
    })
}

pub fn unpublish(ctx: &Context<'_>, sandbox: &Sandbox, ports: &[PortMapping]) -> Result<()> {
    let open = published_ports(sandbox)?;
    change_ports(ctx, sandbox, |spec| {
        for port in ports {
            let named = Vec::from_iter(
                open.iter().filter(|(asked, bound)| port.names(asked) || port.names(bound)).map(|(asked, _)| *asked),
            );
            if named.is_empty() {
                return Err(hinted(
                    format!("{} does not publish port {} like that", sandbox.name, port.guest),
                    format!("sbx port ls {}", sandbox.name),
                ));
            }
            spec.unpublish(&named);
        }
        Ok(())
    })
}
