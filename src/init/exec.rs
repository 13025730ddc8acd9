//! Carries one command's input, output, signals and status over its stream.

use crate::children::{Child, Children};
use crate::fd::Fd;
use crate::spawn::{self, Streams};
use crate::{cgroup, commits, disk_limit, services};
use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process_group};
use sbx_protocol::Exec;
use sbx_protocol::channel::{Port, Stream};
use sbx_protocol::frame::{Frame, MAX_PAYLOAD};
use std::os::fd::OwnedFd;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::{mpsc, watch};

/// After a command ends, whatever it left running has this long to finish writing.
const LINGER: Duration = Duration::from_millis(300);
/// A command whose client has gone has this long to end by itself.
const HANG_UP_GRACE: Duration = Duration::from_secs(3);
/// A terminal has no end of input, only this key for it.
const CTRL_D: u8 = 4;

pub async fn serve(children: &Children, request: Exec, mut stream: Stream) -> Result<()> {
    if let Some(port) = request.holds_port {
        let started = services::start(children, &request, port);
        return Ok(started.map_or_else(|error| spawn::failure(&error), |()| Frame::Exit(0)).write(&mut stream).await?);
    }
    match spawn::start(children, &request) {
        Ok((child, streams)) => {
            relay(child, streams, stream).await;
            Ok(())
        }
        Err(error) => Ok(spawn::failure(&error).write(&mut stream).await?),
    }
}

pub async fn relay(child: Child, streams: Streams, stream: impl Port) {
    let Streams { input, output, errors, terminal } = streams;
    let (from_host, mut to_host) = tokio::io::split(stream);
    let (frames, mut outgoing) = mpsc::channel::<Frame>(2);
    // Bounded by the input window, which the host keeps to.
    let (typed, queued) = mpsc::unbounded_channel();
    let (report, mut status) = watch::channel(None);
    tokio::spawn(async move { report.send(child.status.await.ok()) });

    let keep_open = terminal.is_none();
    let finish = async {
        tokio::join!(
            pump(output, Frame::Output, &frames, status.clone(), keep_open),
            pump(errors, Frame::ErrorOutput, &frames, status.clone(), keep_open),
        );
        let code = status.clone().wait_for(Option::is_some).await.map(|code| *code);
        let code = code.ok().flatten().unwrap_or(255);
        crate::guest_only::settle().await;
        crate::shares::settle().await;
        commits::settle().await;
        crate::command_log::flush().await;
        let mut shortages = Vec::new();
        if code != 0 {
            shortages.extend(cgroup::shortages());
            shortages.extend(disk_limit::shortage());
        }
        for frame in shortages.into_iter().map(Frame::Exhausted).chain([Frame::Exit(code)]) {
            if frames.send(frame).await.is_err() {
                break;
            }
        }
    };
    let deliver = async {
        while let Some(frame) = outgoing.recv().await {
            if frame.write(&mut to_host).await.is_err() || matches!(frame, Frame::Exit(_)) {
                break;
            }
        }
    };
    let work = async {
        tokio::join!(finish, feed(input, queued, &frames));
        std::future::pending().await
    };
    tokio::select! {
        () = deliver => {}
        () = listen(from_host, typed, terminal, child.pid) => {}
        () = work => {}
    }
    if status.borrow().is_none() {
        signal_group(child.pid, Signal::HUP);
        if tokio::time::timeout(HANG_UP_GRACE, status.changed()).await.is_err() {
            signal_group(child.pid, Signal::KILL);
        }
    }
}

fn signal_group(group: Pid, signal: Signal) {
    // It fails only if the group has already ended.
    let _ = kill_process_group(group, signal);
}

/// Acts on the host's frames until it hangs up.
async fn listen(
    mut host: impl AsyncRead + Unpin,
    typed: mpsc::UnboundedSender<Vec<u8>>,
    terminal: Option<OwnedFd>,
    group: Pid,
) {
    let mut typed = Some(typed);
    while let Ok(frame) = Frame::read(&mut host).await {
        match (frame, &typed, &terminal) {
            // Sending fails once the command has closed its input, and the rest is then of no use.
            (Frame::Input(data), Some(typed), _) => drop(typed.send(data)),
            (Frame::InputEnd, Some(typed), Some(_)) => drop(typed.send(vec![CTRL_D])),
            (Frame::InputEnd, _, None) => typed = None,
            (Frame::Resize(size), _, Some(terminal)) => {
                if let Err(error) = spawn::resize(terminal, size) {
                    tracing::debug!("cannot resize a terminal: {error}");
                }
            }
            (Frame::Signal(number), _, _) => {
                if let Some(signal) = Signal::from_named_raw(number.into()) {
                    signal_group(group, signal);
                }
            }
            _ => {}
        }
    }
}

async fn feed(input: Option<Fd>, mut queued: mpsc::UnboundedReceiver<Vec<u8>>, frames: &mpsc::Sender<Frame>) {
    let Some(mut input) = input else { return };
    while let Some(data) = queued.recv().await {
        if input.write_all(&data).await.is_err() || frames.send(Frame::Taken(data.len() as u32)).await.is_err() {
            return;
        }
    }
}

/// Forwards one output until it closes, or the command has ended and all that it wrote is out.
async fn pump(
    source: Option<Fd>,
    frame: fn(Vec<u8>) -> Frame,
    frames: &mpsc::Sender<Frame>,
    mut status: watch::Receiver<Option<u8>>,
    keep_open: bool,
) {
    let Some(mut source) = source else { return };
    let mut buffer = vec![0; MAX_PAYLOAD];
    let lingered = async {
        // An error means that the status will never come, which is an end too.
        let _ = status.wait_for(Option::is_some).await;
        tokio::time::sleep(LINGER).await;
    };
    tokio::pin!(lingered);
    loop {
        let count = tokio::select! {
            biased;
            () = &mut lingered => break,
            count = source.read(&mut buffer) => count.unwrap_or(0),
        };
        if count == 0 || frames.send(frame(buffer[..count].to_vec())).await.is_err() {
            return;
        }
    }
    // A slow client may have kept us from reading the command's last output. A pipe holds at most 1 MiB.
    let mut left: usize = 1 << 20;
    while left > 0
        && let Ok(count @ 1..) = rustix::io::read(&source, &mut buffer[..])
    {
        left = left.saturating_sub(count);
        if frames.send(frame(buffer[..count].to_vec())).await.is_err() {
            break;
        }
    }
    if keep_open {
        // A server started with `&` would die of SIGPIPE at its next log line.
        tokio::spawn(async move { tokio::io::copy(&mut source, &mut tokio::io::sink()).await });
    }
}
