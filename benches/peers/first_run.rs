//! The first run, from an empty cache, beside that of 0.1.0.

use crate::figures::{Must, Unit, compare, in_guest, spread, state};
use crate::rig::{self, Rig};
use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Instant;

/// The environment variable with the path of a release build of 0.1.0.
const OLD_SBX: &str = "SBX_BENCH_0_1_0";
/// Each takes minutes, and there is no cache for a first one to warm.
const ROUNDS: usize = 3;

struct Run {
    seconds: f64,
    /// The label of each step, and the seconds until the next began.
    steps: Vec<(String, f64)>,
}

fn first_run(sbx: &OsStr) -> Run {
    let mut rig = Rig::without_guest();
    rig.env.push(("SBX_CACHE_DIR", rig.root.join("cache").to_str().unwrap().into()));
    rig.env.push(("ANTHROPIC_API_KEY", "unused".into()));
    // Or this run would wait for the disk to take what the last one wrote.
    rustix::fs::sync();
    let start = Instant::now();
    let mut command = rig.program(sbx);
    command.args(["run", "claude", "--rm", "--", "--version"]);
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    // Without a terminal, each step prints one line as it begins.
    let lines = BufReader::new(child.stderr.take().unwrap()).lines();
    let lines = Vec::from_iter(lines.map(|line| (line.unwrap(), start.elapsed().as_secs_f64())));
    assert!(child.wait().unwrap().success(), "{lines:#?}");
    let seconds = start.elapsed().as_secs_f64();
    let ends = lines.iter().skip(1).map(|(_, began)| *began).chain([seconds]);
    let label = |line: &str| line.trim_start_matches("sbx: ").trim_end_matches('.').to_owned();
    Run { seconds, steps: lines.iter().zip(ends).map(|((line, began), ended)| (label(line), ended - began)).collect() }
}

pub fn measure() {
    let old_sbx = std::env::var_os(OLD_SBX).map(|path| std::fs::canonicalize(path).expect(OLD_SBX));
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let mut run_old = || theirs.extend(old_sbx.iter().map(|old| first_run(old.as_os_str()).seconds));
        if round % 2 == 1 {
            run_old();
        }
        ours.push(first_run(rig::SBX.as_ref()));
        if round % 2 == 0 {
            run_old();
        }
    }
    let work = in_guest("`sbx run claude -- --version` with an empty cache");
    let seconds = Vec::from_iter(ours.iter().map(|run| run.seconds));
    let median = spread(&seconds)[1];
    if old_sbx.is_some() {
        compare(&work, &seconds, ("0.1.0", &theirs), Unit::Seconds, Must::AtMost(0.6));
    } else {
        state(&work, &[median], Unit::Seconds, Must::Nothing);
    }
    let median_run = ours.iter().find(|run| run.seconds == median).unwrap();
    for (label, seconds) in median_run.steps.iter().filter(|(_, seconds)| *seconds >= 1.0) {
        state(&format!("Of that, from \"{label}\" to the next step"), &[*seconds], Unit::Seconds, Must::Nothing);
    }
}
