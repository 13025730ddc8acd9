//! Clone mode: what is cloned, and how it gets into the guest.

use crate::{Environment, Sandbox, Spec};
use anyhow::{Context, Result};
use sbx_base::error::{Hinted, causes, hinted, with_hint};
use sbx_base::home::Home;
use sbx_base::text::shell_word;
use sbx_base::versioned_file;
use sbx_net::Destination;
use sbx_packages::registries::seen_from_guest;
use sbx_policy::{Effect, Entry, Target};
use sbx_protocol::AGENT_HOME;
use sbx_workspace::Share;
use sbx_workspace::clone::{Address, Repository};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

pub const SOURCE: &str = "/run/sandbox/source";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cloning {
    pub origin: Origin,
    /// `--ref`.
    pub wanted: Option<String>,
    pub include_changes: bool,
    /// The clone's top in the guest, and where commands start.
    pub top: String,
    pub working_folder: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// The repository, and then its submodules.
    Host {
        parts: Vec<Part>,
        branch: Option<String>,
    },
    Network(Address),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    /// Its top on the host, and in the guest.
    pub host: PathBuf,
    pub guest: String,
    pub start: Option<String>,
}

fn source_of(root: &Path, index: usize) -> PathBuf {
    if index == 0 { root.into() } else { root.join(format!("modules/{index}")) }
}

fn text(path: &Path) -> String {
    path.components().as_path().to_string_lossy().into_owned()
}

impl Cloning {
    pub fn of_address(address: Address, wanted: Option<String>) -> Result<Self> {
        if wanted.as_ref().is_some_and(|wanted| wanted.starts_with('-') || address.request.is_some()) {
            return Err(hinted(
                "that --ref cannot be used with this address",
                "a branch, tag or commit; a pull request needs none",
            ));
        }
        let top = format!("{AGENT_HOME}/{}", address.project());
        Ok(Self { origin: Origin::Network(address), wanted, include_changes: false, working_folder: top.clone(), top })
    }

    pub fn of_folder(folder: &Share, wanted: Option<String>, include_changes: bool, home: &Home) -> Result<Self> {
        let outside = || {
            hinted(
                format!("--clone needs a git repository, and {} is not in one", folder.host),
                "`git init` there, or leave out --clone",
            )
        };
        let repository = Repository::around(Path::new(&folder.host))?.ok_or_else(outside)?;
        Share { host: text(&repository.top), ..folder.clone() }.check(home)?;
        let top = if folder.target == folder.host { repository.top.clone() } else { folder.target.clone().into() };
        let (branch, start) = repository.starting_point(wanted.as_deref())?;
        let inner = start.as_deref().map(|commit| repository.submodules(commit)).transpose()?.unwrap_or_default();
        let all =
            [(PathBuf::new(), start)].into_iter().chain(inner.into_iter().map(|(path, commit)| (path, Some(commit))));
        let parts = all
            .map(|(path, start)| Part {
                host: text(&repository.top.join(&path)).into(),
                guest: text(&top.join(path)),
                start,
            })
            .collect();
        let working_folder = text(&top.join(Path::new(&folder.host).strip_prefix(&repository.top)?));
        Ok(Self { origin: Origin::Host { parts, branch }, wanted, include_changes, top: text(&top), working_folder })
    }

    pub fn parts(&self) -> &[Part] {
        if let Origin::Host { parts, .. } = &self.origin { parts } else { &[] }
    }

    pub fn address(&self) -> Option<&Address> {
        if let Origin::Network(address) = &self.origin { Some(address) } else { None }
    }

    /// What it takes to fetch from that one repository, and not to push to it.
    pub fn rules(&self) -> Result<Vec<Entry>> {
        let Some(url) = self.address().map(|address| seen_from_guest(&address.url)) else { return Ok(Vec::new()) };
        let host = Target::Pattern(Destination::of_url(&url).context("the address has no usable host")?.into());
        let entry = |(method, file): (&str, &str)| {
            let paths =
                ["", ".git"].map(|ending| format!("{}{ending}/{file}", url.path().trim_end_matches(".git")).parse());
            Ok(Entry {
                methods: vec![method.parse()?],
                paths: paths.into_iter().collect::<Result<_>>()?,
                private: true,
                ..Entry::new(Effect::Allow, host.clone())
            })
        };
        [("GET", "info/refs"), ("POST", "git-upload-pack")].into_iter().map(entry).collect()
    }

    /// Copies the host's newer commits to where the guest can pull them.
    pub fn export(&self, sandbox: &Sandbox) -> Result<()> {
        sandbox.check_source(&sandbox.spec()?)?;
        self.parts().iter().enumerate().try_for_each(|(index, part)| {
            Repository::open(&part.host)?.export(&source_of(&sandbox.source(), index), part.start.as_deref())
        })
    }
}

impl Sandbox {
    pub(crate) fn source(&self) -> PathBuf {
        self.folder.join("source")
    }

    /// It is there once the guest has its clone.
    pub(crate) fn cloned_mark(&self) -> PathBuf {
        self.folder.join("cloned")
    }

    pub fn remote(&self) -> String {
        format!("sandbox-{}", self.name)
    }

    /// The changes in the clone, as `git diff` gives them with these options.
    pub fn clone_changes(&self, spec: &Spec, options: &[&str]) -> Result<Vec<u8>> {
        self.git_text("changes", &spec.clone.as_ref().context("it has no clone")?.top, options)
    }
}

impl Environment<'_> {
    /// Before a start. Once the guest has its clone, it can do without the host's repository.
    pub(crate) fn update_source(&self, sandbox: &Sandbox, cloning: &Cloning) -> Result<()> {
        let _step = self.progress.wait("Copying the history");
        match cloning.export(sandbox) {
            Err(error) if sandbox.cloned_mark().exists() => {
                self.progress.notice(&format!("newer commits cannot be pulled: {}", with_hint(&error)));
                Ok(())
            }
            other => other,
        }
    }

    /// After a start. Only the first does anything.
    pub(crate) fn make_clone(&self, sandbox: &Sandbox, spec: &Spec) -> Result<()> {
        let Some(cloning) = spec.clone.as_ref().filter(|_| !sandbox.cloned_mark().exists()) else { return Ok(()) };
        let (_lock, _step) = (versioned_file::lock_folder(&sandbox.folder, || ())?, self.progress.wait("Cloning"));
        if sandbox.cloned_mark().exists() {
            return Ok(());
        }
        // No command gets into the guest before its clone is whole, so an attempt that was cut short holds no work.
        let begun = sandbox.folder.join("cloning");
        if begun.exists() {
            sandbox.git_text("from_scratch", &cloning.top, &[]).context("cannot remove an unfinished clone")?;
        }
        versioned_file::write(&begun, b"")?;
        match &cloning.origin {
            Origin::Network(address) => {
                let url = seen_from_guest(&address.url);
                let arguments = [
                    url.as_str(),
                    cloning.wanted.as_deref().unwrap_or_default(),
                    address.request.as_deref().unwrap_or_default(),
                ];
                let cloned = sandbox
                    .git_text("from_url", &cloning.top, &arguments)
                    .with_context(|| format!("cannot clone {address}"));
                cloned.hint(
                    "check the address; for a private repository, clone it here and use --clone in that folder",
                )?;
            }
            Origin::Host { parts, branch } => {
                for (index, part) in parts.iter().enumerate() {
                    self.clone_part(sandbox, cloning, index, part, branch.as_deref().filter(|_| index == 0))?;
                }
                self.link(sandbox, &parts[0])?;
            }
        }
        sandbox.flush_disk()?;
        std::fs::rename(begun, sandbox.cloned_mark())?;
        crate::machine::memory_snapshot::sync_parent(&sandbox.cloned_mark())
    }

    fn clone_part(
        &self,
        sandbox: &Sandbox,
        cloning: &Cloning,
        index: usize,
        part: &Part,
        branch: Option<&str>,
    ) -> Result<()> {
        let repository = Repository::open(&part.host)?;
        if !repository.is_rightful() {
            self.progress.notice(&format!("the history comes from {}", repository.git_folders()?[1].display()));
        }
        match repository.uncommitted()? {
            changed if changed.is_empty() || cloning.wanted.is_some() => {}
            changed if cloning.include_changes => {
                let (secret, harmless): (Vec<_>, Vec<_>) =
                    changed.into_iter().partition(|name| repository.adds_secret(name));
                sbx_base::text::some_of(secret.iter().map(|name| name.display().to_string()), 5).inspect(|names| {
                    self.progress
                        .notice(&format!("your changes to {names} are not in the clone, since they hold a secret"))
                });
                repository.export_uncommitted(&harmless, &source_of(&sandbox.source(), index))?
            }
            changed => {
                let files = sbx_base::text::count(changed.len(), "file");
                self.progress.notice(&format!(
                    "uncommitted changes to {files} in {} are not in the clone; --include-changes brings them",
                    part.host.display()
                ));
            }
        }
        let (source, remotes) = (text(&source_of(Path::new(SOURCE), index)), repository.remotes());
        let inside = cloning.working_folder.strip_prefix(&cloning.top).filter(|_| index == 0).unwrap_or_default();
        let mut arguments =
            vec![&source, branch.unwrap_or_default(), part.start.as_deref().unwrap_or_default(), inside];
        arguments.extend(remotes.iter().flat_map(|(name, url)| [name.as_str(), url]));
        sandbox
            .git_text("from_source", &part.guest, &arguments)
            .context("cannot make the clone")
            .hint("sbx doctor")
            .map(drop)
    }

    /// Git runs the command through a shell, with the address after it.
    pub(crate) fn link(&self, sandbox: &Sandbox, part: &Part) -> Result<()> {
        let quoted = |path: &Path| shell_word(path.display());
        let variables = [("SBX_HOME", &self.home.state), ("SBX_CACHE_DIR", &self.home.cache)]
            .into_iter()
            .filter(|(name, _)| std::env::var_os(name).is_some());
        let variables: String = variables.map(|(name, path)| format!("{name}={} ", quoted(path))).collect();
        let command =
            format!("{variables}\"$(command -v {} || echo sbx)\" upload-pack", quoted(&std::env::current_exe()?));
        if let Err(error) =
            Repository::open(&part.host)?.set_remote(&sandbox.remote(), Some((&text(&sandbox.folder), &command)))
        {
            self.progress.notice(&format!("`git fetch {}` will not work: {}", sandbox.remote(), causes(&error)));
        }
        Ok(())
    }
}
