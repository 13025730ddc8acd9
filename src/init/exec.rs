//! Carries one command's input, output, signals and status over its stream.

use crate::children::{Child, Children};
use crate::fd::Fd;
use crate::spawn::{self, Ends};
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

pub async fn serve(children: &Children, request: Exec, mut stream: Stream) -> Result<()> {
    match spawn::start(children, &request) {
        Ok(started) => carry(started, stream).await,
        Err(error) => Ok(spawn::failure(&error).write(&mut stream).await?),
    }
}

pub async fn carry((child, Ends { input, output, errors, terminal }): (Child, Ends), stream: impl Port) -> Result<()> {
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
        crate::commits::settle().await;
        let shortages = if code == 0 { Vec::new() } else { crate::cgroup::shortages() };
        for frame in shortages.into_iter().map(Frame::Lacked).chain([Frame::Exit(code)]) {
            let _ = frames.send(frame).await;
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
        let _ = kill_process_group(child.pid, Signal::HUP);
        if tokio::time::timeout(HANG_UP_GRACE, status.changed()).await.is_err() {
            let _ = kill_process_group(child.pid, Signal::KILL);
        }
    }
    Ok(())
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
            (Frame::Input(data), Some(typed), _) => drop(typed.send(data)),
            // A terminal has no end of input, only the key for it.
            (Frame::InputEnd, Some(typed), Some(_)) => drop(typed.send(vec![4])),
            (Frame::InputEnd, _, None) => typed = None,
            (Frame::Resize(size), _, Some(terminal)) => drop(spawn::resize(terminal, size)),
            (Frame::Signal(number), _, _) => {
                let _ = Signal::from_named_raw(number.into()).map(|signal| kill_process_group(group, signal));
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
    // A slow client may have kept us from the command's last words. A pipe holds at most 1 MiB.
    let mut left: usize = 1 << 20;
    while let (1.., Ok(count @ 1..)) = (left, rustix::io::read(&source, &mut buffer[..])) {
        left = left.saturating_sub(count);
        let _ = frames.send(frame(buffer[..count].to_vec())).await;
    }
    if keep_open {
        // A server started with `&` would die of SIGPIPE at its next log line.
        tokio::spawn(async move { tokio::io::copy(&mut source, &mut tokio::io::sink()).await });
    }
}
