//! Has every JDK trust the guest's roots, wherever it came from.
//!
//! A JDK reads only the key store in its own folder. An environment variable could name another, but the JVM announces
//! each such variable on stderr, which breaks whatever parses `java -version`. So the kernel tells init of each `exec`,
//! and init gives a JDK a merged store while its JVM starts, which is long before that can open a connection.

use crate::children::Children;
use crate::shares::is_on_share;
use crate::{keystore, spawn};
use anyhow::Result;
use sbx_protocol::Exec;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tokio::task::spawn_blocking;

/// The programs in a JDK's `bin` that open connections.
const LAUNCHERS: [&str; 5] = ["java", "javadoc", "jarsigner", "jshell", "keytool"];
/// From a JDK's home. Java 8 has the second.
const STORES: [&str; 2] = ["lib/security/cacerts", "jre/lib/security/cacerts"];
/// Java prefers this file to the `cacerts` beside it.
const PREFERRED_STORE: &str = "jssecacerts";
/// The merged stores of JDKs in shares, where a new file would reach the host.
const MOUNTED_STORES: &str = "/var/lib/sbx/jdks";

/// Returns what is to be told of each `exec`, on any thread.
pub fn watcher(children: Arc<Children>) -> impl Fn(u32) + Send + Sync {
    let runtime = tokio::runtime::Handle::current();
    move |pid| {
        let program = std::fs::read_link(format!("/proc/{pid}/exe")).ok();
        if let Some(home) = program.as_deref().and_then(home_of) {
            let (children, home) = (children.clone(), home.to_owned());
            runtime.spawn(async move {
                if let Err(error) = share_roots(&children, home.clone()).await {
                    tracing::warn!("cannot give the JDK in {} the roots: {error:#}", home.display());
                }
            });
        }
    }
}

fn home_of(program: &Path) -> Option<&Path> {
    let bin = program.parent().filter(|folder| folder.ends_with("bin"))?;
    bin.parent().filter(|_| LAUNCHERS.iter().any(|name| program.ends_with(name)))
}

async fn share_roots(children: &Children, home: PathBuf) -> Result<()> {
    keystore::refresh_if_stale()?;
    // A share is slow to answer, and init's one thread must not wait for it.
    let Some((merged, own)) = spawn_blocking(move || merge_stores(&home)).await?? else { return Ok(()) };
    if !is_seen_by_git(children, &own).await {
        spawn_blocking(move || rustix::mount::mount_bind(merged, own)).await??;
    }
    Ok(())
}

/// Returns the merged store and the JDK's own, if the one has yet to be mounted on the other.
fn merge_stores(home: &Path) -> Result<Option<(PathBuf, PathBuf)>> {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let own = STORES.iter().map(|store| home.join(store)).find(|store| store.exists());
    let Some(own) = own.filter(|own| identity(own) != identity(Path::new(keystore::PATH))) else { return Ok(None) };
    let name = sha1_smol::Sha1::from(own.as_os_str().as_encoded_bytes()).digest();
    let mounted = Path::new(MOUNTED_STORES).join(name.to_string());
    if identity(&own) == identity(&mounted) {
        return keystore::merge_into(&mounted, None).map(|()| None);
    }
    let needs_mount = is_on_share(&own);
    let merged = if needs_mount { mounted } else { own.with_file_name(PREFERRED_STORE) };
    keystore::merge_into(&merged, Some(&own))?;
    let owner = own.metadata()?;
    std::os::unix::fs::lchown(&merged, Some(owner.uid()), Some(owner.gid()))?;
    Ok(needs_mount.then_some((merged, own)))
}

/// Whether a commit could take up what is mounted on `file`.
async fn is_seen_by_git(children: &Children, file: &Path) -> bool {
    let folder = file.with_file_name("").to_string_lossy().into_owned();
    let command = ["git", "-C", &folder, "check-ignore", "-q", "cacerts"].map(Into::into).into();
    // It cannot start in an image that has no git, and fails with 128 outside a repository.
    let Ok((git, _streams)) = spawn::start(children, &Exec { command, is_quiet: true, ..Exec::default() }) else {
        return false;
    };
    git.status.await == Ok(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_launcher_in_a_bin_folder_is_a_jdks() {
        assert_eq!(home_of(Path::new("/opt/jdk/bin/java")), Some(Path::new("/opt/jdk")));
        for other in ["/usr/bin/jq", "/opt/java", "/opt/bin/notjava"] {
            assert_eq!(home_of(Path::new(other)), None);
        }
    }
}
