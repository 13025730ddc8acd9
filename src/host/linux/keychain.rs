//! The desktop's keychain, through the Secret Service that GNOME Keyring, KWallet and KeePassXC offer.

use anyhow::{Context, Result, anyhow};
use sbx_base::error::Hinted;
use secret_service::{EncryptionType, Item, SecretService};
use std::collections::HashMap;
use std::time::Duration;

/// Long enough to type the password that unlocks it.
const UNLOCK_TIMEOUT: Duration = Duration::from_secs(120);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

fn attributes(item: &str) -> HashMap<&str, &str> {
    [("application", "sbx"), ("item", item)].into()
}

/// Runs `work` on a thread of its own, since the caller's may belong to a runtime.
///
/// The crate's blocking API has no timeout, and a call that was merely abandoned could still write or delete an item
/// later. Dropping the future and its runtime closes the connection, which ends the call.
fn with_service<T: Send>(
    timeout: Duration,
    work: impl AsyncFnOnce(&SecretService<'_>) -> Result<T> + Send,
) -> Result<T> {
    let run = move || {
        let connected = async { work(&SecretService::connect(EncryptionType::Dh).await?).await };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { tokio::time::timeout(timeout, connected).await.context("it did not respond")? })
    };
    let result = std::thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|_| Err(anyhow!("it failed")));
    result.context("cannot use the keychain").hint("unlock it, and run sbx from your desktop session")
}

async fn find<'a>(service: &'a SecretService<'_>, item: &str) -> Result<Option<Item<'a>>> {
    let mut found = service.search_items(attributes(item)).await?;
    if let Some(locked) = found.locked.first() {
        locked.unlock().await?;
    }
    Ok(found.unlocked.pop().or(found.locked.pop()))
}

pub fn is_available() -> bool {
    with_service(PROBE_TIMEOUT, async |service| Ok(service.get_default_collection().await.map(drop)?)).is_ok()
}

pub fn write(item: &str, label: &str, secret: &str) -> Result<()> {
    with_service(UNLOCK_TIMEOUT, async |service| {
        let collection = service.get_default_collection().await?;
        if collection.is_locked().await? {
            collection.unlock().await?;
        }
        collection
            .create_item(&format!("sbx: {label}"), attributes(item), secret.as_bytes(), true, "text/plain")
            .await?;
        Ok(())
    })
}

pub fn read(item: &str) -> Result<String> {
    with_service(UNLOCK_TIMEOUT, async |service| {
        let bytes = find(service, item).await?.context("the secret is no longer in it")?.get_secret().await?;
        Ok(String::from_utf8_lossy(&bytes).into())
    })
}

pub fn remove(item: &str) -> Result<()> {
    with_service(UNLOCK_TIMEOUT, async |service| match find(service, item).await? {
        Some(found) => Ok(found.delete().await?),
        None => Ok(()),
    })
}
