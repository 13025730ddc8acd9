//! What a guest can reach, with real clients. The proxy's own tests have the tables of rules.
//!
//! The tests share a sandbox. Its rules are reset for each, but not its log, so none of them may allow `unlisted.test`.

use crate::mock::{KEY, Mock, Mocked};
use crate::rig::{self, Rig};
use crate::shared::Shared;
use sbx_sandbox::client::asking::Asker;
use std::sync::MutexGuard;
use std::time::Duration;

const GLOBAL_RULES: &str = "../home/policy.toml";
const OWN_RULES: &str = "../home/sandboxes/box/policy.toml";
const FIRST_RULES: &str = "../first-rules.toml";

static SANDBOX: Shared<Mocked> = Shared::new(|| {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "true");
    let rules = "--allow-network allowed.test,denied.test --deny-network denied.test";
    rig.line(&format!("create shell --name box -m 512m {rules} {}", mock.flags())).ok();
    rig.write(FIRST_RULES, &rig.read(OWN_RULES));
    Mocked { rig, mock }
});

/// With the rules that it was made with.
fn sandbox() -> MutexGuard<'static, Mocked> {
    let sandbox = SANDBOX.lock();
    // An empty file would take effect only after a while.
    sandbox.rig.write(GLOBAL_RULES, "# No rules.\n");
    sandbox.rig.write(OWN_RULES, &sandbox.rig.read(FIRST_RULES));
    sandbox
}

/// The request gets a 403, never arrives, and adds nothing to the log of what was allowed.
#[track_caller]
fn assert_blocked(Mocked { rig, mock }: &Mocked, request: &str) {
    let passed = || {
        let mut allowed = rig.logged("box", "allowed");
        allowed.sort();
        (mock.requests().len(), allowed)
    };
    let before = passed();
    assert_eq!(rig.curl(request), "403", "{request}");
    assert_eq!(passed(), before, "{request}");
}

#[track_caller]
fn assert_logged(rig: &Rig, list: &str, host: &str) {
    let hosts = rig.logged("box", list);
    assert!(hosts.iter().any(|logged| logged == host), "{host} is not among the {list}: {hosts:?}");
}

/// Opens an endless stream from `host`, runs `cut` once it flows, and waits for it to break.
#[track_caller]
fn assert_stream_is_cut(rig: &Rig, host: &str, cut: impl FnOnce()) {
    let marker = tempfile::tempdir_in(&rig.workspace).unwrap();
    let begun = marker.path().join("begun");
    // A stream that is never cut ends with curl's status for a timeout, 28.
    let script = format!("curl -sN -m 120 https://{host}/events | {{ read -r first; touch {begun:?}; cat; }}");
    std::thread::scope(|scope| {
        let stream = scope.spawn(|| rig.sh(&script));
        rig::eventually("the stream begins", || begun.exists());
        cut();
        let ended = stream.join().unwrap();
        assert!(![0, 28].contains(&ended.status), "{ended:?}");
    });
}

/// The id of the approval that a refused request to `host` leaves waiting.
#[track_caller]
fn ask_for(rig: &Rig, host: &str) -> String {
    assert_eq!(rig.curl(&format!("https://{host}/echo")), "403");
    let waiting = rig.json("policy approval ls");
    waiting.as_array().unwrap().iter().find(|row| row["host"] == host).unwrap()["id"].as_str().unwrap().into()
}

/// Runs one curl while requests wait, and `answer` once the user would have heard of it. Returns curl's status.
fn curl_and_answer(rig: &Rig, request: &str, answer: &str) -> String {
    let folder = rig.workspace.join("../home/sandboxes/box");
    let sandbox = sbx_sandbox::Sandbox { name: "box".parse().unwrap(), folder };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    rig.line("start box").ok();
    let asker = runtime.block_on(Asker::open(&sandbox, Duration::from_secs(600))).unwrap();
    std::thread::scope(|scope| {
        let curl = scope.spawn(|| rig.curl(request));
        let announced = runtime.block_on(async { tokio::time::timeout(Duration::from_secs(100), asker.next()).await });
        assert_eq!(announced, Ok(Some(())));
        assert!(rig.line("policy approval ls").ok().contains("waiting now; GET /echo\n"));
        rig.line(answer).ok();
        curl.join().unwrap()
    })
}

#[test]
fn the_guest_has_no_network_device() {
    assert_eq!(sandbox().rig.sh("ls /sys/class/net").ok(), "lo\n");
}

#[test]
fn an_allowed_host_is_reached() {
    let Mocked { rig, mock } = &*sandbox();
    let before = mock.requests().len();
    // 401 is the mock's own response to a request with no key.
    assert_eq!(rig.curl("https://allowed.test/"), "401");
    assert_eq!(mock.requests().len(), before + 1);
    assert_logged(rig, "allowed", "allowed.test");
}

#[test]
fn an_unlisted_host_is_blocked() {
    let sandbox = sandbox();
    assert_blocked(&sandbox, "https://unlisted.test/");
    assert_logged(&sandbox.rig, "blocked", "unlisted.test");
}

#[test]
fn a_refusal_says_how_to_allow_the_host() {
    let refusal = sandbox().rig.sh("curl -sS https://unlisted.test/").ok();
    assert!(refusal.starts_with("Blocked by network policy: domain unlisted.test:443\n"), "{refusal}");
    assert!(refusal.contains("sbx policy allow network unlisted.test:443 --sandbox box"), "{refusal}");
}

#[test]
fn a_deny_wins_over_an_allow() {
    let sandbox = sandbox();
    assert_blocked(&sandbox, "https://denied.test/");
    assert_blocked(&sandbox, "http://denied.test/");
    assert_logged(&sandbox.rig, "blocked", "denied.test");
}

#[test]
fn an_ip_address_with_no_rule_is_blocked() {
    let sandbox = sandbox();
    assert_blocked(&sandbox, "http://192.0.2.1/");
    assert_blocked(&sandbox, "https://[2001:db8::1]/");
    assert_logged(&sandbox.rig, "blocked", "192.0.2.1");
}

#[test]
fn a_denied_sni_is_blocked_on_a_connection_to_an_allowed_host() {
    let sandbox = sandbox();
    // The connection itself may be logged as allowed.
    assert_eq!(sandbox.rig.curl("https://allowed.test/echo"), "200");
    assert_blocked(&sandbox, "-k https://denied.test/ --connect-to ::allowed.test:");
}

#[test]
fn a_port_of_the_host_needs_a_rule() {
    let sandbox = sandbox();
    let port = sandbox.mock.port;
    let request = format!("-k https://host.sbx.internal:{port}/");
    assert_blocked(&sandbox, &request);
    sandbox.rig.line(&format!("policy allow network localhost:{port} --sandbox box")).ok();
    assert_eq!(sandbox.rig.curl(&request), "401");
}

#[test]
fn each_name_for_the_host_gets_the_decision_that_check_gives() {
    let Mocked { rig, mock } = &*sandbox();
    for (effect, check_status, http_status) in [("allow", 0, "200"), ("deny", 1, "403")] {
        rig.line(&format!("policy {effect} network host.docker.internal:{}", mock.port)).ok();
        for host in ["host.sbx.internal", "host.docker.internal"] {
            rig.line(&format!("policy check network {host}:{} --sandbox box", mock.port)).fails(check_status, &[]);
            assert_eq!(rig.curl(&format!("http://{host}:{}/echo", mock.port)), http_status, "{effect} {host}");
        }
    }
}

#[test]
fn a_new_allow_takes_effect_at_once() {
    let rig = &sandbox().rig;
    rig.line("policy check network other.test --sandbox box").fails(1, &[]);
    rig.line("policy allow network other.test --sandbox box").ok();
    rig.line("policy check network other.test --sandbox box").ok();
    assert_eq!(rig.curl("https://other.test/"), "401");
}

#[test]
fn a_new_global_deny_takes_effect_at_once() {
    let rig = &sandbox().rig;
    rig.line("policy deny network *.test").ok();
    assert_eq!(rig.curl("https://allowed.test/"), "403");
}

#[test]
fn a_broken_policy_file_leaves_the_old_rules_in_force() {
    let rig = &sandbox().rig;
    rig.line("policy deny network *.test").ok();
    assert_eq!(rig.curl("https://allowed.test/"), "403");
    rig.write(GLOBAL_RULES, "[[rule");
    rig.sh("curl -sS https://allowed.test/ | grep -q Blocked")
        .fails(0, &["keeps its old rules", "policy.toml, line 1"]);
}

#[test]
fn a_proxy_setting_changes_only_the_name_that_is_refused() {
    let sandbox = sandbox();
    assert_blocked(&sandbox, "-x http://proxy.test:3128 http://denied.test/");
    assert_logged(&sandbox.rig, "blocked", "proxy.test");
}

#[test]
fn a_path_rule_blocks_only_its_path() {
    let rig = &sandbox().rig;
    rig.line("policy deny network allowed.test --path /echo/admin/** --sandbox box").ok();
    assert_eq!(rig.curl("https://allowed.test/echo/admin/x"), "403");
    assert_eq!(rig.curl("https://allowed.test/echo/other"), "200");
}

#[test]
fn a_rule_that_expires_takes_its_connections_with_it() {
    let rig = &sandbox().rig;
    // The stream begins under a lasting rule, so that the other can be short.
    rig.line("policy allow network other.test").ok();
    assert_stream_is_cut(rig, "other.test", || {
        rig.line("policy allow network other.test --for 4s --sandbox box").ok();
        rig.line("policy rm network other.test").ok();
    });
    assert_eq!(rig.curl("https://other.test/echo"), "403");
}

#[test]
fn a_rule_that_is_removed_takes_its_connections_with_it() {
    let rig = &sandbox().rig;
    rig.line("policy allow network other.test --sandbox box").ok();
    assert_stream_is_cut(rig, "other.test", || {
        rig.line("policy rm network --resource other.test --sandbox box").ok();
    });
}

#[test]
fn an_approval_holds_once_or_for_the_sandbox() {
    let rig = &sandbox().rig;
    let id = ask_for(rig, "index.test");
    for (decision, second) in [("once", "403"), ("--option allow", "200")] {
        rig.line(&format!("policy approval respond {id} {decision}")).ok();
        assert_eq!([(); 2].map(|()| rig.curl("https://index.test/echo")), ["200", second], "{decision}");
    }
}

#[test]
fn an_approval_for_always_makes_a_global_rule() {
    let rig = &sandbox().rig;
    ask_for(rig, "other.test");
    rig.line("policy approval respond other.test always").ok();
    rig.line("policy check network other.test").ok();
}

#[test]
fn a_host_that_is_allowed_for_reading_asks_again_for_a_write() {
    let rig = &sandbox().rig;
    let id = ask_for(rig, "other.test");
    rig.line(&format!("policy approval respond {id} sandbox --read-only")).ok();
    assert_eq!(["", "-d a "].map(|body| rig.curl(&format!("{body}https://other.test/echo"))), ["200", "403"]);
    assert!(rig.line("policy approval ls").ok().contains("POST other.test:443/echo"));
    rig.line("policy approval respond other.test dismiss").ok();
}

#[test]
fn an_approval_for_the_project_holds_for_its_other_sandboxes_until_it_is_removed() {
    let rig = &sandbox().rig;
    ask_for(rig, "other.test");
    rig.line("policy approval respond other.test project").ok();
    assert_eq!(rig.curl("https://other.test/echo"), "200");
    assert!(rig.line("policy check network other.test").ok().contains("(this project)"));
    rig.line("policy rm network other.test").fails(1, &["no rule about other.test for all sandboxes"]);
    rig.line("policy rm network other.test --project").ok();
    assert_eq!(rig.curl("https://other.test/echo"), "403");
}

#[test]
fn the_summary_leaves_out_a_host_that_has_been_allowed_since() {
    let rig = &sandbox().rig;
    let script =
        "curl -s https://other.test https://unlisted.test; touch asked; until [ -e answered ]; do sleep 0.2; done";
    rig.write("blocked.sh", script);
    std::thread::scope(|scope| {
        let run = scope.spawn(|| rig.line("run box -- blocked.sh"));
        rig::eventually("both are refused", || rig.workspace.join("asked").exists());
        rig.line("policy allow network other.test --read-only").ok();
        rig.write("answered", "");
        run.join().unwrap().fails(0, &["blocked: unlisted.test ("]);
    });
}

#[test]
fn a_waiting_request_follows_the_answer_with_no_retry() {
    let rig = &sandbox().rig;
    for (answer, status) in [
        ("policy approval respond other.test once --read-only", "200"),
        ("policy approval respond other.test dismiss", "403"),
        ("policy allow network other.test --sandbox box", "200"),
    ] {
        assert_eq!(curl_and_answer(rig, "https://other.test/echo?a=1", answer), status, "{answer}");
    }
}

#[test]
fn a_denied_host_waits_for_no_approval() {
    let rig = &sandbox().rig;
    assert_eq!(rig.curl("https://denied.test/echo"), "403");
    ask_for(rig, "unlisted.test");
    assert!(rig.json("policy approval ls").as_array().unwrap().iter().all(|row| row["host"] != "denied.test"));
}

#[test]
fn a_new_key_goes_at_once_to_its_own_host_alone() {
    let rig = &sandbox().rig;
    rig.line("policy allow network api.anthropic.com --sandbox box").ok();
    rig.piped("secret set anthropic --sandbox box", KEY).ok();
    let post =
        |key: &str, host: &str| rig.curl(&format!("-d '{{}}' -H \"x-api-key: {key}\" https://{host}/v1/messages"));
    assert_eq!(post("$ANTHROPIC_API_KEY", "api.anthropic.com"), "200");
    assert_eq!(post("$ANTHROPIC_API_KEY", "allowed.test"), "401");
    assert_eq!(post("a-strangers-key", "api.anthropic.com"), "403");
}

#[test]
fn the_rules_outlive_a_killed_proxy() {
    let rig = &sandbox().rig;
    rig::kill(rig.pids("box")[0], rustix::process::Signal::KILL);
    assert_eq!([rig.curl("https://denied.test/echo"), rig.curl("https://allowed.test/echo")], ["403", "200"]);
}
