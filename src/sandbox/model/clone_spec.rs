//! What `--clone` has cloned, as `sandbox.json` records it.

use anyhow::{Context as _, Result};
use sbx_base::error::hinted;
use sbx_base::home::Home;
use sbx_net::Destination;
use sbx_packages::registries::seen_from_guest;
use sbx_policy::{Effect, Entry, Target};
use sbx_protocol::AGENT_HOME;
use sbx_workspace::Share;
use sbx_workspace::clone::{Repository, RepositoryUrl};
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
    Network(RepositoryUrl),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    /// Its top on the host, and in the guest.
    pub host: PathBuf,
    pub guest: String,
    pub start: Option<String>,
}

pub(crate) fn text(path: &Path) -> String {
    path.components().as_path().to_string_lossy().into_owned()
}

impl Cloning {
    pub fn of_address(address: RepositoryUrl, wanted: Option<String>) -> Result<Self> {
        if wanted.as_ref().is_some_and(|wanted| wanted.starts_with('-') || address.request.is_some()) {
            return Err(hinted(
                "that --ref cannot be used with this URL",
                "a branch, tag or commit; a pull request needs none",
            ));
        }
        let top = format!("{AGENT_HOME}/{}", address.project());
        Ok(Self { origin: Origin::Network(address), wanted, include_changes: false, working_folder: top.clone(), top })
    }

    pub fn of_folder(folder: &Share, wanted: Option<String>, include_changes: bool, home: &Home) -> Result<Self> {
        let outside = || {
            hinted(
                format!("a clone needs a git repository, and {} is not in one", folder.host),
                "`git init` there, or leave out --clone or --new",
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

    pub fn address(&self) -> Option<&RepositoryUrl> {
        if let Origin::Network(address) = &self.origin { Some(address) } else { None }
    }

    /// What it takes to fetch from that one repository, and not to push to it.
    pub fn rules(&self) -> Result<Vec<Entry>> {
        let Some(url) = self.address().map(|address| seen_from_guest(&address.url)) else { return Ok(Vec::new()) };
        let host = Target::Pattern(Destination::of_url(&url).context("the URL has no usable host")?.into());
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
}
