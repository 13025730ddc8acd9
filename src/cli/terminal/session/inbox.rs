//! The frames from the guest, which are kept back while sbx has the screen. So it can neither draw nor query the terminal then.

use sbx_protocol::frame::Frame;
use std::collections::VecDeque;
use tokio::sync::mpsc;

/// The output that is kept while sbx has the screen. With more, the command has to wait.
const MAX_HELD_OUTPUT: usize = 16 << 20;

pub struct Inbox {
    received: mpsc::Receiver<Frame>,
    held: VecDeque<Frame>,
    held_bytes: usize,
}

impl Inbox {
    pub fn new(received: mpsc::Receiver<Frame>) -> Self {
        Self { received, held: VecDeque::new(), held_bytes: 0 }
    }

    pub async fn next(&mut self) -> Option<Frame> {
        self.held_bytes = 0;
        match self.held.pop_front() {
            Some(frame) => Some(frame),
            None => self.received.recv().await,
        }
    }

    /// Whether the command has ended, or the connection to it, behind what is held.
    pub fn has_ended(&self) -> bool {
        self.received.is_closed() || self.held.back().and_then(Frame::status).is_some()
    }

    /// Holds frames back until `work` is done.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let hold = async {
            while self.held_bytes < MAX_HELD_OUTPUT
                && let Some(frame) = self.received.recv().await
            {
                self.held_bytes += size_of::<Frame>() + frame.encode().len();
                self.held.push_back(frame);
            }
            std::future::pending().await
        };
        tokio::select! {
            result = work => result,
            never = hold => never,
        }
    }
}
