//! A command that an API caller drives, with no terminal. It holds only a few frames, and dies with whoever reads it.

use crate::model::jobs::{SBX_FAILED, TIMED_OUT};
use crate::model::sandbox::Sandbox;
use crate::rpc::Command;
use anyhow::Result;
use sbx_protocol::Exec;
use sbx_protocol::frame::{Frame, INPUT_WINDOW, MAX_PAYLOAD, Resource};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc};

/// For a guest to kill a command, before it is simply hung up on.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);

pub enum Event {
    Output(Vec<u8>),
    ErrorOutput(Vec<u8>),
    /// Always the last.
    Ended(ExitInfo),
}

#[derive(Clone, Copy)]
pub struct ExitInfo {
    pub status: u8,
    pub timed_out: bool,
    /// What the sandbox had to do with it.
    pub problem: Option<&'static str>,
}

pub struct Process {
    events: mpsc::Receiver<Event>,
    pub input: Input,
}

/// Each method is false if the command has ended, and `write` also after `close`.
#[derive(Clone)]
pub struct Input {
    frames: mpsc::Sender<Frame>,
    credit: Arc<Semaphore>,
}

/// All of a command's output, up to a limit.
pub struct Finished {
    pub output: Vec<u8>,
    pub errors: Vec<u8>,
    pub is_truncated: bool,
    pub ending: ExitInfo,
}

const INTERRUPTED: ExitInfo =
    ExitInfo { status: SBX_FAILED, timed_out: false, problem: Some("the sandbox stopped while the command ran") };

impl Input {
    /// It waits for the command to read.
    pub async fn write(&self, data: &[u8]) -> bool {
        for part in data.chunks(MAX_PAYLOAD) {
            let (Ok(credit), Ok(place)) =
                (self.credit.acquire_many(part.len() as u32).await, self.frames.reserve().await)
            else {
                return false;
            };
            credit.forget();
            place.send(Frame::Input(part.into()));
        }
        true
    }

    pub async fn close(&self) -> bool {
        self.credit.close();
        self.frames.send(Frame::InputEnd).await.is_ok()
    }

    /// To its whole process group.
    pub async fn signal(&self, number: u8) -> bool {
        self.frames.send(Frame::Signal(number)).await.is_ok()
    }
}

impl Process {
    pub async fn next(&mut self) -> Option<Event> {
        self.events.recv().await
    }

    /// Gives it `input` and nothing more. Of each output, the first `limit` bytes are kept.
    pub async fn finish(mut self, mut input: impl std::io::Read, limit: usize) -> Finished {
        let to_command = self.input.clone();
        let feed = async {
            let mut buffer = vec![0; MAX_PAYLOAD];
            while let Ok(count @ 1..) = input.read(&mut buffer)
                && to_command.write(&buffer[..count]).await
            {}
            to_command.close().await;
        };
        let mut all = Finished { output: Vec::new(), errors: Vec::new(), is_truncated: false, ending: INTERRUPTED };
        let collect = async {
            while let Some(event) = self.next().await {
                let (kept, data) = match event {
                    Event::Output(data) => (&mut all.output, data),
                    Event::ErrorOutput(data) => (&mut all.errors, data),
                    Event::Ended(ending) => return all.ending = ending,
                };
                let remaining = limit - kept.len();
                kept.extend(&data[..data.len().min(remaining)]);
                all.is_truncated |= data.len() > remaining;
            }
        };
        tokio::join!(feed, collect);
        all
    }
}

/// The sandbox must be running already.
pub async fn spawn(sandbox: &Sandbox, exec: Exec, timeout: Option<Duration>) -> Result<Process> {
    let connection = super::connection::exec(sandbox, Command::Tied(exec)).await?;
    let (frames, queue) = mpsc::channel(8);
    let (report, events) = mpsc::channel(2);
    let input = Input { frames, credit: Semaphore::new(INPUT_WINDOW).into() };
    tokio::spawn(relay(connection, input.clone(), queue, report, timeout.unwrap_or(Duration::MAX)));
    Ok(Process { events, input })
}

async fn relay(
    mut connection: UnixStream,
    input: Input,
    mut queue: mpsc::Receiver<Frame>,
    report: mpsc::Sender<Event>,
    timeout: Duration,
) {
    let (from_guest, mut to_guest) = connection.split();
    let deliver = async move {
        while let Some(frame) = queue.recv().await {
            // If the guest has gone, its last frames are still to be read.
            let _ = frame.write(&mut to_guest).await;
        }
    };
    let follow = async {
        let mut finished = std::pin::pin!(read_events(BufReader::new(from_guest), &input.credit, &report));
        let timed_out = tokio::select! {
            ending = &mut finished => return ending,
            () = report.closed() => false,
            () = tokio::time::sleep(timeout) => true,
        };
        // If the guest does not confirm the kill, hanging up ends the command.
        let _ = tokio::time::timeout(KILL_TIMEOUT, async { (input.signal(libc::SIGKILL as u8).await, finished.await) })
            .await;
        ExitInfo { status: TIMED_OUT, timed_out, problem: None }
    };
    let ending = tokio::select! {
        ending = follow => ending,
        () = deliver => INTERRUPTED,
    };
    input.credit.close();
    drop(connection);
    // The reader may be gone.
    let _ = report.send(Event::Ended(ending)).await;
}

/// For input that the guest says it has taken. Whatever it claims, the credit stays within the window.
pub fn return_credit(credit: &Semaphore, count: u32) {
    credit.add_permits((count as usize).min(INPUT_WINDOW.saturating_sub(credit.available_permits())));
}

async fn read_events(mut guest: impl AsyncRead + Unpin, credit: &Semaphore, report: &mpsc::Sender<Event>) -> ExitInfo {
    let mut problem = None;
    while let Ok(frame) = Frame::read(&mut guest).await {
        let status = frame.status();
        let event = match frame {
            Frame::Output(data) => Some(Event::Output(data)),
            Frame::ErrorOutput(data) => Some(Event::ErrorOutput(data)),
            Frame::Failed(_, reason) => Some(Event::ErrorOutput(format!("{reason}\n").into())),
            Frame::Taken(count) => {
                return_credit(credit, count);
                None
            }
            Frame::Exhausted(resource) => {
                problem = Some(match resource {
                    Resource::Memory => "the sandbox ran out of memory",
                    Resource::Disk => "the sandbox's disk is full",
                    Resource::HostDisk => "the host's disk is full, but for its reserve",
                    Resource::Processes => "the sandbox reached its limit on processes",
                });
                None
            }
            _ => None,
        };
        if let Some(event) = event {
            // If the reader is gone, the caller notices that and kills the command.
            let _ = report.send(event).await;
        }
        if let Some(status) = status {
            return ExitInfo { status, timed_out: false, problem };
        }
    }
    INTERRUPTED
}
