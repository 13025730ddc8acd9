//! Our VMM beside QEMU with KVM. Where guests are emulated, both run in the lab.

use crate::commands::{self, IDLE, MOST_IDLE_MEMORY, WATCHED};
use crate::figures::{self, Must, Unit, interleave};
use crate::nested_kvm::{Lab, STALL};
use crate::process::{RESIDENT, own_memory};
use crate::rig::{self, Rig};
use std::time::Instant;

/// The argument with which the benchmark runs itself in the lab.
pub const INSIDE: &str = "inside-the-lab";
const BACKENDS: [&str; 2] = ["kvm", "qemu"];
/// The seconds after which a start is taken to have stalled. sbx gives up by itself only until init has answered.
const PATIENCE: &str = "120";

pub fn measure() {
    if !rig::is_emulated() {
        return compare("");
    }
    if !Lab::start(&["qemu"]).run_self("kvm", &[INSIDE]).status().unwrap().success() {
        figures::note_miss();
    }
}

/// The time to a first command, and the VM's own memory. In the lab, a boot now and then stalls or crashes on either side.
fn start(rig: &Rig, flags: &str) -> [f64; 2] {
    let attempt = |_| {
        let words = format!("run shell --name box --cpus 2 -m 512m {flags} -- -c true");
        let start = Instant::now();
        let ran = rig::finish(
            rig.program("timeout").args(["-sKILL", PATIENCE, rig::SBX]).args(words.split_whitespace()),
            b"",
        );
        let is_sound =
            ran.status == 0 && ![STALL, "trying again", "booting cold"].iter().any(|it| ran.err.contains(it));
        let mut figures = None;
        if is_sound {
            figures = Some([start.elapsed().as_secs_f64(), own_memory(rig.pids("box")[1], RESIDENT)]);
        } else {
            eprintln!("a start with {flags} is left out: {}", ran.err);
        }
        rig.line("rm -f --all").ok();
        figures
    };
    (0..4).find_map(attempt).expect("one of four starts is sound")
}

/// `mark` follows the name of each row.
pub fn compare(mark: &str) {
    let rig = Rig::new();
    let peer = "QEMU with KVM";
    let [boot, memory, restore] = interleave::<2, _>(3, |side| {
        let [[boot, memory], [restore, _]] =
            ["--cold", ""].map(|flag| start(&rig, &format!("--backend {} {flag}", BACKENDS[side])));
        [boot, memory, restore]
    });
    for (work, [ours, theirs], most) in [("boot", boot, 1.0), ("restore", restore, 0.5)] {
        let work = format!("sbx's VMM, from {work} to a first command{mark}");
        figures::compare(&work, &ours, (peer, &theirs), Unit::Seconds, Must::AtMost(most));
    }
    figures::compare(
        "Its resident memory, the guest's aside",
        &memory[0],
        (peer, &memory[1]),
        Unit::Bytes,
        Must::Nothing,
    );
}

/// Outside the lab, the part `idle` measures this. One vCPU each, since two now and then stall there.
pub fn idle_memory() {
    let rig = Rig::new();
    for number in 0..IDLE {
        rig.line(&format!("run shell --name box-{number} --backend kvm --cpus 1 -m 1g -- -c true")).ok();
    }
    std::thread::sleep(WATCHED);
    let memory = commands::memory_of_running(&rig);
    assert_eq!(memory.len(), IDLE);
    let work = format!("Host memory of an idle 1 GiB sandbox on sbx's VMM, the highest of {IDLE} †");
    figures::state(&work, &memory, Unit::Bytes, Must::AtMost(MOST_IDLE_MEMORY));
}
