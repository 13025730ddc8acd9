//! When a subfolder of a repository is shared, keeps a read-only copy of the other tracked files in the guest.

use crate::machine::guest_client::Guest;
use crate::model::spec::Spec;
use sbx_protocol::Exec;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

const SCRIPT: &str = include_str!("siblings.sh");
/// In the guest: where edits to the copy are moved, rather than overwritten.
pub const SET_ASIDE: &str = "/var/lib/sbx/unshared-edits";
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Siblings {
    /// Brings the copy up to date. It prints nothing, unless there are edits in [`SET_ASIDE`].
    pub refresh: Exec,
    top: PathBuf,
    shared: Vec<PathBuf>,
    index: PathBuf,
}

impl Siblings {
    /// `None` unless the guest sees only part of a worktree.
    pub fn of(spec: &Spec) -> Option<Self> {
        let outer = spec.outer_git.as_ref()?;
        let targets = || spec.workspaces.iter().map(|share| Path::new(&share.target));
        if targets().any(|target| outer.top.starts_with(target)) {
            return None;
        }
        let shared =
            Vec::from_iter(targets().filter_map(|target| Some(target.strip_prefix(&outer.top).ok()?.to_owned())));
        let text = |path: &PathBuf| path.to_string_lossy().into_owned();
        let mut command = Vec::from(["bash", "-c", SCRIPT, "sbx"].map(String::from));
        command.extend([text(&outer.top), text(&outer.own_folder), SET_ASIDE.into()]);
        command.extend(shared.iter().map(text));
        let refresh = Exec { command, user: Some("root".into()), folder: Some("/".into()), ..Exec::default() };
        Some(Self { refresh, top: outer.top.clone(), shared, index: outer.own_folder.join("index") })
    }

    /// Refreshes the copy now, and whenever the user stages or checks out something else. Otherwise the guest's
    /// git would take its stale copy for an edit. It never returns.
    pub fn follow(self, guest: &Guest, runtime: &tokio::runtime::Handle) {
        let mut seen_index = None;
        let mut copied = None;
        loop {
            let index = self.index.metadata().ok().map(|found| (found.ino(), found.ctime(), found.ctime_nsec()));
            if index != seen_index {
                seen_index = index;
                let staged = sbx_workspace::clone::staged_outside(&self.top, &self.shared);
                // If this fails, the next change to the index tries again, and the next `sbx run` reports the reason.
                if staged != copied && runtime.block_on(guest.output(self.refresh.clone())).is_ok() {
                    copied = staged;
                }
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
