//! The input and output of a running command.
//!
//! Input is sent against credit, so a command that never reads it still gets its signals.

use crate::WindowSize;
use std::io;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const MAX_PAYLOAD: usize = 64 << 10;
/// How much input may be on its way before the guest says that it was [`Frame::Taken`].
pub const INPUT_WINDOW: usize = 4 * MAX_PAYLOAD;

#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    Input(Vec<u8>),
    InputEnd,
    Resize(WindowSize),
    Signal(u8),
    Output(Vec<u8>),
    ErrorOutput(Vec<u8>),
    Taken(u32),
    /// Precedes the exit of a command that failed while the guest was out of this resource.
    Exhausted(Resource),
    /// The first frame from a supervisor that has started a job: the number by which to attach to it again.
    Job(u32),
    /// The last frame: the status as a shell would report it.
    Exit(u8),
    /// The last frame, if the command never started: a status and the reason.
    Failed(u8, String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    Memory,
    Disk,
    Processes,
    /// The guest's disk has room, but the host's has not.
    HostDisk,
}

impl Frame {
    /// The status, if it is the last frame.
    pub fn status(&self) -> Option<u8> {
        if let Self::Exit(status) | Self::Failed(status, _) = self { Some(*status) } else { None }
    }

    pub fn encode(&self) -> Vec<u8> {
        let encode = |kind: u8, head: &[u8], rest: &[u8]| {
            [&[kind][..], &((head.len() + rest.len()) as u32).to_be_bytes(), head, rest].concat()
        };
        match self {
            Self::Input(data) => encode(0, data, &[]),
            Self::InputEnd => encode(1, &[], &[]),
            Self::Resize(size) => encode(2, &size.rows.to_be_bytes(), &size.columns.to_be_bytes()),
            Self::Signal(number) => encode(3, &[*number], &[]),
            Self::Output(data) => encode(4, data, &[]),
            Self::ErrorOutput(data) => encode(5, data, &[]),
            Self::Taken(count) => encode(6, &count.to_be_bytes(), &[]),
            Self::Exit(status) => encode(7, &[*status], &[]),
            Self::Failed(status, reason) => encode(8, &[*status], &reason.as_bytes()[..reason.len().min(4096)]),
            Self::Exhausted(resource) => encode(9, &[*resource as u8], &[]),
            Self::Job(number) => encode(10, &number.to_be_bytes(), &[]),
        }
    }

    pub async fn write(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        stream.write_all(&self.encode()).await?;
        stream.flush().await
    }

    pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let malformed = || io::Error::new(io::ErrorKind::InvalidData, "malformed frame");
        let mut header = [0; 5];
        stream.read_exact(&mut header).await?;
        let [kind, length @ ..] = header;
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_PAYLOAD {
            return Err(malformed());
        }
        let mut payload = vec![0; length];
        stream.read_exact(&mut payload).await?;
        Ok(match (kind, &payload[..]) {
            (0, _) => Self::Input(payload),
            (1, []) => Self::InputEnd,
            (2, &[a, b, c, d]) => {
                Self::Resize(WindowSize { rows: u16::from_be_bytes([a, b]), columns: u16::from_be_bytes([c, d]) })
            }
            (3, &[number]) => Self::Signal(number),
            (4, _) => Self::Output(payload),
            (5, _) => Self::ErrorOutput(payload),
            (6, &[a, b, c, d]) => Self::Taken(u32::from_be_bytes([a, b, c, d])),
            (7, &[status]) => Self::Exit(status),
            (8, [status, reason @ ..]) => Self::Failed(*status, String::from_utf8_lossy(reason).into_owned()),
            (9, &[kind @ 0..4]) => Self::Exhausted(
                [Resource::Memory, Resource::Disk, Resource::Processes, Resource::HostDisk][usize::from(kind)],
            ),
            (10, &[a, b, c, d]) => Self::Job(u32::from_be_bytes([a, b, c, d])),
            _ => return Err(malformed()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(sbx_testing::seeded(2000))]
        #[test]
        fn any_bytes_are_refused_or_mean_one_frame(
            kind in 0u8..11,
            length in prop_oneof![0u32..6, any::<u32>()],
            payload in prop::collection::vec(0u8..128, 0..6),
        ) {
            let wire = [&[kind][..], &length.to_be_bytes(), &payload].concat();
            tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
                if let Ok(frame) = Frame::read(&mut &wire[..]).await {
                    let mut again = Vec::new();
                    frame.write(&mut again).await.unwrap();
                    assert_eq!(again, wire[..5 + length as usize]);
                }
            });
        }
    }
}
