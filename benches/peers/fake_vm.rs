//! Takes the place of a sandbox's VM, so that the real supervisor and file server can be driven with no guest.
//!
//! sbx finds this very program on `PATH` as its QEMU. That only waits, and the benchmark takes its descriptors.

use crate::rig::{self, Rig};
use crate::{process, qemu};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open, pidfd_send_signal};
use sbx_protocol::channel::{Channel, Stream};
use sbx_protocol::frame::Frame;
use sbx_protocol::{self, Reply, Request};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::{Arc, Once, OnceLock};
use tokio::runtime::Runtime;

const NAME: &str = "qemu-system-x86_64";

pub fn is_placeholder() -> bool {
    std::env::args().next().is_some_and(|program| program.ends_with(NAME))
}

pub fn run_placeholder() -> ExitCode {
    if std::env::args().any(|word| word == "--version") {
        println!("a stand-in for QEMU version 10.0");
        return ExitCode::SUCCESS;
    }
    loop {
        std::thread::park();
    }
}

pub struct FakeVm {
    pid: i32,
    process: OwnedFd,
    options: Vec<String>,
}

fn running(program: &Path) -> Option<i32> {
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    let mut own = processes.filter(|entry| entry.path().join("exe").read_link().is_ok_and(|path| path == program));
    let is_vm =
        |path: &Path| std::fs::read_to_string(path.join("cmdline")).is_ok_and(|line| line.contains("-nodefaults"));
    own.find(|entry| is_vm(&entry.path()))?.file_name().to_str()?.parse().ok()
}

/// A folder for `PATH`, and the placeholder in it.
fn placeholder() -> (tempfile::TempDir, PathBuf) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let program = folder.path().canonicalize().unwrap().join(NAME);
    std::fs::hard_link(std::env::current_exe().unwrap(), &program).unwrap();
    (folder, program)
}

/// sbx checks each QEMU before its first guest, so for those guests the real one stands behind the placeholder.
pub fn pass_self_check() {
    static PASSED: Once = Once::new();
    PASSED.call_once(|| {
        let (real, rig) = (qemu::Qemu::find(), Rig::new());
        let (folder, program) = placeholder();
        let mut command = rig.command(&["prepare"]);
        command.env("SBX_BACKEND", qemu::backend()).env("PATH", folder.path());
        let preparing = std::thread::spawn(move || rig::finish(&mut command, b"").ok());
        let mut served = Vec::new();
        rig::eventually("the self-check ends", || {
            if let Some(pid) = running(&program).filter(|pid| served.iter().all(|(known, _)| known != pid)) {
                served.push((pid, FakeVm::of(pid).run(real.command())));
            }
            preparing.is_finished()
        });
        preparing.join().unwrap();
    });
}

/// Starts the sandbox `box`, with `drive` in place of its VM.
pub fn start<T>(rig: &Rig, flags: &str, drive: impl FnOnce(FakeVm) -> T) -> T {
    pass_self_check();
    rig.line("prepare").ok();
    let (folder, program) = placeholder();
    let mut command = rig.command(&["create", "shell", "--cold", "--name", "box", "--backend", qemu::backend()]);
    command.args(flags.split_whitespace()).env("PATH", folder.path());
    let creating = std::thread::spawn(move || rig::finish(&mut command, b"").ok());
    rig::eventually("sbx starts its VM", || running(&program).is_some() || creating.is_finished());
    let driver = drive(FakeVm::of(running(&program).expect("sbx starts its VM")));
    creating.join().unwrap();
    driver
}

/// A guest that replies OK to everything. A command echoes its terminal, or else prints its own environment.
pub struct Guest {
    pub runtime: Runtime,
    pub channel: Channel,
    pub files: UnixStream,
    /// What it was told to trust, as PEM.
    pub roots: Arc<OnceLock<String>>,
}

async fn reply_ok(mut stream: Stream, roots: Arc<OnceLock<String>>, vm: Arc<OwnedFd>) -> anyhow::Result<()> {
    match sbx_protocol::receive(&mut stream, sbx_protocol::MAX_REQUEST).await? {
        Request::Exec(command) if command.terminal.is_some() => return crate::echo::serve(stream).await,
        Request::Exec(command) => {
            Frame::Output(serde_json::to_vec(&command.env)?).write(&mut stream).await?;
            return Ok(Frame::Exit(0).write(&mut stream).await?);
        }
        Request::Start(identity) => drop(roots.set(identity.roots.join("\n"))),
        Request::PowerOff => return Ok(pidfd_send_signal(&vm, Signal::KILL)?),
        _ => {}
    }
    sbx_protocol::send(&mut stream, &Reply::Ok(())).await
}

impl FakeVm {
    fn of(pid: i32) -> Self {
        let process = pidfd_open(Pid::from_raw(pid).unwrap(), PidfdFlags::empty()).unwrap();
        Self { pid, process, options: qemu::split(process::words(pid, "cmdline")).1 }
    }

    fn descriptor(&self, number: &str) -> OwnedFd {
        pidfd_getfd(&self.process, number.parse().unwrap(), PidfdGetfdFlags::empty()).unwrap()
    }

    fn socket(&self, name: &str) -> UnixStream {
        let start = format!("socket,id={name},fd=");
        self.descriptor(self.options.iter().find_map(|option| option.strip_prefix(&start)).unwrap()).into()
    }

    pub fn mock_guest(self) -> Guest {
        let runtime = crate::web::runtime();
        let port = self.socket("channel");
        port.set_nonblocking(true).unwrap();
        let connected = runtime.block_on(async { Channel::to_host(tokio::net::UnixStream::from_std(port)?).await });
        let (channel, mut requests) = connected.unwrap();
        let roots = Arc::new(OnceLock::new());
        let told = roots.clone();
        let vm = Arc::new(self.process.try_clone().unwrap());
        runtime.spawn(async move {
            while let Some(stream) = requests.recv().await {
                tokio::spawn(reply_ok(stream, told.clone(), vm.clone()));
            }
        });
        Guest { runtime, channel, files: self.socket("files"), roots }
    }

    /// Runs the VM that sbx asked for, with the options that `qemu` has besides. Each descriptor keeps its number.
    #[allow(unsafe_code)]
    pub fn run(self, mut qemu: Command) -> process::Running {
        const ABOVE_ALL: i32 = 512;
        let open = std::fs::read_dir(format!("/proc/{}/fd", self.pid)).unwrap().flatten();
        let numbers = open.map(|entry| entry.file_name().into_string().unwrap());
        let take = |number: String| {
            (number.parse().unwrap(), fcntl_dupfd_cloexec(self.descriptor(&number), ABOVE_ALL).unwrap())
        };
        let passed: Vec<(i32, OwnedFd)> = numbers.map(take).filter(|(number, _)| *number > 2).collect();
        // SAFETY: the closure only makes system calls, in a child that is about to become QEMU.
        unsafe {
            qemu.pre_exec(move || {
                passed.iter().for_each(|(number, descriptor)| _ = libc::dup2(descriptor.as_raw_fd(), *number));
                Ok(())
            })
        };
        process::Running::start(qemu.args(&self.options))
    }
}
