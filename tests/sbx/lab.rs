//! Runs other tests of this program again, on KVM, in the lab. It is here since it needs this program's tests.

use crate::nested_kvm::{Lab, STALL};
use crate::rig;

/// `SBX_LAB="BACKEND TEST..."` chooses others.
const DEFAULT_CHOICE: &str = "kvm essentials:: lifecycle::kernel_panic:: snapshots::pausing::";

#[test]
#[ignore = "slow: nested emulation takes about ten minutes"]
fn the_same_checks_pass_on_kvm() {
    let choice = std::env::var("SBX_LAB").unwrap_or(DEFAULT_CHOICE.into());
    let words: Vec<&str> = choice.split_whitespace().collect();
    let (backend, filters) = words.split_first().expect("SBX_LAB names a backend");
    let needs = Vec::from_iter(["qemu", "claude"].into_iter().filter(|entry| choice.contains(entry)));
    let lab = Lab::start(&needs);
    let arguments = [filters, &["--test-threads=1"]].concat();
    let run = || rig::finish_within(rig::LONG_TIMEOUT, &mut lab.run_self(backend, &arguments), b"");

    let mut ran = run();
    if ran.out.contains(STALL) {
        rig::report(&rig::test_name(), "a boot stalled in the lab, so its tests are run once more");
        ran = run();
    }
    assert!(ran.status == 0, "tests failed in the lab, on {backend}:\n{}{}", ran.out, ran.err);
    for filter in filters {
        let is_chosen = |line: &str| line.starts_with("test ") && line.contains(filter);
        assert!(ran.out.lines().any(is_chosen), "no test in the lab matches {filter}:\n{}", ran.out);
    }
}
