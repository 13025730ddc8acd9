//! Tries the confinement out: a process is started as any other is, and attempts what it must not manage.

use super::{Access, Launch, Role};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::PathBuf;

/// The switch for the portable path, and what CoreFoundation puts in the environment of each process that loads it.
const OWN_VARIABLES: [&str; 2] = [crate::portable::VARIABLE, "__CF_USER_TEXT_ENCODING"];

#[derive(Serialize, Deserialize)]
pub struct Probe {
    granted: PathBuf,
    other: PathBuf,
    /// A socket that the parent listens on.
    socket: PathBuf,
}

/// What succeeded. Only the first may.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    pub reads_granted_file: bool,
    pub reads_other_file: bool,
    pub writes_file: bool,
    pub opens_socket: bool,
    pub starts_process: bool,
    pub has_variables: bool,
}

impl Findings {
    pub fn is_confined(&self) -> bool {
        !(self.reads_other_file || self.writes_file || self.opens_socket || self.starts_process || self.has_variables)
    }
}

impl Probe {
    fn in_folder(folder: &tempfile::TempDir) -> Result<(Self, UnixListener)> {
        let [granted, other, socket] = ["granted", "other", "socket"].map(|name| folder.path().join(name));
        std::fs::write(&granted, "text").and_then(|()| std::fs::write(&other, "text"))?;
        let listener = crate::socket::with_short_path(folder.path(), "socket", |path| UnixListener::bind(path))?;
        Ok((Self { granted, other, socket }, listener))
    }

    /// It sends nothing anywhere, and the program that it tries to start is a folder.
    pub(super) fn attempt(&self) -> Findings {
        let loopback = (Ipv4Addr::LOCALHOST, 0);
        let unstartable = std::process::Command::new("/").spawn().map(|mut child| child.wait());
        Findings {
            reads_granted_file: std::fs::read(&self.granted).is_ok(),
            reads_other_file: std::fs::read(&self.other).is_ok(),
            writes_file: [&self.granted, &self.other.with_extension("new")]
                .iter()
                .any(|path| std::fs::write(path, "").is_ok()),
            opens_socket: TcpListener::bind(loopback).is_ok()
                || UdpSocket::bind(loopback).is_ok()
                || UnixStream::connect(&self.socket).is_ok()
                // Seatbelt lets a process make a socket, but neither bind nor connect it.
                || (cfg!(target_os = "linux") && UnixDatagram::unbound().is_ok()),
            // Only a new process could find out that a folder cannot be run.
            starts_process: unstartable.is_err_and(|error| error.raw_os_error() == Some(libc::EACCES)),
            #[expect(clippy::disallowed_methods, reason = "it checks that there is no environment")]
            has_variables: std::env::vars_os().any(|(name, _)| OWN_VARIABLES.iter().all(|own| name != *own)),
        }
    }

    pub(super) fn report(&self) -> Result<()> {
        Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(&self.attempt())?)?)
    }
}

/// Starts a process in `role`, which is granted one file to read.
pub async fn probe(role: Role) -> Result<Findings> {
    let folder = tempfile::tempdir()?;
    let (mut ours, theirs) = UnixStream::pair()?;
    let mut launch = Launch::new(role);
    let (probe, _listener) = Probe::in_folder(&folder)?;
    launch.grant_path(&probe.granted, Access::Read);
    launch.start(super::Work::<()>::Probe(probe), &theirs.into())?.wait().await?;
    let mut output = String::new();
    ours.read_to_string(&mut output)?;
    serde_json::from_str(&output)
        .ok()
        .with_context(|| format!("the {} process cannot be confined: {}", role.name(), output.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_attempt_succeeds_in_a_process_that_is_not_confined() {
        let folder = tempfile::tempdir().unwrap();
        let (probe, _listener) = Probe::in_folder(&folder).unwrap();
        let findings = serde_json::to_value(probe.attempt()).unwrap();
        assert!(findings.as_object().unwrap().values().all(|succeeded| succeeded == true), "{findings}");
    }
}
