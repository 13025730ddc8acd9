//! Our monitor beside QEMU with KVM, in the lab: the time to a first command, and the VM process's own memory.

#[path = "../tests/sbx/laboratory.rs"]
mod laboratory;
#[allow(dead_code)]
#[path = "../tests/sbx/rig.rs"]
mod rig;

use rig::Rig;
use std::time::{Duration, Instant};

const ROUNDS: usize = 5;
const BACKENDS: [&str; 2] = ["kvm", "qemu"];

/// The resident KiB of every mapping but the guest's RAM, shared libraries included.
fn own_memory(pid: i32) -> u64 {
    let (mut total, mut is_ram) = (0, false);
    for line in std::fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap().lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Rss:", size, _] if !is_ram => total += size.parse::<u64>().unwrap(),
            [first, ..] if !first.ends_with(':') => {
                is_ram = line.contains("memfd:sbx-ram") || line.contains("memfd:memory-backend")
            }
            _ => {}
        }
    }
    total
}

fn measure(backend: &str) -> (Duration, u64) {
    let rig = Rig::new();
    let start = Instant::now();
    let ran = rig.line(&format!("run shell --cold --name box --backend {backend} --cpus 2 -m 512m -- -c true"));
    let time = start.elapsed();
    if ran.err.contains(laboratory::STALL) {
        println!("{backend}: a boot stalled, and is left out");
        return measure(backend);
    }
    ran.ok();
    // So that every device has had work to do.
    let ran = rig.sh("head -c 1M /dev/urandom | tee shared ~/own; sync");
    let console = || std::fs::read_to_string(rig.folder_of("box").join("console.log"));
    assert!(ran.status == 0, "{backend}: {}{:?}", ran.err, console());
    (time, own_memory(rig.pids("box")[1]))
}

fn main() {
    if std::env::args().all(|argument| argument != "inside") {
        return assert!(laboratory::Lab::start(&["qemu"]).run_self("kvm", &["inside"]).status().unwrap().success());
    }
    // The first round only fills the lab's page cache.
    let rounds: Vec<_> = (0..=ROUNDS).map(|_| BACKENDS.map(measure)).collect();
    let medians = [0, 1].map(|index| {
        let (mut times, memory): (Vec<_>, Vec<_>) = rounds[1..].iter().map(|round| round[index]).unzip();
        times.sort();
        let most = *memory.iter().max().unwrap() as f64 / 1024.0;
        println!(
            "{}: {:.1?} to a first command ({:.1?} to {:.1?}), {most:.1} MiB",
            BACKENDS[index],
            times[ROUNDS / 2],
            times[0],
            times[ROUNDS - 1]
        );
        times[ROUNDS / 2]
    });
    println!("kvm takes {:.2} of qemu's time", medians[0].div_duration_f64(medians[1]));
}
