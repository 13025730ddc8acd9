//! Where the minutes of a first run go.

use crate::figures::{Must, Unit, in_guest, state};
use crate::rig::Rig;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Instant;

pub fn measure() {
    let mut rig = Rig::new();
    rig.env.push(("SBX_CACHE_DIR", rig.root.join("cache").to_str().unwrap().into()));
    rig.env.push(("ANTHROPIC_API_KEY", "unused".into()));
    let start = Instant::now();
    let mut command = rig.command(&["run", "claude", "--rm", "--", "--version"]);
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    // Without a terminal, each step prints one line as it begins.
    let mut steps = Vec::from_iter(
        BufReader::new(child.stderr.take().unwrap()).lines().map(|line| (line.unwrap(), Instant::now())),
    );
    assert!(child.wait().unwrap().success(), "{steps:#?}");
    steps.push((String::new(), Instant::now()));
    let work = in_guest("`sbx run claude -- --version` with an empty cache");
    state(&work, &[start.elapsed().as_secs_f64()], Unit::Seconds, Must::Nothing);
    for ((line, began), (_, ended)) in
        steps.iter().zip(&steps[1..]).filter(|(step, next)| (next.1 - step.1).as_secs() > 0)
    {
        state(
            &format!("Of that: {}", line.trim_start_matches("sbx: ").trim_end_matches('.')),
            &[(*ended - *began).as_secs_f64()],
            Unit::Seconds,
            Must::Nothing,
        );
    }
}
