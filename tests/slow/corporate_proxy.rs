//! A company's network. Its real proxies run in a sandbox of their own, and are reached through published ports.

use crate::mock::{KEY, Mock, Mocked};
use crate::rig::{self, Rig};
use crate::services::basic;
use crate::shared::scenario;

const GATEWAY: &str = r#"
sudo apt-get update -q --error-on=any && sudo apt-get install -qy --no-install-recommends tinyproxy-bin microsocks
pip install -q --target tools uv
mkdir -p index wheel/private-1.0.dist-info
cd wheel
echo 'print("from the private index")' > private.py
printf 'Metadata-Version: 2.1\nName: private\nVersion: 1.0\n' > private-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > private-1.0.dist-info/WHEEL
touch private-1.0.dist-info/RECORD
python3 -m zipfile -c ../index/private-1.0-py3-none-any.whl *
printf 'Port 8888\nListen 127.0.0.1\nBasicAuth staff proxy-password\nLogFile "/tmp/proxy.log"\nLogLevel Connect\n' > /tmp/proxy.conf
tinyproxy -c /tmp/proxy.conf
"#;

const SYNC: &str = "export UV_PROJECT_ENVIRONMENT=$(mktemp -d); tools/bin/uv sync --no-cache $locked; $UV_PROJECT_ENVIRONMENT/bin/python -c 'import private'";

/// The host's ports for the HTTP proxy and the SOCKS proxy.
fn ports(rig: &Rig) -> [u64; 2] {
    let ports = rig.json("port ls gateway");
    [0, 1].map(|at| ports[at]["host_port"].as_u64().unwrap())
}

fn log(rig: &Rig) -> String {
    rig.line("exec gateway cat /tmp/proxy.log").ok()
}

const PROJECT: &str = "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.9'\ndependencies = ['private']\n";

scenario!(behind_it, set_up -> Mocked, [
    uv_syncs_from_a_private_index,
    the_proxy_carries_only_what_it_should,
    the_guest_cannot_reach_the_proxy_itself,
    the_guest_holds_neither_login,
    uv_syncs_through_socks_from_the_lock_file_alone,
    a_dead_proxy_gives_a_502,
]);

fn set_up() -> Mocked {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "true");
    rig.line(&format!("create shell --name gateway -m 512m -p 8888 --allow-network *.test {}", mock.flags())).ok();
    rig.sbx(&["exec", "gateway", "bash", "-ec", GATEWAY]).ok();
    rig.line("exec -d gateway microsocks -i 127.0.0.1 -p 1080 -u staff -P socks-password").ok();
    rig.line("port publish gateway 1080").ok();
    // From here on, only the gateway knows where the mock is.
    rig.write("../netrc", &format!("machine index.test\r\nlogin builder\r\npassword {KEY}\r\n"));
    rig.write("pyproject.toml", PROJECT);
    let [http, _] = ports(&rig);
    let proxy = format!("http://staff:proxy-password@127.0.0.1:{http}");
    let netrc = rig.root.join("netrc").to_str().unwrap().to_owned();
    rig.env.extend([
        ("NETRC", netrc),
        ("PIP_INDEX_URL", "https://index.test/simple".into()),
        ("no_proxy", "other.test".into()),
        ("NO_PROXY", "other.test".into()),
    ]);
    rig.env.extend(["https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"].map(|name| (name, proxy.clone())));
    rig.line(&format!(
        "create shell --name box -m 512m --allow-network allowed.test,other.test --add-host other.test=127.0.0.1:{}",
        mock.port
    ))
    .ok();
    Mocked { rig, mock }
}

fn uv_syncs_from_a_private_index(Mocked { rig, mock }: &Mocked) {
    assert_eq!(rig.sh(&format!("locked=; {SYNC}")).ok(), "from the private index\n");
    assert!(mock.requests().iter().all(|seen| seen.credential == basic("builder")));
}

fn the_proxy_carries_only_what_it_should(Mocked { rig, .. }: &Mocked) {
    let statuses =
        ["http://allowed.test/echo", "https://other.test/echo", "https://unlisted.test/echo"].map(|url| rig.curl(url));
    assert_eq!(statuses, ["200", "200", "403"]);
    rig.sh("exec 3<>/dev/tcp/allowed.test/5432; echo $'no protocol\\r\\n\\r' >&3; grep -q 400 <&3").ok();
    let carried = log(rig);
    for (request, is_there) in [
        ("CONNECT index.test:443", true),
        ("GET http://allowed.test/echo", true),
        ("CONNECT allowed.test:5432", true),
        ("other.test", false),
        ("unlisted.test", false),
    ] {
        assert_eq!(carried.contains(request), is_there, "{request}\n{carried}");
    }
}

fn the_guest_cannot_reach_the_proxy_itself(Mocked { rig, .. }: &Mocked) {
    let [http, _] = ports(rig);
    assert_eq!(rig.curl(&format!("http://host.sbx.internal:{http}/")), "403");
}

fn the_guest_holds_neither_login(Mocked { rig, .. }: &Mocked) {
    crate::leaks::check_never_held(rig, &[KEY, basic("builder").trim_start_matches("Basic "), "proxy-password"]);
}

fn uv_syncs_through_socks_from_the_lock_file_alone(Mocked { rig, .. }: &mut Mocked) {
    let [_, socks] = ports(rig);
    rig.line("stop box").ok();
    let proxy = format!("socks5h://staff:socks-password@127.0.0.1:{socks}");
    rig.env.extend(["https_proxy", "HTTPS_PROXY"].map(|name| (name, proxy.clone())));
    let before = log(rig);
    assert_eq!(rig.sh(&format!("locked=--frozen; {SYNC}")).ok(), "from the private index\n");
    assert_eq!(log(rig), before);
}

fn a_dead_proxy_gives_a_502(Mocked { rig, .. }: &Mocked) {
    let [_, socks] = ports(rig);
    rig.line("port unpublish gateway 1080").ok();
    rig::eventually("the port closes", || std::net::TcpStream::connect(("127.0.0.1", socks as u16)).is_err());
    assert_eq!(rig.curl("https://allowed.test/echo"), "502");
}
