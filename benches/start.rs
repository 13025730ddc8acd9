//! What a sandbox costs: the time to a first command, restored against cold, and the memory of twenty that are idle.

#[allow(dead_code)]
#[path = "../tests/sbx/rig.rs"]
mod rig;

use rig::Rig;
use std::time::{Duration, Instant};

const ROUNDS: usize = 5;
const IDLE: usize = 20;

fn time(rig: &Rig, words: &str) -> Duration {
    let start = Instant::now();
    rig.line(words).ok();
    start.elapsed()
}

fn main() {
    let rig = Rig::new();
    // The first round only fills the cache.
    let rounds = Vec::from_iter(
        (0..=ROUNDS).map(|_| ["", "--cold"].map(|flag| time(&rig, &format!("run shell --rm {flag} -- -c true")))),
    );
    let [restored, cold] = [0, 1].map(|index| {
        let mut times = Vec::from_iter(rounds[1..].iter().map(|round| round[index]));
        times.sort();
        times[ROUNDS / 2]
    });
    println!("restored {restored:.2?}, cold {cold:.2?}: 1/{:.1}", cold.div_duration_f64(restored));

    let alone = time(&rig, "ls");
    (0..IDLE).for_each(|number| drop(rig.line(&format!("run shell --name idle-{number} -m 1g -- -c true")).ok()));
    std::thread::sleep(Duration::from_secs(60));
    let stats = rig.json("stats");
    let running = Vec::from_iter(stats.as_array().unwrap().iter().filter(|row| row["status"] == "running"));
    let most = running.iter().map(|row| row["memory_bytes"].as_u64().unwrap() >> 20).max().unwrap();
    println!(
        "{} idle: at most {most} MiB each; ls takes {:.0?}, and {alone:.0?} with none",
        running.len(),
        time(&rig, "ls")
    );
    assert!(running.len() == IDLE && most <= 200 && restored * 10 <= cold);
}
