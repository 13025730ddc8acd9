//! A host checks itself once, and what fails is done without. The failures here are written into its record.

use crate::private_cache::private_cache;
use crate::rig::{self, Rig};
use crate::shared::scenario;
use serde_json::{Value, json};

struct Host {
    rig: Rig,
    cache: tempfile::TempDir,
}

scenario!(checks, set_up -> Host, [
    they_run_once,
    a_sandbox_keeps_its_architecture,
    a_guest_that_fails_is_not_started,
    a_file_server_that_fails_gets_no_writable_share,
    one_that_lets_a_guest_out_gets_no_share_at_all,
    a_paused_sandbox_keeps_its_programs_until_the_host_can_restore,
    a_host_that_cannot_restore_boots_cold_and_does_not_pause,
    the_bug_report_names_the_check,
    prepare_checks_again,
]);

fn set_up() -> Host {
    let mut rig = Rig::new();
    let cache = private_cache(&["qemu"]);
    rig.env.push(("SBX_CACHE_DIR", cache.path().display().to_string()));
    Host { rig, cache }
}

impl Host {
    fn fails_check(&self, check: &str) {
        let path = self.cache.path().join("host-checks.json");
        let mut record: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        record["verdicts"][0]["failures"] = json!([{ "check": check, "reason": "planted" }]);
        std::fs::write(path, record.to_string()).unwrap();
    }

    fn doctor(&self) -> String {
        self.rig.line("doctor").ok().lines().find(|line| line.contains("self-check")).unwrap().into()
    }
}

fn they_run_once(host: &Host) {
    assert!(host.doctor().contains("not run yet"));
    let has_checked = || host.rig.line("-v prepare").err.contains("Checking this host");
    assert_eq!([has_checked(), has_checked()], [true, false]);
    assert!(host.doctor().ends_with(&format!("tcg with an {} guest: passed", rig::arch())));
}

fn a_sandbox_keeps_its_architecture(Host { rig, .. }: &Host) {
    rig.line("create shell --name box --cpus 1 -m 512m --cold").ok();
    let (own, other) = if rig::arch() == "amd64" { ("amd64", "arm64") } else { ("arm64", "amd64") };
    rig.line(&format!("create shell --name box --arch {other}")).fails(1, &[&format!("box is {own}, not {other}")]);
    rig.line(&format!("create shell --name box --arch {own}")).ok();
    assert_eq!(rig.json("inspect box")["arch"], own);
    rig.line("stop box").ok();
}

fn a_guest_that_fails_is_not_started(host: &Host) {
    host.fails_check("timers");
    host.rig.line("start box").fails(1, &["the check of a guest's timers (planted)", "sbx prepare"]);
    host.rig.line("doctor").fails(1, &[]);
}

fn a_file_server_that_fails_gets_no_writable_share(host: &Host) {
    host.fails_check("file_operations");
    host.rig.line("start box").fails(1, &["only with :ro", "the check of file operations"]);
    host.rig.write("file", "readable");
    assert_eq!(host.rig.line("run shell .:ro --rm --cold --cpus 1 -m 512m -- -c cat<file").ok(), "readable");
}

fn one_that_lets_a_guest_out_gets_no_share_at_all(host: &Host) {
    host.fails_check("containment");
    host.rig.line("create shell .:ro --name other").fails(1, &["cannot share", "the check of containment"]);
}

fn a_paused_sandbox_keeps_its_programs_until_the_host_can_restore(host: &Host) {
    let rig = &host.rig;
    rig.line("prepare").ok();
    rig.line("create shell --name box --cold").ok();
    rig.sh("echo kept > /dev/shm/in-memory").ok();
    rig.line("pause box").ok();
    host.fails_check("restore");
    rig.line("start box").fails(1, &["box stays paused", "sbx stop box"]);
    rig.line("prepare").ok();
    assert_eq!(rig.sh("cat /dev/shm/in-memory").ok(), "kept\n");
    rig.line("stop box").ok();
}

fn a_host_that_cannot_restore_boots_cold_and_does_not_pause(host: &Host) {
    host.fails_check("restore");
    host.rig.sh("true").ok();
    let mut entries = host.cache.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    assert!(entries.all(|name| !name.to_str().unwrap().starts_with("booted-")));
    host.rig.line("pause box").fails(1, &["the check of saving and restoring", "sbx stop box"]);
}

fn the_bug_report_names_the_check(Host { rig, .. }: &Host) {
    rig.line("doctor --report ../report").ok();
    assert!(rig.read("../report").contains("failed the check of saving and restoring (planted)"));
}

fn prepare_checks_again(host: &Host) {
    host.rig.line("prepare").ok();
    assert!(host.doctor().ends_with("passed"));
}
