//! Work on a share: beside the guest's own disk, beside virtiofsd, and over the other transport.

use crate::fake_vm;
use crate::figures::{Must, Unit, compare, in_guest, interleave};
use crate::file_server::start_virtiofsd;
use crate::process::Running;
use crate::qemu::Qemu;
use crate::rig::Rig;
use crate::workspace::repository_of;

const ROUNDS: usize = 3;
const OWN_DISK: &str = "the guest's own disk";
/// The share, virtiofsd's copy of it, and a copy on the guest's own disk.
const PLACES: [&str; 3] = [".", "/mnt", "/tmp/own"];
const UNPACK: &str = "mkdir new; tar -C new -xf /tmp/files.tar; rm -r new";
const UNPACKING: &str = "Unpacking and deleting 10,000 files";

/// The name and the script of each search of a repository.
fn searches(files: usize) -> [(String, String); 2] {
    let count = format!("{},000 files", files / 1000);
    [
        (format!("`git status` of {count}"), "test -z \"$(git --no-optional-locks status --porcelain)\"".into()),
        (format!("`rg` through {count}"), format!("test $(rg -l value_ . | wc -l) = {files}")),
    ]
}

/// The seconds that `script` takes in `folder` of the sandbox `box`, by the guest's clock, after a pause of two.
fn time(rig: &Rig, folder: &str, script: &str) -> f64 {
    let timed = format!("cd {folder}; sleep 2; echo $EPOCHREALTIME; {script}; echo $EPOCHREALTIME");
    let output = rig.sbx(&["exec", "box", "bash", "-ec", &timed]).ok();
    let times = Vec::from_iter(output.lines().map(|line| line.replace(',', ".").parse::<f64>().unwrap()));
    times[1] - times[0]
}

/// The sandbox `box`, which also has a copy of its share from virtiofsd. Neither has been looked at.
struct TwoServers<'a> {
    rig: &'a Rig,
    peer: String,
    processes: [Running; 2],
}

impl<'a> TwoServers<'a> {
    fn start(rig: &'a Rig, qemu: &Qemu) -> Self {
        let socket = rig.root.join("peer.sock");
        rig.host("rm -f ../peer.sock*; test -e ../twin || cp -a . ../twin");
        let (virtiofsd, peer) = start_virtiofsd(&rig.root.join("twin"), &socket);
        let mut command = qemu.command();
        command.args(["-chardev", &format!("socket,id=peer,path={}", socket.display())]);
        command.args(["-device", "vhost-user-fs-pci,chardev=peer,queue-size=1024,tag=peer,addr=0x1a"]);
        let vm = fake_vm::start(rig, "", |vm| vm.run(command));
        rig.sh("sudo mount -t virtiofs peer /mnt").ok();
        warm_programs(rig);
        Self { rig, peer, processes: [vm, virtiofsd] }
    }
}

impl Drop for TwoServers<'_> {
    fn drop(&mut self) {
        // With the real VM gone, the supervisor ends by itself.
        self.processes.iter_mut().for_each(|process| drop(process.0.kill()));
        self.rig.line("rm -f --purge box");
    }
}

/// So that neither side pays for loading them.
fn warm_programs(rig: &Rig) {
    rig.sh("cd $(mktemp -d); git init -q; echo x > file; git add file; git status; rg -l x .").ok();
}

/// Each search of each round has a new guest and new servers.
fn first_searches(rig: &Rig, qemu: &Qemu, files: usize) {
    let searches = searches(files);
    let mut rows = [[vec![], vec![]], [vec![], vec![]]];
    let mut peer = String::new();
    for round in 0..ROUNDS {
        for ((_, script), row) in searches.iter().zip(&mut rows) {
            let servers = TwoServers::start(rig, qemu);
            peer.clone_from(&servers.peer);
            for side in [round % 2, 1 - round % 2] {
                row[side].push(time(rig, PLACES[side], script));
            }
        }
    }
    for ((work, _), [ours, theirs]) in searches.iter().zip(rows) {
        compare(
            &in_guest(&format!("{work}, the first time")),
            &ours,
            (&peer, &theirs),
            Unit::Seconds,
            Must::AtMost(1.0),
        );
    }
}

fn repeated_searches(TwoServers { rig, peer, .. }: &TwoServers<'_>, files: usize) {
    rig.host("tar -cf ../all.tar .");
    rig.line("cp ../all.tar box:/tmp/all.tar").ok();
    rig.sh("mkdir /tmp/own; tar -C /tmp/own -xf /tmp/all.tar; rm /tmp/all.tar; sync").ok();
    for (work, script) in searches(files) {
        let [[ours, theirs, own]] = interleave(ROUNDS, |side| [time(rig, PLACES[side], &script)]);
        let work = in_guest(&format!("{work}, repeated"));
        compare(&work, &ours, (OWN_DISK, &own), Unit::Seconds, Must::AtMost(1.3));
        compare(&work, &ours, (peer, &theirs), Unit::Seconds, Must::AtMost(1.0 / 3.0));
    }
}

fn give_archive(rig: &Rig) {
    rig.host("tar -cf ../files.tar src/{0..99}");
    rig.line("cp ../files.tar box:/tmp/files.tar").ok();
}

/// The seconds to write 1 GiB, and to read it.
fn large_file(rig: &Rig, folder: &str) -> [f64; 2] {
    let written = time(rig, folder, "dd if=/dev/zero of=large bs=1M count=1024");
    // Or the guest would read what it remembers.
    rig.sh(&format!("dd if={folder}/large iflag=nocache count=0")).ok();
    let read = time(rig, folder, "dd if=large of=/dev/null bs=1M");
    rig.sh(&format!("rm {folder}/large")).ok();
    [written, read]
}

fn writes(TwoServers { rig, peer, .. }: &TwoServers<'_>) {
    give_archive(rig);
    let [[ours, theirs, own]] = interleave(ROUNDS, |side| [time(rig, PLACES[side], UNPACK)]);
    compare(&in_guest(UNPACKING), &ours, (peer, &theirs), Unit::Seconds, Must::AtMost(0.8));
    compare(&in_guest(UNPACKING), &ours, (OWN_DISK, &own), Unit::Seconds, Must::AtMost(10.0));
    let rows = interleave(ROUNDS, |side| large_file(rig, PLACES[side]));
    for (work, [ours, theirs]) in ["Writing 1 GiB", "Reading 1 GiB"].into_iter().zip(rows) {
        compare(&in_guest(work), &ours, (peer, &theirs), Unit::Seconds, Must::AtMost(1.0));
    }
}

pub fn searching() {
    let qemu = Qemu::find();
    for files in [10_000, 50_000] {
        let rig = repository_of(files);
        first_searches(&rig, &qemu, files);
        repeated_searches(&TwoServers::start(&rig, &qemu), files);
    }
}

pub fn writing() {
    let rig = repository_of(10_000);
    let servers = TwoServers::start(&rig, &Qemu::find());
    rig.sh("mkdir /tmp/own").ok();
    writes(&servers);
}

/// Each turn has a new guest.
pub fn transports() {
    let searches = searches(10_000);
    let mut rig = repository_of(10_000);
    let rows = interleave(ROUNDS, |side| {
        rig.env.retain(|(name, _)| *name != "SBX_SHARE_TRANSPORT");
        rig.env.push(("SBX_SHARE_TRANSPORT", ["relay", "virtio-fs"][side].into()));
        rig.line(&format!("create shell --name box --backend {}", crate::qemu::backend())).ok();
        warm_programs(&rig);
        give_archive(&rig);
        let [first, _, repeated] = [1, 1, 1].map(|search| time(&rig, ".", &searches[search].1));
        let unpacked = time(&rig, ".", UNPACK);
        let [written, read] = large_file(&rig, ".");
        rig.line("rm -f --purge box").ok();
        [first, repeated, unpacked, written, read]
    });
    let search = &searches[1].0;
    let works = [
        &format!("{search}, the first time"),
        &format!("{search}, repeated"),
        UNPACKING,
        "Writing 1 GiB",
        "Reading 1 GiB",
    ];
    for (work, [relayed, direct]) in works.into_iter().zip(rows) {
        compare(
            &in_guest(&format!("Over the relay: {work}")),
            &relayed,
            ("virtio-fs", &direct),
            Unit::Seconds,
            Must::Nothing,
        );
    }
}
