//! An OCI image from a real registry as the base.

use crate::mock::Mock;
use crate::registry::{Registry, alpine_like};
use crate::rig::{Ran, Rig};
use crate::shared::scenario;
use serde_json::json;

const LOOK: &str = r#"
hello; echo "$FROM_IMAGE $HOME"; id; sudo id -u; sudo -Eu node A=b sh -c 'echo $USER $A'
test ! -e /etc/gone; stat -c '%n %u:%g %h' /opt/old/*
wget -qO /dev/null http://allowed.test/echo; grep -qxF "$(tail -n 2 "$NODE_EXTRA_CA_CERTS" | head -n 1)" /etc/ssl/cert.pem
echo written >from-guest
"#;

struct Pushed {
    rig: Rig,
    mock: Mock,
    /// Stopped once the image is in the cache.
    registry: Option<Registry>,
    layers: [Vec<u8>; 2],
    image: String,
}

scenario!(musl, set_up -> Pushed, [
    an_image_that_cannot_run_is_refused,
    a_missing_tag_is_named,
    a_layer_with_the_wrong_digest_is_refused,
    a_missing_login_is_named,
    it_boots_with_no_registry_once_it_is_prepared,
    cp_works_on_it,
]);

fn set_up() -> Pushed {
    let mut rig = Rig::new();
    let registry = Registry::start(&mut rig);
    let mock = Mock::start(&mut rig, "true");
    let layers = alpine_like(&rig);
    let process = json!({"Env": ["PATH=/opt/bin:/bin", "FROM_IMAGE=yes", "HOME=/root"]});
    let image = registry.push_image("musl", "amd64", process, &[&layers[0], &layers[1]]);
    Pushed { rig, mock, registry: Some(registry), layers, image }
}

fn prepare(rig: &Rig, image: &str) -> Ran {
    rig.line(&format!("prepare --image {image}"))
}

fn an_image_that_cannot_run_is_refused(Pushed { rig, registry, layers: [lower, upper], .. }: &Pushed) {
    let registry = registry.as_ref().unwrap();
    prepare(rig, &registry.push_image("arm", "arm64", json!({}), &[lower]))
        .fails(1, &["another architecture", "arm64"]);
    prepare(rig, &registry.push_image("bare", "amd64", json!({}), &[upper])).fails(1, &["no /bin/sh"]);
}

fn a_missing_tag_is_named(Pushed { rig, image, .. }: &Pushed) {
    prepare(rig, &format!("{image}-typo")).fails(1, &["has no", "name and tag"]);
}

fn a_layer_with_the_wrong_digest_is_refused(Pushed { rig, registry, layers: [_, upper], image, .. }: &Pushed) {
    let stored = registry.as_ref().unwrap().stored(upper);
    std::fs::write(&stored, vec![0; upper.len()]).unwrap();
    let ran = prepare(rig, image);
    std::fs::write(&stored, upper).unwrap();
    ran.fails(1, &["does not match the digest"]);
}

fn a_missing_login_is_named(Pushed { rig, image, .. }: &Pushed) {
    let login = rig.read("../docker/config.json");
    rig.write("../docker/config.json", "{}");
    let ran = prepare(rig, image);
    rig.write("../docker/config.json", &login);
    ran.fails(1, &["wants a login", "docker login"]);
}

fn it_boots_with_no_registry_once_it_is_prepared(Pushed { rig, mock, registry, image, .. }: &mut Pushed) {
    prepare(rig, image).ok();
    *registry = None;
    let flags = format!("--name box --cold -m 512m --image {image} --allow-network allowed.test {}", mock.flags());
    let run = ["run", "shell"].into_iter().chain(flags.split(' ')).chain(["--", "-ec", LOOK]);
    assert_eq!(
        rig.sbx(&Vec::from_iter(run)).ok(),
        "linked with musl\nyes /home/agent\nuid=1000(agent) gid=1000(agent) groups=50(tools),1000(agent)\n0\nnode b\n\
         /opt/old/new 7:8 2\n/opt/old/twin 7:8 2\n"
    );
}

fn cp_works_on_it(Pushed { rig, .. }: &Pushed) {
    rig.line("cp from-guest box:/tmp/copy").ok();
    rig.line("cp box:/tmp/copy back").ok();
    assert_eq!(rig.read("back"), "written\n");
}
