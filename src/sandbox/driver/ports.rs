//! Changes which of a sandbox's ports are published.

use super::start::start;
use crate::context::Context;
use crate::model::disk;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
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
    change_ports(ctx, sandbox, |spec| spec.publish(ports))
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
            spec.ports.retain(|known| !named.contains(known));
        }
        Ok(())
    })
}
