//! Kits that need a build or a registry of their own.

use crate::registry::Registry;
use crate::rig::Rig;
use serde_json::json;

const MIXIN: &str = include_str!("../data/mixin.yaml");

#[test]
fn a_failed_install_shows_its_output_each_time() {
    let rig = Rig::new();
    rig.write("kit/kit.toml", "[install]\nscript = 'echo half way; curl -f http://unlisted.test'");
    let ran = rig.line("create shell --kit ./kit --yes");
    ran.fails(1, &["cannot install kit", "half way", "refused unlisted.test:80"]);
    assert_eq!(rig.json("ls"), json!([]));
    // Nothing of it was cached.
    rig.line("create shell --kit ./kit").fails(1, &["Installing kit", "half way"]);
}

#[test]
fn a_v2_kit_is_read_from_a_registry() {
    let mut rig = Rig::new();
    let registry = Registry::start(&mut rig);
    let spec = registry.push_blob("old", "application/vnd.docker.sandbox.kit.v2.spec+yaml", MIXIN.as_bytes());
    let old = registry.push_manifest("old", json!({"config": spec, "layers": []}));
    assert_eq!(rig.json(&format!("kit inspect oci://{old}"))["credentials"][0]["hosts"], json!(["allowed.test"]));
}

#[test]
fn a_v3_kit_from_a_registry_is_pinned() {
    let mut rig = Rig::new();
    let registry = Registry::start(&mut rig);
    let push = |host: &str| {
        let policy = json!({"type": "com.docker.sandbox/network-policy@1", "config": {"runtime": {"allow": [host]}}});
        let text = json!({"schemaVersion": "3", "kind": "mixin", "capabilities": [policy]}).to_string();
        let config = registry.push_blob("new", "application/vnd.oci.empty.v1+json", b"{}");
        let annotations = json!({"vnd.docker.sandbox.kit.descriptor": text});
        registry.push_manifest("new", json!({"config": config, "layers": [], "annotations": annotations}))
    };
    let new = push("first.test");
    assert!(rig.line(&format!("kit update {new} --yes")).ok().starts_with("sha256:"));
    push("second.test");
    assert_eq!(rig.json(&format!("kit inspect {new}"))["hosts"], json!(["first.test"]));
    rig.line(&format!("kit rm {new}")).ok();
    assert_eq!(rig.json(&format!("kit inspect {new}"))["hosts"], json!(["second.test"]));
}
