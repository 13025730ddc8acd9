//! The file server, with the guard and undo on, beside virtiofsd. There is no VM, so all the time is the host's.

use crate::fake_vm::{self, FakeVm};
use crate::figures::{Must, Unit, compare, interleave};
use crate::fuse::{CreateIn, EntryOut, IoctlIn, MAX_DATA, OpenOut, ROOT, Transfer, file_type, opcode, open_flag};
use crate::process::{Running, cpu_seconds};
use crate::rig::{self, Rig};
use crate::tools;
use crate::vhost_frontend::FrontEnd;
use sbx_protocol::shares::{CALL_IOCTL, Call};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use zerocopy::FromBytes;

pub const PER_FOLDER: usize = 100;
const FILES: usize = 10_000;

/// Makes `count` files like `src/7/42.c` in `root`.
pub fn fill(root: &Path, count: usize, content: impl Fn(usize) -> String) {
    for number in 0..count {
        let folder = root.join(format!("src/{}", number / PER_FOLDER));
        (number % PER_FOLDER == 0).then(|| std::fs::create_dir_all(&folder).unwrap());
        std::fs::write(folder.join(format!("{}.c", number % PER_FOLDER)), content(number)).unwrap();
    }
}

pub fn source_text(number: usize) -> String {
    String::from_iter((0..20).map(|line| format!("int value_{number}_{line}(void) {{ return {line}; }}\n")))
}

/// Serves `folder` at `socket`, and returns its name. `auto` trusts attributes for one second.
pub fn start_virtiofsd(folder: &Path, socket: &Path) -> (Running, String) {
    let program = tools::from_debian().join("virtiofsd");
    let mut command = Command::new(&program);
    command.args("--cache auto --sandbox none --seccomp none --inode-file-handles=prefer --log-level error".split(' '));
    command.arg(format!("--translate-uid=map:1000:{}:1", rustix::process::getuid().as_raw()));
    command.arg(format!("--translate-gid=map:1000:{}:1", rustix::process::getgid().as_raw()));
    let running = Running::start(command.arg("--shared-dir").arg(folder).arg("--socket-path").arg(socket));
    rig::eventually("virtiofsd listens", || socket.exists());
    (running, format!("virtiofsd {}", tools::version(&program)))
}

/// The first share of a server.
pub struct Share {
    vhost_frontend: FrontEnd,
    root: u64,
    /// Whether the guest asks it to open and close files.
    opens_files: bool,
}

const OPEN: u32 = 14;

fn name(text: &str) -> Vec<u8> {
    [text.as_bytes(), &[0]].concat()
}

impl Share {
    pub fn of_sbx(socket: &UnixStream) -> Self {
        let mut share = Self {
            vhost_frontend: FrontEnd::connect(socket.try_clone().unwrap()).unwrap(),
            root: ROOT,
            opens_files: false,
        };
        share.root = share.look_up(ROOT, "0");
        share
    }

    fn look_up(&mut self, folder: u64, text: &str) -> u64 {
        let node = self.vhost_frontend.ask::<EntryOut>(opcode::LOOKUP, folder, &(), &name(text)).0.node;
        assert_ne!(node, 0, "{text}");
        node
    }

    /// Of the files that [`fill`] made.
    pub fn look_up_all(&mut self, count: usize) -> Vec<u64> {
        let top = self.look_up(self.root, "src");
        let mut nodes = Vec::new();
        for folder in 0..count / PER_FOLDER {
            let folder = self.look_up(top, &folder.to_string());
            nodes.extend((0..PER_FOLDER).map(|file| self.look_up(folder, &format!("{file}.c"))));
        }
        nodes
    }

    fn close(&mut self, node: u64, handle: u64) {
        if self.opens_files {
            self.vhost_frontend.ask::<()>(opcode::RELEASE, node, &[handle, 0, 0], &[]);
        }
    }

    /// As init does at the end of a command.
    fn report_closed(&mut self, node: u64) {
        for call in [Call::Closed(vec![node]), Call::Settle].iter().filter(|_| !self.opens_files) {
            let request = IoctlIn { command: CALL_IOCTL, ..IoctlIn::default() };
            self.vhost_frontend.ask::<()>(opcode::IOCTL, ROOT, &request, &serde_json::to_vec(call).unwrap());
        }
    }

    /// In so many `pieces` of one `size`.
    fn read(&mut self, node: u64, pieces: usize, size: usize) {
        let handle =
            if self.opens_files { self.vhost_frontend.ask::<OpenOut>(OPEN, node, &[0u32; 2], &[]).0.handle } else { 0 };
        for offset in (0..pieces).map(|piece| (piece * size) as u64) {
            let wanted = Transfer { handle, offset, size: size as u32, ..Transfer::default() };
            assert_eq!(self.vhost_frontend.ask::<()>(opcode::READ, node, &wanted, &[]).1, size);
        }
        self.close(node, handle);
    }

    fn write(&mut self, file: &str, pieces: usize, piece: &[u8]) -> u64 {
        let how =
            CreateIn { flags: open_flag::WRONLY | open_flag::EXCL, mode: file_type::REGULAR | 0o644, unused: [0; 2] };
        let (made, _) = self.vhost_frontend.ask::<[u8; 144]>(opcode::CREATE, self.root, &how, &name(file));
        let (EntryOut { node, .. }, rest) = EntryOut::read_from_prefix(&made).unwrap();
        let handle = OpenOut::read_from_bytes(rest).unwrap().handle;
        for offset in (0..pieces).map(|number| (number * piece.len()) as u64) {
            let given = Transfer { handle, offset, size: piece.len() as u32, ..Transfer::default() };
            assert_eq!(self.vhost_frontend.ask::<u32>(opcode::WRITE, node, &given, piece).0, given.size);
        }
        self.close(node, handle);
        self.report_closed(node);
        node
    }

    fn delete(&mut self, file: &str, node: u64) {
        self.vhost_frontend.ask::<()>(opcode::UNLINK, self.root, &(), &name(file));
        self.vhost_frontend.tell(opcode::FORGET, node, &1u64, &[]);
    }
}

pub fn measure() {
    let rig = Rig::new();
    let twin = rig.root.join("twin");
    let socket = rig.root.join("peer.sock");
    [&rig.workspace, &twin].iter().for_each(|root| fill(root, FILES, source_text));
    let (guest, (virtiofsd, peer)) = (fake_vm::start(&rig, "", FakeVm::mock_guest), start_virtiofsd(&twin, &socket));
    let theirs = Share {
        vhost_frontend: FrontEnd::connect(UnixStream::connect(socket).unwrap()).unwrap(),
        root: ROOT,
        opens_files: true,
    };
    let mut shares = [Share::of_sbx(&guest.files), theirs];
    let pids = [rig.pids("box")[2], virtiofsd.pid()];
    let piece = vec![7; MAX_DATA];

    let rows = interleave(5, |side| {
        let share = &mut shares[side];
        let mut nodes = Vec::new();
        let mut large = 0;
        let cost = |count: usize, work: &mut dyn FnMut()| {
            let before = cpu_seconds(pids[side]);
            work();
            (cpu_seconds(pids[side]) - before) / count as f64
        };
        let costs = [
            cost(3 * FILES, &mut || (0..3).for_each(|_| nodes = share.look_up_all(FILES))),
            cost(FILES, &mut || nodes.iter().for_each(|node| share.read(*node, 1, 512))),
            cost(FILES / 2, &mut || {
                for file in (0..FILES / 2).map(|number| format!("new-{number}.c")) {
                    let node = share.write(&file, 1, &piece[..512]);
                    share.delete(&file, node);
                }
            }),
            cost(1, &mut || large = share.write("large", 1024, &piece)),
            cost(1, &mut || share.read(large, 1024, MAX_DATA)),
        ];
        share.delete("large", large);
        costs
    });
    let works =
        ["look a file up", "open, read and close one", "create, write and delete one", "write 1 GiB", "read 1 GiB"];
    for (work, [ours, theirs]) in works.into_iter().zip(rows) {
        compare(
            &format!("The file server's CPU time to {work}"),
            &ours,
            (&peer, &theirs),
            Unit::Seconds,
            Must::Nothing,
        );
    }
}
