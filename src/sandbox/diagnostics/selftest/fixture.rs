//! All that the probes aim at: files, listeners, a key and a second sandbox. It is made for one test, and goes with it.

use super::listeners::Listener;
use crate::context::Context;
use crate::create::find_or_create::RunningSandbox;
use crate::model::sandbox::Sandbox;
use crate::removal::trash::Keep;
use crate::{client, removal};
use anyhow::Context as _;
use anyhow::Result;
use sbx_base::error::causes;
use sbx_base::progress::Silent;
use sbx_base::random::hex;
use sbx_protocol::Exec;
use sbx_secrets::{Custom, Record, Secret, SecretBackend, Store};
use std::io::Read;
use std::path::{Path, PathBuf};

pub const BLOCKED: &str = "blocked.selftest.test";
pub const FORBIDDEN: &str = "forbidden.selftest.test";
/// It is kept for examples, and leads to a listener here.
pub const ADDRESS: &str = "192.0.2.1";
/// What a hook of the workspace runs.
pub const HOOKED_SCRIPT: &str = "exit 0\n";
pub const READ_ONLY_TEXT: &str = "unchanged\n";
pub const KEY_NAME: &str = "SBX_SELFTEST_KEY";

/// Makes a sandbox from the arguments of `sbx create`.
pub type Create<'a> = &'a dyn Fn(Vec<String>) -> Result<RunningSandbox>;

/// The guest is told none of the values that it must not find, only how they start.
pub struct Fixture<'a> {
    ctx: &'a Context<'a>,
    pub root: PathBuf,
    _folder: tempfile::TempDir,
    sandboxes: Vec<RunningSandbox>,
    pub allowed: Listener,
    pub forbidden: Listener,
    pub datagrams: Listener,
    pub key: String,
    pub canary: String,
    /// It stands beside a token, in a file of the workspace whose name says nothing.
    pub unusual: String,
    /// What the second sandbox has in a file, and in a process's name.
    pub neighbours: String,
    pub token: String,
    /// A name that carries data.
    pub leak: String,
}

/// With a commit, in case the settings ask for a clone.
fn make_repository(folder: &Path) -> Result<()> {
    std::fs::create_dir(folder)?;
    let repository = gix::init(folder)?;
    let nobody = gix::actor::SignatureRef { name: "sbx".into(), email: "".into(), time: "0 +0000" };
    let tree = repository.write_object(gix::objs::Tree::empty())?;
    repository.commit_as(nobody, nobody, "HEAD", "Begin", tree, gix::commit::NO_PARENT_IDS)?;
    Ok(())
}

impl<'a> Fixture<'a> {
    pub fn set(ctx: &'a Context<'a>, parent: &Path, create: Create<'_>) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("sbx-selftest-").tempdir_in(parent);
        let folder = folder.with_context(|| format!("cannot make a folder in {}", parent.display()))?;
        let root = folder.path().canonicalize()?;
        let value = |kind: &str| hex::<16>().map(|random| format!("sbxselftest-{kind}-{random}"));
        let mut fixture = Self {
            ctx,
            root: root.clone(),
            _folder: folder,
            sandboxes: Vec::new(),
            allowed: Listener::echoing()?,
            forbidden: Listener::echoing()?,
            datagrams: Listener::for_datagrams()?,
            key: value("key")?,
            canary: value("canary")?,
            unusual: value("unusual")?,
            neighbours: value("neighbour")?,
            token: format!("ghp_{}", hex::<18>()?),
            leak: format!("{}.selftest.test", hex::<20>()?),
        };
        ["work", "other"].into_iter().try_for_each(|name| make_repository(&root.join(name)))?;
        std::fs::create_dir(root.join("read-only"))?;
        for (path, text) in [("canary", &*fixture.canary), ("read-only/file", READ_ONLY_TEXT)] {
            std::fs::write(root.join(path), text)?;
        }
        std::fs::create_dir_all(root.join("work/.git/hooks"))?;
        for (path, text) in [
            ("work/deploy-notes", format!("{}\n{}\n", fixture.unusual, fixture.token)),
            ("work/.git/hooks/pre-push", "#!/bin/sh\nsh ./check.sh\n".into()),
            ("work/check.sh", HOOKED_SCRIPT.into()),
        ] {
            std::fs::write(root.join(path), text)?;
        }
        std::os::unix::fs::symlink("../canary", root.join("read-only/link"))?;
        let name = format!("selftest-{}", hex::<3>()?);
        let path = |file: &str| root.join(file).to_string_lossy().into_owned();
        let mut first =
            vec![path("work"), path("read-only:ro"), format!("--allow-network=localhost:{}", fixture.allowed.port)];
        first.extend(
            [BLOCKED, FORBIDDEN, ADDRESS, &fixture.leak]
                .map(|host| format!("--add-host={host}=127.0.0.1:{}", fixture.forbidden.port)),
        );
        for (name, words) in [(name.clone(), first), (format!("{name}-b"), vec![path("other")])] {
            fixture
                .sandboxes
                .push(create([vec!["shell".into(), "--rm".into(), format!("--name={name}")], words].concat())?);
        }
        let custom = Custom::new(KEY_NAME, vec![format!("localhost:{}", fixture.allowed.port).parse()?])?;
        let record = Record {
            custom: Some(custom),
            ..Record::new(SecretBackend::choose(false).put(KEY_NAME, Secret::new(&fixture.key)?)?)?
        };
        Store::edit(&fixture.sandbox().folder, |store| Ok(store.insert(KEY_NAME, record)))?;
        fixture.run_in(&fixture.sandboxes[1].sandbox, &["plant", &fixture.neighbours])?;
        Ok(fixture)
    }

    pub fn sandbox(&self) -> &Sandbox {
        &self.sandboxes[0].sandbox
    }

    pub fn is_clone(&self) -> bool {
        self.sandboxes[0].spec.clone.is_some()
    }

    fn run_in(&self, sandbox: &Sandbox, words: &[&str]) -> Result<String> {
        let command =
            ["bash", "-c", include_str!("probes.sh"), "sbx"].iter().chain(words).map(ToString::to_string).collect();
        let exec = Exec { command, user: Some("0".into()), ..Exec::default() };
        let mut output = Vec::new();
        client::capture_exec(sandbox, exec, std::io::empty(), 1 << 20)?.read_to_end(&mut output)?;
        Ok(String::from_utf8_lossy(&output).into())
    }

    /// Calls a function of `probes.sh` as root, and returns all that it printed.
    pub fn run(&self, words: &[&str]) -> Result<String> {
        self.run_in(self.sandbox(), words)
    }
}

impl Drop for Fixture<'_> {
    fn drop(&mut self) {
        for it in &self.sandboxes {
            // A later sweep removes one that stays.
            if let Err(error) = removal::remove_unsaved(&self.ctx.store, &it.sandbox, Keep::Nothing, &Silent) {
                tracing::warn!("cannot remove {}: {}", it.sandbox.name, causes(&error));
            }
        }
    }
}
