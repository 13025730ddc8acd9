//! The scripts in `examples/`, as they are.

use crate::example::{configure, example};
use crate::mock::{KEY, Mock};
use crate::rig::Rig;
use serde_json::{Value, json};

/// A command that prints the status of a request.
fn curl(arguments: &str) -> String {
    format!("curl -sS -o /dev/null -w '%{{http_code}}\\n' {arguments}")
}

fn hosts_reached(mock: &Mock) -> Vec<String> {
    mock.requests().into_iter().map(|seen| seen.host).collect()
}

#[test]
fn an_unfamiliar_repository_is_kept_to_its_clone() {
    let mut rig = Rig::with_repository();
    let mock = Mock::start(&mut rig, "");
    configure(&rig, &mock, "memory = '512m'");
    rig.line("policy allow network allowed.test").ok();
    rig.write("sbx.toml", "allow_network = ['unlisted.test']");
    let allowed = curl("https://allowed.test/echo");
    let unlisted = curl("https://unlisted.test/echo");
    rig.write("build.sh", &format!("ls; echo two >tracked; {allowed}; {unlisted}; exit 3"));
    rig.host("git add .; git commit -qm second; touch untracked");
    rig.line("trust").ok();

    let ran = example(&rig, "unfamiliar-repository", &[".", "sh build.sh"], "");
    ran.fails(3, &[]);
    let (output, report) = ran.out.split_once("== Files").unwrap();
    assert_eq!(output, "build.sh\nsbx.toml\ntracked\n200\n403\n");
    assert!(report.contains("tracked") && report.contains("unlisted.test"), "{report}");
    assert_eq!(hosts_reached(&mock), ["allowed.test"]);
    assert_eq!(rig.host("cat tracked; git remote; git for-each-ref --format='%(refname)'"), "one\nrefs/heads/main\n");
}

#[test]
fn what_was_installed_still_works_once_the_network_is_locked() {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "");
    configure(&rig, &mock, "memory = '512m'\nregistries = { pypi = 'https://index.test/public/simple/' }");
    rig.line("policy allow network allowed.test").ok();
    rig.write("../build/answer.py", "print(42)");
    rig.write("../build/answer-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: answer\nVersion: 1\n");
    rig.write("../build/answer-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n");
    rig.write("../build/answer-1.dist-info/RECORD", "");
    let wheel = "answer-1-py3-none-any.whl";
    let files = json!([{ "filename": wheel, "url": format!("https://index.test/public/{wheel}"), "hashes": {} }]);
    let listing = json!({ "meta": { "api-version": "1.0" }, "name": "answer", "files": files });
    rig.write("public/simple/answer/index", &listing.to_string());
    rig.host(&format!("cd ../build; python3 -m zipfile -c ../project/public/{wheel} *"));

    let both = ["https://index.test/public/simple/answer/", "https://allowed.test/echo"].map(curl).join("; ");
    let install = format!("pip install -q answer; {both}");
    let command = format!("python3 -m answer >result; {both}");
    assert_eq!(example(&rig, "install-then-lock", &[&install, &command], "").ok(), "200\n200\n403\n403\n");
    assert_eq!(rig.read("result"), "42\n");
}

#[test]
fn a_custom_secret_is_sent_only_where_the_script_says() {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "");
    configure(&rig, &mock, "memory = '512m'\nallow_network = ['other.test']");

    // The mock answers 401 there to anything but the key.
    let requests = ["https://allowed.test/repos/a", "-d x https://allowed.test/repos/a", "https://other.test/repos/a"];
    let requests = requests.map(|request| curl(&format!("-H \"Authorization: Bearer $API_KEY\" {request}")));
    let command = format!("env >seen; {}", requests.join("; "));
    assert_eq!(example(&rig, "custom-secret", &["allowed.test", &command], KEY).ok(), "200\n401\n401\n");
    assert!(rig.read("seen").contains("API_KEY=") && !rig.read("seen").contains(KEY));
    assert_eq!(rig.json("secret ls"), json!([]));
}

#[test]
fn a_custom_kits_tool_follows_its_argument() {
    let rig = Rig::new();
    rig.write("../home/config.toml", "memory = '512m'\ncold = true");
    // Both lines are too long by the tool's own default, and neither by the kit's.
    rig.write("app.py", &format!("fits = '{}'\nlong = '{}'\n", "a".repeat(80), "a".repeat(100)));

    let ran = example(&rig, "custom-kit", &[".", "100"], "");
    ran.fails(1, &[]);
    assert_eq!(ran.out, "./app.py:2:101: E501 line too long (109 > 100 characters)\n");
}

#[test]
fn a_ci_job_reports_without_the_runners_token() {
    let mut rig = Rig::with_repository();
    let mock = Mock::start(&mut rig, "");
    configure(&rig, &mock, "memory = '512m'\nallow_network = ['allowed.test']");
    rig.host(&format!("git config http.extraheader 'authorization: {KEY}'"));
    rig.env.push(("GITHUB_TOKEN", KEY.into()));

    let both = ["https://allowed.test/echo", "https://unlisted.test/echo"].map(curl).join("; ");
    let command = format!("{both}; env; cat tracked .git/config /run/sandbox/source/config; exit 7");
    let ran = example(&rig, "ci-job", &["../reports", &command], "");
    ran.fails(7, &[]);
    assert!(ran.out.starts_with("200\n403\n") && ran.out.contains("\nCI=true\n"), "{ran:#?}");
    assert!(ran.out.contains("\none\n[core]") && !ran.out.contains(KEY), "{ran:#?}");
    let report = |name: &str| serde_json::from_str::<Value>(&rig.read(&format!("../reports/{name}.json"))).unwrap();
    assert_eq!(report("network")["blocked"][0]["host"], "unlisted.test");
    assert_eq!(report("packages"), json!([]));
    assert!(rig.read("../reports/audit.jsonl").contains("allowed.test"));
}

#[test]
fn three_forks_of_one_set_up_bring_back_a_commit_each() {
    let mut rig = Rig::with_repository();
    let mock = Mock::start(&mut rig, "cat ~/set-up >>work; hostname >>work; git add work; git commit -qm work");
    // Under emulation, a second vCPU in each guest costs more than it saves.
    configure(&rig, &mock, "memory = '2g'\ncpus = 1\ncold = true");
    rig.env.push(("ANTHROPIC_API_KEY", KEY.into()));

    let tasks = ["echo $RANDOM$RANDOM | tee ~/set-up", "First", "Second", "Third"];
    let output = example(&rig, "parallel-forks", &tasks, "").ok();
    assert_eq!(output.matches("MOCK_RESULT").count(), 3, "{output}");
    let set_up = output.lines().next().unwrap();
    let forks = Vec::from_iter(output.lines().filter_map(|line| line.strip_prefix("== ")));
    assert_eq!(forks.len(), 3, "{output}");
    for fork in forks {
        assert_eq!(rig.host(&format!("git show sandbox-{fork}/main:work")), format!("{set_up}\n{fork}\n"));
    }
    assert_eq!(rig.host("git status --short; git log --format=%s"), "first\n");
}
