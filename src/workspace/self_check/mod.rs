//! Tries each operation of a running file server on scratch files, and compares the outcome with the host's own view.

mod client;
mod containment;
mod operations;

use crate::fuse::{InitIn, ROOT, VERSION, opcode};
use crate::share::Share;
use anyhow::{Context, Result, ensure};
use client::Client;
use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use zerocopy::IntoBytes;

/// A writable share, a read-only one, and a folder beside them that no request may reach.
pub struct Scratch {
    writable: PathBuf,
    read_only: PathBuf,
    outside: PathBuf,
}

/// One check's folder in the writable share.
struct Trial<'a, S> {
    client: &'a mut Client<S>,
    scratch: &'a Scratch,
    node: u64,
    path: PathBuf,
}

type Check<S> = (&'static str, fn(&mut Trial<'_, S>) -> Result<()>);

impl Scratch {
    pub fn create(folder: &Path) -> Result<Self> {
        let folder = folder.canonicalize()?;
        let [writable, read_only, outside] = ["writable", "read-only", "outside"].map(|name| folder.join(name));
        [&writable, &read_only, &outside].into_iter().try_for_each(fs::create_dir)?;
        Ok(Self { writable, read_only, outside })
    }

    /// What the server must be started with.
    pub fn shares(&self) -> [Share; 2] {
        [(&self.writable, false), (&self.read_only, true)].map(|(path, read_only)| {
            let host = path.to_string_lossy().into_owned();
            Share { target: host.clone(), host, read_only }
        })
    }

    /// The error names the first operation that goes wrong. `server` takes plain FUSE messages.
    pub fn check_operations(&self, server: impl Read + Write) -> Result<()> {
        self.run(server, &operations::all())
    }

    /// The error names the first way out of a share that is open.
    pub fn check_containment(&self, server: impl Read + Write) -> Result<()> {
        self.run(server, &containment::all())
    }

    fn run<S: Read + Write>(&self, server: S, checks: &[Check<S>]) -> Result<()> {
        let client = &mut Client(server);
        let offer = InitIn { major: VERSION.0, minor: VERSION.1, ..InitIn::default() };
        client.ask(opcode::INIT, ROOT, &[offer.as_bytes()]).context("the server does not start")?;
        for (name, check) in checks {
            let mut attempt = || {
                let path = self.writable.join(name);
                fs::create_dir(&path)?;
                let share = client.look_up(ROOT, "0")?.node;
                let node = client.look_up(share, name)?.node;
                check(&mut Trial { client, scratch: self, node, path })
            };
            attempt().context(*name)?;
        }
        Ok(())
    }
}

impl<S: Read + Write> Trial<'_, S> {
    /// Makes a file on the host, and returns its node.
    fn file(&mut self, name: &str, content: &str) -> Result<u64> {
        fs::write(self.path.join(name), content)?;
        Ok(self.client.look_up(self.node, name)?.node)
    }

    fn expect_content(&self, name: &str, wanted: &str) -> Result<()> {
        expect(&*String::from_utf8_lossy(&fs::read(self.path.join(name))?), wanted)
    }
}

fn expect<T: PartialEq + std::fmt::Debug>(found: T, wanted: T) -> Result<()> {
    ensure!(found == wanted, "it gave {found:?}, and not {wanted:?}");
    Ok(())
}

#[cfg(test)]
mod tests;
