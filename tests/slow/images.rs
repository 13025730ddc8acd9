//! A day's work on OCI images: one that is like Debian's, and one like Alpine.

use crate::mock::{KEY, Mock};
use crate::registry::{Registry, alpine_like, digest};
use crate::rig::Rig;
use crate::shared::scenario;
use serde_json::json;

/// The base without its toolchains and its user. Debian's images name their mirror in that file.
const EXPORT: &str = r#"
userdel -f agent; rm /etc/sudoers.d/agent; mv /etc/apt/sources.list.d/sbx.sources /etc/apt/sources.list.d/debian.sources
tar -cf layer.tar -C / --exclude 'usr/lib/gcc' --exclude 'usr/lib/modules' --exclude 'usr/lib/python*' --exclude '*.a' \
    --exclude 'libnode*' --exclude 'libicu*' --exclude usr/include --exclude usr/libexec/gcc --exclude usr/share/nodejs \
    --exclude usr/share/doc --exclude usr/share/locale --exclude 'var/lib/apt/lists/*' bin etc lib lib64 sbin usr var
"#;

#[test]
fn a_debian_image_from_docker_save_installs_packages_and_trusts_the_sandbox() {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "true");
    rig.line("create shell --name maker").ok();
    rig.sbx(&["exec", "-u", "0", "maker", "sh", "-ec", EXPORT]).ok();
    let layer = digest(&std::fs::read(rig.workspace.join("layer.tar")).unwrap());
    rig.write(
        "config.json",
        &json!({"architecture": "amd64", "os": "linux", "rootfs": {"diff_ids": [layer]}}).to_string(),
    );
    rig.write("manifest.json", &json!([{"Config": "config.json", "Layers": ["layer.tar"]}]).to_string());
    rig.host("tar -cf ../saved.tar --remove-files *");

    let network = format!("--allow-network allowed.test {}", mock.flags());
    rig.line(&format!("create shell --name box --image ../saved.tar {network}")).ok();
    rig.sh("sudo apt-get update -q --error-on=any; sudo apt-get install -qy hello; hello; sudo -V | grep Sudoers").ok();
    // The proxy itself refuses the second, under the sandbox's CA.
    assert_eq!([rig.curl("https://allowed.test/echo"), rig.curl("https://unlisted.test/")], ["200", "403"]);
}

struct Musl {
    rig: Rig,
    registry: Registry,
    layers: [Vec<u8>; 2],
    image: String,
}

scenario!(musl, set_up -> Musl, [it_is_paused, it_is_made_a_template, an_update_leaves_a_sandbox_on_the_old_image]);

fn push(registry: &Registry, [lower, upper]: &[Vec<u8>; 2], release: &str) -> String {
    registry.push_image("musl", "amd64", json!({"Env": [release]}), &[lower, upper])
}

fn set_up() -> Musl {
    let mut rig = Rig::new();
    let registry = Registry::start(&mut rig);
    let layers = alpine_like(&rig);
    let image = push(&registry, &layers, "RELEASE=1");
    rig.line(&format!("create shell --name box -m 512m --disk 1g --image {image}")).ok();
    Musl { rig, registry, layers, image }
}

fn run(rig: &Rig, flags: &str) -> String {
    rig.piped(&format!("run shell --rm -m 512m {flags}"), "echo $RELEASE; cat ~/file || :").ok()
}

fn it_is_paused(Musl { rig, .. }: &Musl) {
    rig.sh("sudo modprobe tun; test -c /dev/net/tun; echo kept | tee ~/file >/dev/shm/memory").ok();
    rig.line("pause box").ok();
    assert_eq!(rig.sh("cat /dev/shm/memory").ok(), "kept\n");
}

fn it_is_made_a_template(Musl { rig, .. }: &Musl) {
    for command in ["save box tools", "export tools", "rm tools", "load tools.tar.gz"] {
        rig.line(&format!("template {command}")).ok();
    }
    assert_eq!(run(rig, "-t tools"), "1\nkept\n");
}

fn an_update_leaves_a_sandbox_on_the_old_image(Musl { rig, registry, layers, image }: &Musl) {
    push(registry, layers, "RELEASE=2");
    assert_eq!(run(rig, &format!("--image {image}")), "1\n");
    let kept = || {
        let rows = rig.json("df");
        let is_image = |row: &&serde_json::Value| row["name"].as_str().unwrap().starts_with("image-");
        rows.as_array().unwrap().iter().filter(is_image).filter(|row| row["reclaimable"] == false).count()
    };
    rig.line(&format!("prepare --update --image {image}")).ok();
    assert_eq!((run(rig, &format!("--image {image}")), rig.sh("echo $RELEASE").ok()), ("2\n".into(), "1\n".into()));
    assert_eq!(kept(), 1);
    rig.line("rm -f --purge box").ok();
    assert_eq!(kept(), 0);
}

#[test]
fn claude_code_takes_a_turn_on_a_musl_image() {
    let mut rig = Rig::new();
    let (registry, [lower, upper]) = (Registry::start(&mut rig), alpine_like(&rig));
    let image = registry.push_image("musl", "amd64", json!({"Env": ["PATH=/opt/bin"]}), &[&lower, &upper]);
    let mock = Mock::start(&mut rig, "hello > made-by-agent");
    rig.env.push(("ANTHROPIC_API_KEY", KEY.into()));
    rig.line(&format!("run claude --cold -m 2g --image {image} {} -- -p go", mock.flags())).ok();
    assert_eq!(rig.read("made-by-agent"), "linked with musl\n");
}
