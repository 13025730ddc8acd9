//! Which ports a sandbox publishes. A fixed one has its host port or is an error; any other makes do with a free one.

use super::spec::Spec;
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_net::PortMapping;

impl Spec {
    pub(crate) fn is_fixed(&self, port: &PortMapping) -> bool {
        port.host.port() != 0 && self.ports.contains(port) && !self.movable_ports.contains(port)
    }

    pub(crate) fn fixed_ports(&self) -> Vec<PortMapping> {
        self.ports.iter().copied().filter(|port| self.is_fixed(port)).collect()
    }

    /// For a port that the user has typed. It does not check that the host's port is free.
    pub(crate) fn publish(&mut self, port: PortMapping) -> Result<()> {
        if let Some(other) = self.fixed_ports().iter().find(|known| known.host == port.host && **known != port) {
            let problem = format!("{} already leads to port {}", port.host, other.guest);
            return Err(hinted(problem, "another port, or `sbx port unpublish`"));
        }
        self.movable_ports.retain(|known| *known != port);
        if !self.ports.contains(&port) {
            self.ports.push(port);
        }
        Ok(())
    }

    /// For ports from a file, which many sandboxes may share. One that names no host port is left out if its guest
    /// port is published already.
    pub(crate) fn publish_or_move(&mut self, ports: &[PortMapping]) {
        for port in ports {
            if !self.ports.iter().any(|known| port.names(known)) {
                self.ports.push(*port);
                if port.host.port() != 0 {
                    self.movable_ports.push(*port);
                }
            }
        }
    }

    pub(crate) fn unpublish(&mut self, ports: &[PortMapping]) {
        self.ports.retain(|known| !ports.contains(known));
        self.movable_ports.retain(|known| !ports.contains(known));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stored_formats::fixture_sandbox;

    fn ports<const N: usize>(typed: [&str; N]) -> [PortMapping; N] {
        typed.map(|port| port.parse().unwrap())
    }

    fn spec() -> Spec {
        Spec { ports: Vec::new(), ..fixture_sandbox(&sbx_testing::Fixtures::new(), "demo").spec().unwrap() }
    }

    #[test]
    fn only_a_typed_host_port_is_fixed() {
        let mut spec = spec();
        spec.publish("1:10".parse().unwrap()).unwrap();
        spec.publish_or_move(&ports(["1:10", "1:20", "3:30", "30", "40"]));
        assert_eq!(spec.ports, ports(["1:10", "1:20", "3:30", "40"]));
        assert_eq!(spec.fixed_ports(), ports(["1:10"]));
    }

    #[test]
    fn typing_a_files_port_fixes_it() {
        let mut spec = spec();
        spec.publish_or_move(&ports(["1:10"]));
        spec.publish("1:10".parse().unwrap()).unwrap();
        assert_eq!(spec.fixed_ports(), ports(["1:10"]));
        assert!(spec.publish("1:20".parse().unwrap()).is_err());
    }
}
