//! The user's default keychain. macOS asks them before it gives an item to any program but the one that stored it.

use anyhow::{Context, Result, anyhow, ensure};
use sbx_base::error::Hinted;
use security_framework::os::macos::keychain::SecKeychain;
use security_framework::passwords::{self, PasswordOptions};
use std::process::{Command, Stdio};

const SERVICE: &str = "sbx";
/// `errSecItemNotFound`. The `security` command exits with its low byte.
const NOT_FOUND: i32 = -25300;

fn explained<T>(result: Result<T>) -> Result<T> {
    result
        .context("cannot use the keychain")
        .hint("allow sbx when macOS asks; over SSH, run `security unlock-keychain`")
}

pub fn is_available() -> bool {
    SecKeychain::default().is_ok()
}

pub fn write(item: &str, label: &str, secret: &str) -> Result<()> {
    let mut labelled = PasswordOptions::new_generic_password(SERVICE, item);
    labelled.set_label(&format!("sbx: {label}"));
    let written = match passwords::set_generic_password_options(secret.as_bytes(), labelled) {
        // The item exists under another label, which it keeps.
        Err(error) if error.code() == NOT_FOUND => passwords::set_generic_password(SERVICE, item, secret.as_bytes()),
        other => other,
    };
    explained(written.map_err(Into::into))
}

pub fn read(item: &str) -> Result<String> {
    explained(match passwords::generic_password(PasswordOptions::new_generic_password(SERVICE, item)) {
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into()),
        Err(error) if error.code() == NOT_FOUND => Err(anyhow!("the secret is no longer in it")),
        Err(error) => Err(error.into()),
    })
}

/// By the system's command, since the library will not delete an item that another build of sbx has stored.
pub fn remove(item: &str) -> Result<()> {
    let delete = || {
        let mut command = Command::new("/usr/bin/security");
        command.args(["delete-generic-password", "-s", SERVICE, "-a", item]).env_clear();
        let status = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status()?;
        ensure!(status.success() || status.code() == Some(NOT_FOUND & 0xff), "`security` failed ({status})");
        Ok(())
    };
    explained(delete())
}
