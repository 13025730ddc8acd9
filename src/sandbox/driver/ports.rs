//! Changes which of a sandbox's ports are published.

use crate::{Environment, Sandbox, Spec};
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::versioned_file::Format;
use sbx_net::PortMapping;

impl Spec {
    /// Fails for a host port that is taken, so that none is stored that would keep the sandbox from starting.
    pub(crate) fn publish(&mut self, ports: &[PortMapping]) -> Result<()> {
        for port in ports {
            if let Some(other) =
                self.ports.iter().find(|known| known.host == port.host && port.host.port() != 0 && *known != port)
            {
                return Err(hinted(
                    format!("{} already leads to port {}", port.host, other.guest),
                    "another port, or `sbx port unpublish`",
                ));
            } else if !self.ports.contains(port) {
                port.bind()?;
                self.ports.push(*port);
            }
        }
        Ok(())
    }
}

impl Sandbox {
    /// Each as it was asked for, and as it is bound, if it is.
    pub fn ports(&self) -> Result<Vec<(PortMapping, PortMapping)>> {
        self.status().map_or_else(
            || Ok(self.spec()?.ports.into_iter().map(|port| (port, port)).collect()),
            |status| Ok(status.ports),
        )
    }
}

impl Environment<'_> {
    fn change_ports(&self, sandbox: &Sandbox, change: impl FnOnce(&mut Spec) -> Result<()>) -> Result<()> {
        let (locked, mut spec) = (self.store.lock()?, sandbox.spec()?);
        change(&mut spec)?;
        self.check_ceiling(Some(&sandbox.name), &spec, sandbox.disk_size(), sandbox.run().map(|run| run.backend))?;
        spec.save(&sandbox.spec_path())?;
        self.store.note(&sandbox.name, Event::new(Kind::Lifecycle, "change").with("settings", spec.settings()));
        drop(locked);
        if sandbox.is_running() { self.start(sandbox) } else { Ok(()) }
    }

    pub fn publish(&self, sandbox: &Sandbox, ports: &[PortMapping]) -> Result<()> {
        self.change_ports(sandbox, |spec| spec.publish(ports))
    }

    pub fn unpublish(&self, sandbox: &Sandbox, ports: &[PortMapping]) -> Result<()> {
        let open = sandbox.ports()?;
        self.change_ports(sandbox, |spec| {
            for port in ports {
                let named = Vec::from_iter(
                    open.iter()
                        .filter(|(asked, bound)| port.names(asked) || port.names(bound))
                        .map(|(asked, _)| *asked),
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
}
