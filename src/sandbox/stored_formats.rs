//! Opens what sbx once stored, from `tests/data/formats/`. A private format has its test beside it.

use crate::config::Config;
use crate::model::lease::Lease;
use crate::model::sandbox::Sandbox;
use crate::model::store::Store;
use crate::model::{jobs, lease, usage};
use crate::project::{Project, Trust};
use crate::{client, removal};
use regex::Regex;
use sbx_audit::Filter;
use sbx_base::arch::Arch;
use sbx_base::size::Size;
use sbx_kit::Pins;
use sbx_mcp::{Catalog, Place};
use sbx_packages::Unlisted;
use sbx_policy::{PolicyFile, Preset};
use sbx_testing::Fixtures;
use std::path::{Path, PathBuf};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/formats");

/// Each format's source file, its type if it is a `Format`, a version, and that version's fixture.
const INDEX: &[(&str, &str, u32, &str)] = &[
    ("api/tokens.rs", "Stored", 1, "home/api.json"),
    ("audit/lib.rs", "", 1, "home/audit/demo/head"),
    ("audit/hmac.rs", "Stored", 1, "home/audit-key.json"),
    ("sandbox/build/host_check/mod.rs", "Verdicts", 1, "cache/host-checks.json"),
    ("sandbox/config.rs", "", 1, "home/config.toml"),
    ("image/lib.rs", "Manifest", 1, "home/sandboxes/demo/image/manifest.json"),
    ("kit/descriptor.rs", "", 1, "greeter/kit.toml"),
    ("kit/pins.rs", "Stored", 1, "home/kits/pins.json"),
    ("mcp/lib.rs", "Catalog", 1, "home/mcp.json"),
    ("packages/cache.rs", "", 1, "cache/packages/1"),
    ("policy/file.rs", "", 1, "home/policy.toml"),
    ("sandbox/project/mod.rs", "", 1, "project/sbx.toml"),
    ("sandbox/project/trust.rs", "Trust", 1, "home/trusted.json"),
    ("proxy/ca.rs", "Stored", 1, "home/sandboxes/demo/ca.json"),
    ("proxy/counters.rs", "Summary", 1, "home/sandboxes/demo/network.json"),
    ("sandbox/model/run.rs", "Run", 1, "home/sandboxes/demo/run.json"),
    ("sandbox/transfer/fetch.rs", "Fetched", 1, "home/sandboxes/cloned/fetched.json"),
    ("sandbox/model/activity.rs", "Foreground", 1, "home/sandboxes/cloned/foreground.json"),
    ("sandbox/model/activity.rs", "Head", 1, "home/sandboxes/cloned/head.json"),
    ("sandbox/model/jobs.rs", "Jobs", 1, "home/sandboxes/demo/jobs/jobs.json"),
    ("sandbox/model/lease.rs", "Lease", 1, "lease.json"),
    ("sandbox/model/limits.rs", "Usage", 1, "home/sandboxes/demo/usage.json"),
    ("packages/lockfiles/record.rs", "Names", 1, "home/sandboxes/demo/locked.json"),
    ("sandbox/machine/memory_snapshot.rs", "Manifest", 1, "home/sandboxes/demo/memory/memory.json"),
    ("sandbox/model/folder_ids/mod.rs", "Records", 1, "folders.json"),
    ("sandbox/model/snapshot_store.rs", "Label", 1, "tools.tar.gz"),
    ("sandbox/model/spec.rs", "Spec", 1, "home/sandboxes/demo/sandbox.json"),
    ("secrets/budget.rs", "Spent", 1, "home/spent.json"),
    ("secrets/store.rs", "Store", 1, "home/secrets.json"),
    ("workspace/changes/event_log.rs", "", 1, "home/sandboxes/demo/changes/ledger.jsonl"),
    ("workspace/changes/event_log.rs", "", 2, "changes-2/ledger.jsonl"),
    ("workspace/git/authorship.rs", "", 1, "sbx-authorship"),
];

/// Those with a `VERSION` that is of nothing which sbx keeps.
const NOT_STORED: [(&str, &str); 3] =
    [("init/keystore/format.rs", ""), ("sandbox/rpc.rs", ""), ("base/versioned_file.rs", "Sample")];

/// `demo` is paused, and `cloned` is stopped.
pub fn fixture_sandbox(fixtures: &Fixtures, name: &str) -> Sandbox {
    Store::new(&fixtures.home()).get(&name.parse().unwrap()).unwrap()
}

/// Each Rust file's path beneath `src/`, and its text.
fn sources() -> Vec<(String, String)> {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let paths = walkdir::WalkDir::new(top).into_iter().map(|entry| entry.unwrap().into_path());
    let read = |path: PathBuf| {
        (path.strip_prefix(top).unwrap().to_str().unwrap().into(), std::fs::read_to_string(path).unwrap())
    };
    paths.filter(|path| path.extension().is_some_and(|ending| ending == "rs")).map(read).collect()
}

fn texts<T: ToString>(items: impl IntoIterator<Item = T>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

#[test]
fn every_format_has_a_fixture_of_its_present_version() {
    let declaration = r#"(?:impl (?:\w+::)*Format for (\w+) \{\s*(?://.*\s*)*)?const VERSION: (?:u32|&str) = "?(\d+)"#;
    let declaration = Regex::new(declaration).unwrap();
    let mut found = Vec::new();
    for (file, text) in sources() {
        for parts in declaration.captures_iter(&text) {
            let name = parts.get(1).map_or("", |name| name.as_str());
            let version = parts[2].parse::<u32>().unwrap();
            let has_one = INDEX.iter().any(|row| (row.0, row.1, row.2) == (&*file, name, version));
            assert!(
                has_one || NOT_STORED.contains(&(&*file, name)),
                "version {version} of {name} in {file} has no fixture; docs/releasing.md says how to add one"
            );
            found.push((file.clone(), name.to_owned()));
        }
    }
    for &(file, name, _, fixture) in INDEX {
        assert!(found.contains(&(file.into(), name.into())), "{file} has no format {name}");
        assert!(Path::new(FOLDER).join(fixture).exists(), "{fixture} is missing");
    }
}

#[test]
fn the_users_settings_and_rules_open() {
    let fixtures = Fixtures::new();
    let config = Config::load(&fixtures.home()).unwrap();
    assert_eq!((config.cpus, config.memory), (Some(1), Some(Size::mib(512))));
    assert_eq!(texts(config.deny_network), ["telemetry.example.com"]);
    let all = PolicyFile::load(&fixtures.home().policy()).unwrap();
    assert_eq!(texts(all.preset), ["agent-only"]);
    assert_eq!(texts(all.entries), ["allow api.example.com GET /v1/**", "allow localhost:18473"]);
    let own = PolicyFile::load(&fixture_sandbox(&fixtures, "demo").policy_path()).unwrap();
    assert_eq!((own.packages.unlisted, own.entries.len()), (Some(Unlisted::Deny), 2));
}

#[test]
fn a_lease_opens_and_its_sandbox_goes_once_that_has_passed() {
    let fixtures = Fixtures::new();
    let store = Store::new(&fixtures.home());
    let sandbox = fixture_sandbox(&fixtures, "cloned");
    std::fs::rename(fixtures.path("lease.json"), sandbox.folder.join("lease.json")).unwrap();
    let lease = lease::load(&sandbox).unwrap().unwrap();
    assert_eq!([lease.server.to_string(), lease.expires.to_string()], ["default", "2026-12-27T11:05:30Z"]);
    let lasts = |expires: &str| {
        lease::save(&sandbox, &Lease { expires: expires.parse().unwrap(), ..lease.clone() }).unwrap();
        removal::sweep(&store);
        lease::load(&sandbox).unwrap().is_some()
    };
    assert_eq!(["9000-01-01T00:00:00Z", "2000-01-01T00:00:00Z"].map(lasts), [true, false]);
}

#[test]
fn a_project_that_was_trusted_still_is() {
    let fixtures = Fixtures::new();
    let trust = Trust::open(&Trust::path(&fixtures.home()));
    let project = Project::load(&fixtures.path("project/sbx.toml"));
    let standing = trust.unwrap().judge(Path::new("/srv/demo/project/sbx.toml"), project.unwrap(), &Preset::default());
    assert_eq!(standing.waiting, [""; 0]);
    assert_eq!(texts(standing.rules().entries), ["allow docs.example.com", "deny ads.example.com"]);
}

#[test]
fn a_kit_opens_and_has_the_pin_that_it_had() {
    let fixtures = Fixtures::new();
    let pins = Pins::new(&fixtures.home(), Arch::HOST);
    let pinned = pins.list().unwrap().remove(0);
    let files = pins.bundle(&pinned).unwrap().pack().unwrap();
    assert_eq!(format!("sha256:{}", sbx_base::hash::sha256(&files)), pinned.pin);
    let reference = fixtures.path("greeter").to_str().unwrap().parse().unwrap();
    let fresh = pins.find(&Default::default(), &reference, true, &sbx_base::progress::Silent).unwrap().origin;
    assert_eq!(fresh.pin, pinned.pin);
    assert_eq!(sbx_kit::KitRef::of(fresh).unwrap().kit().unwrap().description, "Says hello");
}

#[test]
fn a_secret_opens_with_what_it_has_spent() {
    let fixtures = Fixtures::new();
    let record = sbx_secrets::Store::open(&fixtures.home().state).unwrap().secrets.remove("DEMO_TOKEN").unwrap();
    assert_eq!(serde_json::to_value(&record.value).unwrap()["kept"]["file"], "made-up-value");
    let budget = record.budget(&fixtures.home().state).unwrap();
    assert_eq!((budget.spent().unwrap(), budget.requests), (1, 5));
    assert_eq!(texts(record.custom.unwrap().hosts), ["localhost:18473"]);
}

#[test]
fn the_mcp_servers_open() {
    let fixtures = Fixtures::new();
    let catalog = Catalog::open(&Catalog::path(&fixtures.home())).unwrap();
    let notes = catalog.get("notes").unwrap();
    let wiki = catalog.get("wiki").unwrap();
    assert_eq!(notes.place.target(), "notes-server --stdio");
    assert_eq!(texts(notes.entries()), ["allow notes.example.com"]);
    assert!(matches!(wiki.place, Place::Host { .. }) && wiki.tools.are_restricted());
}

#[test]
fn the_audit_log_verifies_and_goes_on() {
    let fixtures = Fixtures::new();
    let log = sbx_audit::Log::new(&fixtures.home());
    let verified = || log.verify(None).map(|report| (report.logs, report.records, report.findings.len())).unwrap();
    assert_eq!(verified(), (3, 43, 0));
    let filter = Filter { decisions: vec![sbx_audit::Decision::Deny], ..Filter::default() };
    let mut denied = Vec::new();
    let note = |record: sbx_audit::Record| {
        denied.extend(record.host);
        Ok(())
    };
    log.reader(filter).read(note).unwrap();
    assert_eq!(denied, ["blocked.example.com"]);
    log.record("demo", &[sbx_audit::Event::new(sbx_audit::Kind::Lifecycle, "resume")]).unwrap();
    assert_eq!(verified(), (3, 44, 0));
}

#[test]
fn a_sandbox_and_a_clone_open() {
    let fixtures = Fixtures::new();
    let demo = fixture_sandbox(&fixtures, "demo");
    let spec = demo.spec().unwrap();
    let usage = usage::load(&demo).unwrap();
    assert_eq!(
        (spec.working_folder(), spec.memory, &*spec.labels["team"]),
        ("/srv/demo/project", Size::mib(512), "docs")
    );
    assert_eq!((&*spec.kits.refs()[1].args["greeting"], spec.limits.max_upload), ("hi", Some(Size::mib(1024))));
    assert_eq!((usage.written, usage.sent, usage.received), (16, 271, 627));
    let sbx_image::Manifest { id, arch, registries, .. } = demo.image().manifest().unwrap();
    assert_eq!(arch, Arch::Amd64);
    assert_eq!(
        (&*id, registries.npm.unwrap().as_str()),
        ("05600d97d0faeb5a9cb99d7bf210f620", "https://npm.example.com/")
    );
    assert_eq!(fixture_sandbox(&fixtures, "cloned").spec().unwrap().clone.unwrap().top, "/srv/demo/project");
}

#[test]
fn a_network_log_opens() {
    let fixtures = Fixtures::new();
    let log = client::read_network_log(&Store::new(&fixtures.home()), &"demo".parse().unwrap()).unwrap();
    assert_eq!((&*log.allowed[0].host, log.allowed[0].count), ("localhost", 2));
    assert_eq!((&*log.blocked[0].host, log.waiting.len()), ("blocked.example.com", 1));
}

#[tokio::test]
async fn a_job_opens_with_its_output() {
    use sbx_protocol::frame::Frame;
    let fixtures = Fixtures::new();
    let demo = fixture_sandbox(&fixtures, "demo");
    let job = jobs::newest_detached(&demo).unwrap().unwrap();
    assert_eq!((job.status, &*job.command[0]), (Some(3), "bash"));
    let log = std::fs::read(&demo.job_logs(job.number)[1]).unwrap();
    let mut rest = &log[..];
    assert_eq!(Frame::read(&mut rest).await.unwrap(), Frame::Output("out\n".into()));
    assert_eq!(Frame::read(&mut rest).await.unwrap(), Frame::ErrorOutput("err\n".into()));
}
