//! The frames to and from a command, with its input kept within the credit that it gives.

use sbx_protocol::frame::{Frame, INPUT_WINDOW, MAX_PAYLOAD};
use sbx_sandbox::Limit;
use sbx_sandbox::client::exec_stream::return_credit;
use std::rc::Rc;
use tokio::io::BufReader;
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};

pub struct Link {
    /// The command's output, its job's number and its last frame. It closes if the connection is lost.
    pub received: mpsc::Receiver<Frame>,
    pub sender: Sender,
}

#[derive(Clone)]
pub struct Sender {
    frames: mpsc::UnboundedSender<Frame>,
    credit: Rc<Semaphore>,
}

impl Link {
    pub fn send(&self, frame: Frame) {
        self.sender.send(frame);
    }
}

/// The semaphore is never closed and the receiver lives as long as the connection, so nothing here can fail.
impl Sender {
    pub fn send(&self, frame: Frame) {
        let _ = self.frames.send(frame);
    }

    pub async fn send_input(&self, data: &[u8]) {
        for part in data.chunks(MAX_PAYLOAD) {
            let _ = self.credit.acquire_many(part.len() as u32).await.map(SemaphorePermit::forget);
            self.send(Frame::Input(part.into()));
        }
    }
}

/// The link works for as long as the future is polled, which never ends. It notes the limits that the guest reports.
pub fn open<T>(mut connection: UnixStream, limits_hit: &mut Vec<Limit>) -> (Link, impl Future<Output = T>) {
    let (frames, mut queue) = mpsc::unbounded_channel::<Frame>();
    let (pass_on, received) = mpsc::channel(2);
    let credit = Rc::new(Semaphore::new(INPUT_WINDOW));
    let link = Link { received, sender: Sender { frames, credit: credit.clone() } };
    let relay = async move {
        let (from_guest, mut to_guest) = connection.split();
        let read = async move {
            let mut from_guest = BufReader::new(from_guest);
            while let Ok(frame) = Frame::read(&mut from_guest).await {
                match frame {
                    Frame::Taken(count) => return_credit(&credit, count),
                    Frame::Exhausted(resource) if limits_hit.contains(&resource.into()) => {}
                    Frame::Exhausted(resource) => limits_hit.push(resource.into()),
                    // The receiver has gone only if this is about to be dropped.
                    other => drop(pass_on.send(other).await),
                }
            }
        };
        let write = async {
            while let Some(frame) = queue.recv().await {
                // If the guest has gone, its last output is still to be read.
                let _ = frame.write(&mut to_guest).await;
            }
        };
        tokio::join!(read, write);
        std::future::pending().await
    };
    (link, relay)
}
