//! Notifications on the user's desktop, through the service that freedesktop.org specifies.

use anyhow::{Context, Result};
use std::collections::HashMap;
use std::time::Duration;

const SERVICE: &str = "org.freedesktop.Notifications";
const TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_EXPIRY: i32 = -1;

/// Returns its id. With an earlier one's id as `replaces`, it takes that one's place; 0 is none.
pub async fn show(title: &str, text: &str, replaces: u32) -> Result<u32> {
    // Servers read markup, with links and images, in the text.
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let (actions, hints) = (Vec::<&str>::new(), HashMap::<&str, zbus::Variant<'_>>::new());
    let arguments = ("sbx", replaces, "utilities-terminal", title, text, actions, hints, DEFAULT_EXPIRY);
    let call = async {
        let bus = zbus::Connection::session().await?;
        let path = "/org/freedesktop/Notifications";
        Ok(bus.call_method(Some(SERVICE), path, Some(SERVICE), "Notify", &arguments).await?.body().deserialize()?)
    };
    tokio::time::timeout(TIMEOUT, call).await.context("the desktop did not respond")?
}
