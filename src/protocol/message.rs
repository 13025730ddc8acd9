//! The first message of each stream, which says what the stream is for.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::collections::BTreeMap;
use std::time::SystemTime;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The most that the host sends in one message: a command line, or its CA certificates.
pub const MAX_REQUEST: usize = 8 << 20;
/// The most that the host accepts from a guest in one message.
pub const MAX_FROM_GUEST: usize = 16 << 10;

/// Opens a stream from the host. Unless it says otherwise, each gets one [`Reply`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Stage two of the boot.
    Start(Identity),
    /// For a guest that was started with no name, share or CA of its own. Its files and roots are added to those that it has.
    Personalise(Identity),
    /// Readies a guest to be saved in the warm cache. Freed pages are zeroed, so that they need not be stored.
    PrepareTemplate,
    /// Warms a guest up: tries a mount, starts a command, and replies at its first output. The next restore ends its input.
    WarmUp(Mount, Exec),
    /// Stops every program and flushes the disk, so that the guest can be saved.
    Freeze,
    /// Resumes them. A guest that was restored is also told who it is now.
    Thaw(Option<Identity>),
    Edit(Vec<FileEdit>),
    /// Continues in [frames](crate::frame).
    Exec(Exec),
    /// Starts a command that outlives its clients, under this number. One frame says whether it started.
    Launch(u32, Exec),
    /// Continues in that command's frames, of which `seen` are skipped.
    Follow {
        job: u32,
        seen: u64,
        /// It misses output rather than hold the command up for long.
        is_viewer: bool,
    },
    /// Continues in [`CommandReport`](crate::CommandReport)s. The host answers each with a byte, once it is logged.
    ReportCommands,
    /// To this port on the guest's own loopback. The connection's bytes follow.
    Connect(u16),
    /// What guest-only folders can be called, and where there are some now.
    GuestOnly {
        names: Vec<String>,
        paths: Vec<String>,
    },
    /// Edits on the host, for the guest's file watchers.
    Replay(Vec<(Edit, String)>),
    /// How many more bytes the host has room for. Past them, writes to the guest's disk fail.
    LimitDisk(u64),
    SetClock(SystemTime),
    /// For a guest that has not been started. The number is the round's.
    SelfCheck(crate::self_check::Part, u8),
    /// Shows that the guest still responds.
    Ping,
    /// Ends the programs, flushes everything and powers off. There is a reply only if that fails.
    PowerOff,
    /// The same once the file server has gone: it waits for no program, and flushes only the disk.
    EmergencyPowerOff,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Edit {
    Created,
    CreatedFolder,
    Changed,
    /// About the file that had the name until now.
    Replaced,
    Removed,
    RemovedFolder,
}

impl Edit {
    /// The group id under which init replays it.
    pub fn group(self) -> u32 {
        0x7fff_ff00 + self as u32
    }

    pub fn of_group(group: u32) -> Option<Self> {
        [Self::Created, Self::CreatedFolder, Self::Changed, Self::Replaced, Self::Removed, Self::RemovedFolder]
            .into_iter()
            .find(|edit| edit.group() == group)
    }
}

pub type Reply = Result<(), String>;

/// Opens a stream from the guest; the connection's bytes follow. The host decides whether to grant it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum GuestRequest {
    Connect {
        host: String,
        port: u16,
    },
    SshAgent,
    /// Names that programs have looked up, for the audit log. No bytes follow.
    LookedUp(Vec<String>),
}

/// All that makes one guest differ from another.
#[derive(Debug, Serialize, Deserialize)]
pub struct Identity {
    pub hostname: String,
    pub clock: SystemTime,
    pub entropy: [u8; 32],
    pub token: crate::resync::Token,
    pub root: Root,
    pub disk: Option<DiskWork>,
    pub mounts: Vec<Mount>,
    pub files: Vec<FileEdit>,
    /// PEM certificates to trust besides the image's own.
    pub roots: Vec<String>,
}

/// What the writable disk needs before it is used.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DiskWork {
    Format,
    /// Its file system is to fill it.
    Grow,
    /// What it has in these folders of the root file system is deleted, but for the paths that are `kept`.
    Prune {
        folders: Vec<String>,
        kept: Vec<String>,
    },
}

/// How the three disks (base, layer, writable) make up the root file system.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Root {
    /// The writable disk is unformatted and lies on the base, whose packages are not yet set up.
    /// The layer disk is unformatted too, and is left as an empty writable disk.
    NewBase,
    /// The writable disk lies on the base, and will become a layer.
    NewLayer,
    /// The writable disk lies on the layer, which lies on the base.
    Sandbox,
}

/// Where a share appears. Its place in the list is its number on the file server.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    pub target: String,
    /// A courtesy to programs in the guest: the file server is what enforces it.
    pub read_only: bool,
}

/// A change to a guest file. Files under the agent's home belong to the agent, others to root.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileEdit {
    pub path: String,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// The whole file.
    Text(String),
    /// A marked part of the file; the rest is the user's.
    Section(String),
    /// Keys to set in a JSON or TOML file; other keys stay.
    Json(serde_json::Value),
    Toml(serde_json::Value),
    /// The whole file, which belongs to the agent wherever it is.
    Own {
        text: String,
        mode: u32,
        only_if_missing: bool,
    },
    /// A symlink. If there is no file at `target`, one is made of `fallback`.
    Symlink {
        target: String,
        fallback: Vec<u8>,
    },
    /// All of sbx's entries in one table of a JSON or TOML file. Each has one of the `marks`, by which old ones are known.
    Entries {
        table: String,
        marks: Vec<String>,
        entries: serde_json::Map<String, serde_json::Value>,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Exec {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// `name`, `uid` or `uid:gid`; the agent if absent.
    pub user: Option<String>,
    pub folder: Option<String>,
    pub terminal: Option<WindowSize>,
    /// Nothing waits for it but the connections to this port in the guest. It counts as ended once it has started.
    #[serde(default)]
    pub holds_port: Option<u16>,
    /// It is sbx's own, so the commands that it runs are not reported.
    #[serde(default)]
    pub is_quiet: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

pub async fn send<T: Serialize>(stream: &mut (impl AsyncWrite + Unpin), message: &T) -> Result<()> {
    let body = serde_json::to_vec(message)?;
    ensure!(body.len() <= MAX_REQUEST, "a command and its environment variables may take at most 8 MiB");
    stream.write_all(&[&(body.len() as u32).to_be_bytes()[..], &body].concat()).await?;
    Ok(stream.flush().await?)
}

/// Reads exactly one message, so that whatever follows it stays on the stream.
pub async fn receive<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> Result<T> {
    let length = stream.read_u32().await? as usize;
    ensure!(length <= limit, "a message of {length} bytes is over the limit of {limit}");
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await?;
    Ok(serde_json::from_slice(&body)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_message_leaves_what_follows_it() {
        let mut wire = Vec::new();
        send(&mut wire, &GuestRequest::SshAgent).await.unwrap();
        wire.extend(b"rest");
        let mut reader = &wire[..];
        assert_eq!(receive::<GuestRequest>(&mut reader, 100).await.unwrap(), GuestRequest::SshAgent);
        assert_eq!(reader, b"rest");
    }

    #[tokio::test]
    async fn an_oversized_message_is_not_read() {
        let error = receive::<GuestRequest>(&mut &[0xff; 4][..], MAX_FROM_GUEST).await.unwrap_err();
        assert!(error.to_string().contains("over the limit"));
    }
}
