//! Serves a client that puts approval requests to the user.

use super::Supervisor;
use crate::rpc::AskerEvent;
use sbx_proxy::Asker;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::watch;

/// A flood makes no more announcements than one in this time.
const ANNOUNCEMENT_INTERVAL: Duration = Duration::from_millis(500);

impl Supervisor {
    /// Returns when the client has gone.
    pub(super) async fn serve_asker(self: Arc<Self>, asker: Asker, mut news: watch::Receiver<()>, client: UnixStream) {
        let (reader, mut writer) = client.into_split();
        let listen = async {
            let mut reader = tokio::io::BufReader::new(reader);
            while let Ok(byte) = reader.read_u8().await {
                match AskerEvent::from_byte(byte) {
                    Some(AskerEvent::KeyPressed) => asker.key_pressed(),
                    Some(AskerEvent::Hold) => asker.hold(true),
                    Some(AskerEvent::Release) => asker.hold(false),
                    None => {}
                }
            }
        };
        let announce = async {
            while news.changed().await.is_ok() {
                // The client reads the queue from this file.
                self.save_network_log_or_warn();
                if writer.write_u8(0).await.is_err() {
                    return;
                }
                tokio::time::sleep(ANNOUNCEMENT_INTERVAL).await;
            }
        };
        tokio::select! {
            () = listen => {}
            () = announce => {}
        }
    }

    /// A guest that is powering off should not be kept waiting, and its refusals belong in the log.
    pub(super) async fn stop_asking_at_shutdown(&self) {
        if self.shutdown.subscribe().wait_for(Option::is_some).await.is_ok() {
            self.proxy.queue.close();
        }
    }
}
