//! Calls to a supervisor, over the socket in its sandbox's folder.

use crate::model::folder_ids::Role;
use crate::model::jobs::JobOptions;
use crate::model::sandbox::Sandbox;
use crate::model::store::Store;
use crate::model::unreachable::Unreachable;
use crate::model::{crash_record, folder_ids, removal_lock};
use crate::rpc;
use crate::rpc::{Answer, Call, Envelope, Status};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::runtime::block_on;
use sbx_host::process::wait_until;
use sbx_protocol::Exec;
use std::io::{self, ErrorKind};
use std::time::Duration;
use tokio::net::UnixStream;

#[derive(Clone)]
pub enum Command {
    /// It ends with its client.
    Tied(Exec),
    /// The same, for a script of sbx's own that makes no work, and so may run while the sandbox is being removed.
    Own(Exec),
    Job(Exec, JobOptions),
    Running(u32),
}

/// After a change of rules or secrets. It returns once running sandboxes have cut what they no longer allow.
pub fn announce_change(store: &Store) {
    // The change has been made, and a supervisor that is not told finds it by its next request.
    let all = store.list().unwrap_or_default();
    std::thread::scope(|scope| {
        all.iter().filter(|sandbox| sandbox.is_running()).for_each(|sandbox| drop(scope.spawn(|| status(sandbox))))
    });
}

/// The outer error is the connection's, and [`Unreachable`] if that was lost. The inner one is the supervisor's.
pub(crate) async fn call(sandbox: &Sandbox, call: Call) -> Result<(Result<Status>, UnixStream)> {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    match exchange(sandbox, call).await {
        Err(error) => match error.downcast_ref().map(io::Error::kind) {
            Some(NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof) => {
                Err(unreachable(sandbox))
            }
            _ => Err(error.context(format!("cannot reach {}", sandbox.name))),
        },
        answered => answered,
    }
}

pub(crate) fn unreachable(sandbox: &Sandbox) -> anyhow::Error {
    let hint = format!("run it again; `sbx logs {} --system` says why it stopped", sandbox.name);
    sbx_base::error::with_next_step(Unreachable(format!("{} stopped before it took the command", sandbox.name)), hint)
}

async fn exchange(sandbox: &Sandbox, call: Call) -> Result<(Result<Status>, UnixStream)> {
    let socket = sandbox.with_socket(|path| std::os::unix::net::UnixStream::connect(path))?;
    socket.set_nonblocking(true)?;
    let mut socket = UnixStream::from_std(socket)?;
    sbx_protocol::send(&mut socket, &Envelope { version: rpc::VERSION, call }).await?;
    let answer: Answer = sbx_protocol::receive(&mut socket, sbx_protocol::MAX_REQUEST).await?;
    Ok((answer.map_err(Into::into), socket))
}

/// `None` unless it answers promptly. Asking has it follow its files at once, and brings its logs up to date.
pub fn status(sandbox: &Sandbox) -> Option<Status> {
    let ask = async { tokio::time::timeout(Duration::from_secs(1), call(sandbox, Call::Flush)).await??.0 };
    sandbox.run().and_then(|_| block_on(ask).ok())
}

/// Has a running one bring its usage up to date, if it answers promptly.
pub fn measure(sandbox: &Sandbox) {
    let ask = async { tokio::time::timeout(Duration::from_secs(1), call(sandbox, Call::Measure)).await??.0 };
    sandbox.run().map(|_| block_on(ask));
}

/// How many commands are attached.
pub fn attached(sandbox: &Sandbox) -> Option<usize> {
    status(sandbox).map(|status| status.attached)
}

/// Starts a command or joins one, and returns the connection that carries its frames.
pub async fn exec(sandbox: &Sandbox, command: Command) -> Result<UnixStream> {
    // A removal thus either refuses the command, or finds it in the guest and ends it before it saves.
    let _admitted = if matches!(command, Command::Own(_)) { None } else { Some(removal_lock::try_shared(sandbox)?) };
    let request = match command {
        Command::Tied(exec) | Command::Own(exec) => Call::Exec(exec),
        Command::Job(exec, manner) => Call::Launch(exec, manner),
        Command::Running(job) => Call::Attach(job),
    };
    let (status, socket) = call(sandbox, request).await?;
    status.map(|_| socket)
}

/// The error for a command whose connection was lost.
pub fn interrupted(sandbox: &Sandbox) -> anyhow::Error {
    wait_until(Duration::from_secs(5), || !sandbox.is_running());
    if let Ok(spec) = sandbox.spec()
        && let Some(lost) =
            folder_ids::displaced(sandbox, &spec).unwrap_or_default().iter().find(|it| it.role == Role::Writable)
    {
        return lost.error().context(format!("{} was {} while the command ran", sandbox.name, sandbox.state()));
    }
    let cause = crash_record::unclean_stop(sandbox).map(|cause| format!(": {cause}")).unwrap_or_default();
    if sandbox.is_paused() {
        return hinted(
            format!("{} was paused while the command ran", sandbox.name),
            format!("sbx resume {}", sandbox.name),
        );
    }
    let hint = format!("run it again; `sbx logs {} --system` says why it stopped", sandbox.name);
    hinted(format!("{} stopped while the command ran{cause}", sandbox.name), hint)
}
