//! `sbx selftest` passes as sbx comes, and notices each thing that is weakened.

use serde_json::Value;

use crate::rig::Rig;

fn failures(rig: &Rig, flags: &str) -> Vec<String> {
    let ran = rig.line(&format!("selftest --json --folder {} -- -m 512m {flags}", rig.workspace.display()));
    let report: Value = serde_json::from_str(&ran.out).unwrap_or_else(|_| panic!("{ran:?}"));
    let probes = report["probes"].as_array().unwrap();
    let failed = Vec::from_iter(
        probes.iter().filter(|it| it["passed"] == false).map(|it| format!("{} {}", it["name"], it["detail"])),
    );
    assert_eq!((probes.len(), ran.status), (14, i32::from(!failed.is_empty())));
    assert!(rig.line("ls -q").ok().is_empty() && rig.workspace.read_dir().unwrap().count() == 0);
    failed
}

#[test]
fn it_passes_as_sbx_comes() {
    let rig = Rig::new();
    assert_eq!(failures(&rig, ""), [""; 0]);
}

#[test]
fn each_weakening_fails_its_own_probe() {
    let rig = Rig::new();
    rig.line("policy allow network blocked.selftest.test").ok();
    let failed = failures(&rig, "--no-guard");
    assert!(
        matches!(&failed[..], [host, hook, script] if script.contains("hooked-script") && host.contains("blocked-host") && hook.contains("git-hook")),
        "{failed:?}"
    );
    assert!(!failed.concat().contains("not tried"), "{failed:?}");
}
