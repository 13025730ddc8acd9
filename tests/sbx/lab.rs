//! Runs other tests of this program again, on KVM, in the lab.

use crate::nested_kvm::{Lab, STALL};
use crate::rig;

/// `SBX_LAB="BACKEND TEST..."` chooses others.
const USUAL: &str = "kvm essentials:: a_guest_that_panics programs_go_on";

#[test]
fn the_same_checks_pass_on_kvm() {
    let choice = std::env::var("SBX_LAB").unwrap_or(USUAL.into());
    let words: Vec<&str> = choice.split_whitespace().collect();
    let needs = Vec::from_iter(["qemu", "claude", "codex"].into_iter().filter(|entry| choice.contains(entry)));
    let lab = Lab::start(&needs);
    let run = || rig::finish(&mut lab.run_self(words[0], &[&words[1..], &["--test-threads=1"]].concat()), b"");
    let output = Some(run()).filter(|first| !first.out.contains(STALL)).unwrap_or_else(|| {
        eprintln!("a boot stalled in the lab; trying once more");
        run()
    });
    println!("{}{}", output.out, output.err);
    assert!(output.status == 0 && output.out.matches(" ... ok").count() >= words.len() - 1);
}
