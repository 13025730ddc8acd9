//! Calls to a supervisor, over the socket in its sandbox's folder.

use crate::model::folder_ids::Role;
use sbx_base::error::causes;

use crate::model::sandbox::Sandbox;
use crate::model::store::Store;
use crate::model::unreachable::Unreachable;
use crate::model::{crash_record, folder_ids, removal_lock};
use crate::rpc;
use crate::rpc::{Call, Command, Envelope, Response, Status};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::runtime::block_on;
use sbx_host::process::wait_until;

use std::io::{self, ErrorKind};
use std::time::Duration;
use tokio::net::UnixStream;

/// For the calls that only ask, so that a supervisor that hangs does not hold up a listing.
const QUERY_TIMEOUT: Duration = Duration::from_secs(1);

/// Follows a change of rules or secrets. It returns once running sandboxes have cut what they no longer allow.
pub fn announce_change(store: &Store) {
    // The change has been made, and a supervisor that is not told finds it by its next request.
    let all = store.list().unwrap_or_default();
    std::thread::scope(|scope| {
        for sandbox in all.iter().filter(|sandbox| sandbox.is_running()) {
            scope.spawn(|| status(sandbox));
        }
    });
}

/// The outer error is the connection's, and [`Unreachable`] if that was lost. The inner one is the supervisor's.
pub(crate) async fn call(sandbox: &Sandbox, call: Call) -> Result<(Result<Status>, UnixStream)> {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    tracing::debug!("RPC {} to {}", call.name(), sandbox.name);
    match exchange(sandbox, call).await {
        Err(error) => match error.downcast_ref().map(io::Error::kind) {
            Some(NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof) => {
                Err(unreachable(sandbox))
            }
            _ => Err(error.context(format!("cannot reach {}", sandbox.name))),
        },
        response => response,
    }
}

pub(crate) fn unreachable(sandbox: &Sandbox) -> anyhow::Error {
    let hint = format!("run it again; `sbx logs {} --system` says why it stopped", sandbox.name);
    sbx_base::error::with_next_step(Unreachable(format!("{} stopped before it took the command", sandbox.name)), hint)
}

async fn exchange(sandbox: &Sandbox, call: Call) -> Result<(Result<Status>, UnixStream)> {
    let socket = sandbox.with_socket(|path| std::os::unix::net::UnixStream::connect(path))?;
    sbx_host::socket::enlarge_buffers(&socket);
    socket.set_nonblocking(true)?;
    let mut socket = UnixStream::from_std(socket)?;
    sbx_protocol::send(&mut socket, &Envelope { version: rpc::VERSION, call }).await?;
    let response: Response = sbx_protocol::receive(&mut socket, sbx_protocol::MAX_REQUEST).await?;
    Ok((response.map_err(Into::into), socket))
}

/// `None` unless the sandbox runs, and its supervisor responds promptly.
fn query(sandbox: &Sandbox, request: Call) -> Option<Status> {
    sandbox.run()?;
    let name = request.name();
    let response = block_on(async { tokio::time::timeout(QUERY_TIMEOUT, call(sandbox, request)).await??.0 });
    response.inspect_err(|error| tracing::debug!("the RPC {name} to {} failed: {}", sandbox.name, causes(error))).ok()
}

/// `None` unless the supervisor responds promptly. Asking has it reload its settings, and write out its logs.
pub fn status(sandbox: &Sandbox) -> Option<Status> {
    query(sandbox, Call::Flush)
}

/// Has a running sandbox bring `usage.json` up to date, if it responds promptly.
pub fn measure(sandbox: &Sandbox) {
    query(sandbox, Call::Measure);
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
        Command::Job(exec, options) => Call::Launch(exec, options),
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
