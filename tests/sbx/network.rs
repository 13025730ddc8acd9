//! What a guest can reach.

use crate::mock::{KEY, Mock};
use crate::rig::{self, Rig};

fn status(rig: &Rig, arguments: &str) -> String {
    rig.sh(&format!("curl -sS -m 60 -o /dev/null -w '%{{http_code}}' {arguments}")).ok()
}

#[test]
fn only_what_is_allowed_gets_through_and_the_rest_is_logged() {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "true");
    rig.line(&format!(
        "create shell --name box --allow-network allowed.test,denied.test --deny-network denied.test {}",
        mock.flags()
    ))
    .ok();
    assert_eq!(rig.sh("ls /sys/class/net").ok(), "lo\n");

    // 401 is the mock's own answer to a request with no key.
    assert_eq!(status(&rig, "https://allowed.test/"), "401");
    let refusal = rig.sh("curl -sS https://unlisted.test/").ok();
    assert!(refusal.starts_with("Blocked by network policy: domain unlisted.test:443\n"), "{refusal}");
    assert!(refusal.contains("sbx policy allow network unlisted.test:443 --sandbox box"), "{refusal}");
    for refused in [
        "https://denied.test/",
        "http://denied.test/",
        "http://192.0.2.1/",
        "https://[2001:db8::1]/",
        "-k https://denied.test/ --connect-to ::allowed.test:",
    ] {
        assert_eq!(status(&rig, refused), "403", "{refused}");
    }
    let own_port = format!("-k https://host.sbx.internal:{}/", mock.port);
    assert_eq!(status(&rig, &own_port), "403");
    assert_eq!(mock.requests().len(), 1);
    let blocked = rig.logged("box", "blocked");
    assert!(
        ["unlisted.test", "denied.test", "192.0.2.1"].iter().all(|host| blocked.contains(&host.to_string())),
        "{blocked:?}"
    );
    assert_eq!(rig.logged("box", "allowed"), ["allowed.test"]);

    // Rules take effect at once, and `check` agrees with the proxy.
    rig.line("policy check network unlisted.test --sandbox box").fails(1, &[]);
    rig.line(&format!("policy allow network unlisted.test,localhost:{} --sandbox box", mock.port)).ok();
    rig.line("policy check network unlisted.test --sandbox box").ok();
    assert_eq!((status(&rig, "https://unlisted.test/"), status(&rig, &own_port)), ("401".into(), "401".into()));
    rig.line("policy deny network *.test").ok();
    assert_eq!(status(&rig, "https://allowed.test/"), "403");
    rig.write("../home/policy.toml", "[[rule");
    assert_eq!(rig.line("exec box true").status, 125);
    rig.write("../home/policy.toml", "");

    // So do keys, which go to their own host and to no other.
    rig.line("policy allow network api.anthropic.com --sandbox box").ok();
    rig::finish(&mut rig.command(&["secret", "set", "anthropic", "--sandbox", "box"]), KEY.as_bytes()).ok();
    let post =
        |key: &str, host: &str| status(&rig, &format!("-d '{{}}' -H \"x-api-key: {key}\" https://{host}/v1/messages"));
    assert_eq!(post("$ANTHROPIC_API_KEY", "api.anthropic.com"), "200");
    assert_eq!(post("$ANTHROPIC_API_KEY", "allowed.test"), "401");
    assert_eq!(post("a-strangers-key", "api.anthropic.com"), "403");

    rig.line("rm box").ok();
    assert!(rig.logged("box", "blocked").contains(&"denied.test".into()));
}

#[test]
fn apt_npm_and_pip_install_with_no_set_up_and_what_they_install_stays() {
    let rig = Rig::new();
    rig.line("create shell --name box").ok();
    rig.sh("sudo apt-get update -q --error-on=any && sudo apt-get install -qy tree").ok();
    rig.sh("npm init -y && npm install is-number && npm install -g semver").ok();
    rig.sh("pip install -q six").ok();
    assert!(rig.read("node_modules/is-number/package.json").contains("is-number"));
    assert_eq!(status(&rig, "-X PUT \"$(npm config get registry)is-number\""), "403");
    rig.line("stop box").ok();
    rig.sh("tree --version; semver 1.2.3; python3 -c 'import six'; node -e 'require(\"is-number\")'").ok();
}
