//! The channel's frames, and the limits that both sides keep to.

use std::fmt;

/// Each side has at most this many streams of its own open. So a flood of connections cannot keep the host from opening a terminal.
pub const STREAMS_PER_SIDE: usize = 1024;
/// What may be sent on a stream beyond what its reader has taken.
pub const WINDOW: u32 = 384 << 10;
/// Of one frame. It has room for eight whole TLS records.
pub const MAX_DATA: u32 = 129 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Host = 0,
    Guest = 1,
}

/// Its lowest bit is the side that opened it. It is used again once both sides have closed it.
pub type StreamId = u16;

impl Side {
    pub fn ids(self) -> impl Iterator<Item = StreamId> {
        (0..STREAMS_PER_SIDE as StreamId).map(move |number| 2 * number + self as StreamId)
    }

    pub fn has_opened(self, id: StreamId) -> bool {
        id % 2 == self as StreamId
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Open,
    /// So many bytes follow.
    Data(u32),
    /// So many more may be sent.
    Credit(u32),
    /// The sender has no more data, and still reads.
    End,
    /// The sender's last frame on this stream.
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub id: StreamId,
    pub kind: Kind,
}

/// How the other side has broken the protocol. Each ends the channel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Violation {
    MalformedFrame,
    CannotOpen,
    NotOpen,
    DataAfterEnd,
    DataWithoutCredit,
    TooMuchCredit,
    NotReading,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::MalformedFrame => "it sent a malformed frame",
            Self::CannotOpen => "it opened a stream that is in use, or is not its own",
            Self::NotOpen => "it used a stream that is not open",
            Self::DataAfterEnd => "it went on after the end of a stream",
            Self::DataWithoutCredit => "it sent more than it had credit for",
            Self::TooMuchCredit => "it gave credit for more than it was sent",
            Self::NotReading => "it sends on without reading the replies",
        })
    }
}

impl Header {
    pub const SIZE: usize = 7;

    pub fn encode(self) -> [u8; Self::SIZE] {
        let (kind, count) = match self.kind {
            Kind::Open => (0, 0),
            Kind::Data(count) => (1, count),
            Kind::Credit(count) => (2, count),
            Kind::End => (3, 0),
            Kind::Close => (4, 0),
        };
        let [high, low] = self.id.to_be_bytes();
        let [a, b, c, d] = count.to_be_bytes();
        [kind, high, low, a, b, c, d]
    }

    pub fn decode([kind, high, low, count @ ..]: [u8; Self::SIZE]) -> Result<Self, Violation> {
        let id = StreamId::from_be_bytes([high, low]);
        let kind = match (kind, u32::from_be_bytes(count)) {
            _ if usize::from(id) >= 2 * STREAMS_PER_SIDE => return Err(Violation::MalformedFrame),
            (0, 0) => Kind::Open,
            (1, count @ 1..=MAX_DATA) => Kind::Data(count),
            (2, count @ 1..=WINDOW) => Kind::Credit(count),
            (3, 0) => Kind::End,
            (4, 0) => Kind::Close,
            _ => return Err(Violation::MalformedFrame),
        };
        Ok(Self { id, kind })
    }
}
