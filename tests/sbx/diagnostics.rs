//! The system log and the bug report say what went wrong, and hold no secret.

use crate::mock::{KEY, Mock, Mocked};
use crate::rig::{self, Rig};
use crate::shared::scenario;
use rustix::process::Signal;

const CANARY: &str = "tweety0canary";

/// The canary goes out in a header, a path, a query and a body, to an allowed host and to a refused one.
const REQUESTS: &str = r#"
for host in allowed.test unlisted.test; do
    curl -sS -o /dev/null -H "x-api-key: $MINE" -H "x-note: $NOTE" -d "$NOTE" "https://$host/echo/$NOTE?q=$NOTE"
done
"#;

scenario!(logs, set_up -> Mocked, [
    a_client_that_distrusts_the_ca_is_logged,
    a_refused_host_is_logged,
    the_most_verbose_log_has_no_header_body_or_secret,
    the_bug_report_has_the_log_but_no_secret,
    a_killed_vm_is_logged,
    verbose_shows_each_step_on_stderr,
    a_panic_is_logged_with_its_place,
    a_panic_counts_as_an_unclean_stop,
    a_start_with_broken_settings_does_not_log_them,
    the_log_outlives_its_sandbox,
    the_bug_report_has_a_removed_sandbox,
]);

#[test]
fn doctor_names_a_broken_project_file_and_its_report_does_not_quote_it() {
    let rig = Rig::without_guest();
    rig.write("sbx.toml", &format!("env = 'PASSWORD={CANARY}'"));
    let checks = rig.line("doctor --report ../report.txt");
    assert!(checks.out.contains("sbx.toml"));
    checks.fails(1, &[]);
    assert!(!rig.read("../report.txt").contains(CANARY));
}

#[test]
fn the_bug_report_has_a_registrys_host_but_not_its_path() {
    let rig = Rig::without_guest();
    rig.write("../home/config.toml", &format!("registries.npm = 'https://npm.test/{CANARY}/'"));
    rig.line("doctor --report ../report.txt").ok();
    let report = rig.read("../report.txt");
    assert!(report.contains("https://npm.test") && !report.contains(CANARY), "{report}");
}

fn set_up() -> Mocked {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "");
    rig.write("../home/config.toml", &format!("env = ['NOTE={CANARY}']"));
    rig.write("sbx.toml", "");
    rig.piped("secret set-custom --env MINE --value-stdin --host allowed.test", KEY).ok();
    let create = format!("create shell --name box -m 512m --allow-network allowed.test {}", mock.flags());
    let words = Vec::from_iter(create.split(' '));
    rig::finish(rig.command(&words).env("SBX_LOG", "trace"), b"").ok();
    Mocked { rig, mock }
}

fn system_log(rig: &Rig) -> String {
    rig.line("logs box --system").ok()
}

#[track_caller]
fn expect_line(rig: &Rig, words: &[&str]) {
    let has_line = || system_log(rig).lines().any(|line| words.iter().all(|word| line.contains(word)));
    rig::eventually(&format!("the log has {words:?}"), has_line);
}

fn wait_until_stopped(supervisor: i32) {
    rig::eventually("the supervisor ends", || !rig::is_alive(supervisor));
}

fn a_client_that_distrusts_the_ca_is_logged(Mocked { rig, .. }: &Mocked) {
    assert_eq!(rig.curl("https://allowed.test/echo"), "200");
    assert!(!system_log(rig).contains("does not trust"));
    let other_ca = "$(ls /usr/share/ca-certificates/mozilla/*.crt | head -1)";
    rig.sh(&format!("curl -sS --cacert {other_ca} --capath /nowhere https://allowed.test/echo")).fails(60, &[]);
    expect_line(rig, &["WARN", "allowed.test:443", "does not trust the sandbox's CA"]);
}

fn a_refused_host_is_logged(Mocked { rig, .. }: &Mocked) {
    rig.sh(REQUESTS).ok();
    expect_line(rig, &["unlisted.test", "no rule allows it"]);
}

fn the_most_verbose_log_has_no_header_body_or_secret(Mocked { rig, mock }: &Mocked) {
    let arrived = mock.last();
    assert!(arrived.target.contains(CANARY) && arrived.credential.contains(KEY));
    let log = system_log(rig);
    assert!(log.contains("DEBUG") && !log.contains(CANARY) && !log.contains(KEY), "{log}");
}

fn the_bug_report_has_the_log_but_no_secret(Mocked { rig, .. }: &Mocked) {
    rig.line("doctor --report ../report.txt").ok();
    let report = rig.read("../report.txt");
    let parts = [env!("CARGO_PKG_VERSION"), "env has 1 item", "Sandbox box", "does not trust"];
    assert!(parts.iter().all(|part| report.contains(part)), "{report}");
    assert!(!report.contains(CANARY) && !report.contains(KEY), "{report}");
}

fn a_killed_vm_is_logged(Mocked { rig, .. }: &Mocked) {
    let [supervisor, vm, _] = rig.pids("box");
    rig::kill(vm, Signal::KILL);
    wait_until_stopped(supervisor);
    expect_line(rig, &["stopped uncleanly", "VM ended", "SIGKILL"]);
}

fn verbose_shows_each_step_on_stderr(Mocked { rig, .. }: &Mocked) {
    rig.line("-v start box").fails(0, &["DEBUG sbx_cli::ui: Starting box"]);
}

fn a_panic_is_logged_with_its_place(Mocked { rig, .. }: &Mocked) {
    let [supervisor, ..] = rig.pids("box");
    rig::kill(supervisor, Signal::USR2);
    wait_until_stopped(supervisor);
    expect_line(rig, &["ERROR", "panicked at src/sandbox/supervisor/", "SIGUSR2 asked for a panic"]);
}

fn a_panic_counts_as_an_unclean_stop(Mocked { rig, .. }: &Mocked) {
    expect_line(rig, &["stopped uncleanly: its supervisor panicked"]);
}

fn a_start_with_broken_settings_does_not_log_them(Mocked { rig, .. }: &Mocked) {
    rig.write("sbx.toml", &format!("env = 'PASSWORD={CANARY}'"));
    rig.line("start box").fails(1, &["sbx.toml"]);
    rig.write("sbx.toml", "");
    expect_line(rig, &["its settings cannot be loaded"]);
    assert!(!system_log(rig).contains(CANARY));
}

fn the_log_outlives_its_sandbox(Mocked { rig, .. }: &Mocked) {
    rig.line("rm -f box").ok();
    assert!(system_log(rig).contains("panicked"));
}

fn the_bug_report_has_a_removed_sandbox(Mocked { rig, .. }: &Mocked) {
    rig.line("doctor --report ../report.txt").ok();
    let report = rig.read("../report.txt");
    assert!(report.contains("Removed sandbox box") && report.contains("panicked"), "{report}");
}
