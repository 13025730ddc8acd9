//! The tests' own support code, where a fault would hide others.

use crate::rig::{self, Rig};
use crate::shared::Scenario;
use std::process::Command;
use std::time::Duration;

#[test]
fn a_boot_retry_shows_in_a_passing_run() {
    const NAME: &str = "harness::a_boot_retry_shows_in_a_passing_run";
    const IS_INNER_RUN: &str = "SBX_TEST_INNER_RUN";
    if std::env::var_os(IS_INNER_RUN).is_some() {
        let rig = Rig::without_guest();
        rig.host("echo 'unforeseen; trying again' >&2");
        rig::expecting_boot_retry(|| rig.host("echo 'provoked; trying again' >&2"));
        return;
    }
    let mut inner = Command::new(std::env::current_exe().unwrap());
    inner.args(["--exact", NAME]).env(IS_INNER_RUN, "1");
    let ran = rig::expecting_boot_retry(|| rig::finish(&mut inner, b""));
    assert_eq!((ran.status, ran.err.trim()), (0, &*format!("RETRY in {NAME}: unforeseen; trying again")));
}

#[test]
#[should_panic(expected = "did not end within")]
fn a_hung_command_fails() {
    rig::finish_within(Duration::from_millis(50), Command::new("sleep").arg("999"), b"");
}

#[test]
fn a_failed_step_fails_only_its_own_test() {
    static SCENARIO: Scenario<u32> = Scenario::new(
        || 0,
        &[("count", |runs| *runs += 1), ("fail", |_| panic!("on purpose")), ("check", |runs| assert_eq!(*runs, 1))],
    );
    let passes = |step| std::panic::catch_unwind(|| SCENARIO.check(module_path!(), step)).is_ok();
    assert_eq!(["count", "check", "fail", "count"].map(passes), [true, true, false, true]);
}

#[test]
fn a_dropped_rig_leaves_nothing() {
    let rig = Rig::without_guest();
    let root = rig.root.clone();
    let pid = rig.host("sleep 999 >/dev/null 2>&1 & echo $!").trim().parse().unwrap();
    rig::eventually("it runs", || rig::is_alive(pid));
    drop(rig);
    assert!(!root.exists());
    rig::eventually("it is killed", || !rig::is_alive(pid));
}
