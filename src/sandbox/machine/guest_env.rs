//! The environment variables and placeholder files that every guest has.

use super::boot::GuestFiles;
use sbx_protocol::{ADDED_ROOTS, ALL_ROOTS, Content, Exec, FileEdit};

/// It is included from git's settings, and rewritten as the rules change.
pub const GIT_REMOTES: &str = "/etc/sbx/gitconfig";

/// The files that each sandbox has its own version of. To fill one is quicker than to make it.
pub fn blanks(content: &str) -> GuestFiles {
    let files = ["/etc/hostname", "/etc/hosts", "/etc/machine-id", GIT_REMOTES]
        .map(|path| FileEdit { path: path.into(), content: Content::Text(content.into()) });
    GuestFiles { files: files.into(), roots: Vec::new() }
}

pub fn login_shell(script: &str) -> Exec {
    Exec { command: ["bash", "-lc", script].map(Into::into).into(), env: variables(), ..Exec::default() }
}

/// For every command in a guest.
pub fn variables() -> std::collections::BTreeMap<String, String> {
    let bundles = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT"].map(|name| (name, ALL_ROOTS));
    let others = [("NODE_EXTRA_CA_CERTS", ADDED_ROOTS), ("IS_SANDBOX", "1")];
    // A shared subfolder, or a guest-only one, is on another file system than its repository.
    let git = [("GIT_DISCOVERY_ACROSS_FILESYSTEM", "1")];
    bundles.into_iter().chain(others).chain(git).map(|(name, value)| (name.into(), value.into())).collect()
}
