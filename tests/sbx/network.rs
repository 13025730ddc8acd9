//! What a guest can reach.

use crate::mock::{KEY, Mock};
use crate::rig::{self, Rig};

const MANY: &str = r#"
import resource, socket, sys, time
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
address, held = (socket.gethostbyname("allowed.test"), 80), []
for _ in range(1500 if sys.argv[1:] else 1000):
    client = socket.create_connection(address)
    client.sendall(b"GET /echo HTTP/1.1\r\nhost: allowed.test\r\n\r\n")
    if sys.argv[1:]:
        held.append(client)
    else:
        assert client.recv(999).startswith(b"HTTP/1.1 200")
        client.close()
if held:
    open("flooded", "w").close()
    time.sleep(999)
"#;

#[test]
fn only_what_is_allowed_gets_through_and_the_rest_is_logged() {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "true");
    rig.line(&format!(
        "create shell --name box -m 512m --allow-network allowed.test,denied.test --deny-network denied.test {}",
        mock.flags()
    ))
    .ok();
    assert_eq!(rig.sh("ls /sys/class/net").ok(), "lo\n");

    // 401 is the mock's own answer to a request with no key.
    assert_eq!(rig.curl("https://allowed.test/"), "401");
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
        assert_eq!(rig.curl(refused), "403", "{refused}");
    }
    let own_port = format!("-k https://host.sbx.internal:{}/", mock.port);
    assert_eq!(rig.curl(&own_port), "403");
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
    assert_eq!((rig.curl("https://unlisted.test/"), rig.curl(&own_port)), ("401".into(), "401".into()));
    rig.line("policy deny network *.test").ok();
    assert_eq!(rig.curl("https://allowed.test/"), "403");
    rig.write("../home/policy.toml", "[[rule");
    rig.sh("curl -sS https://allowed.test/ | grep -q Blocked")
        .fails(0, &["keeps its old rules", "policy.toml, line 1"]);
    rig.write("../home/policy.toml", "");

    // Each name for the host gets the answer that `check` gives.
    for (effect, status) in [("allow", 0), ("deny", 1)] {
        rig.line(&format!("policy {effect} network host.docker.internal:{}", mock.port)).ok();
        for host in ["host.sbx.internal", "host.docker.internal"] {
            rig.line(&format!("policy check network {host}:{} --sandbox box", mock.port)).fails(status, &[]);
            assert_eq!(rig.curl(&format!("http://{host}:{}/echo", mock.port)), ["200", "403"][status as usize]);
        }
    }

    // A proxy variable changes nothing but the name that is refused.
    assert_eq!(rig.curl("-x http://proxy.test:3128 http://denied.test/"), "403");
    assert!(rig.logged("box", "blocked").contains(&"proxy.test".into()));

    // Methods and paths, in any spelling.
    rig.line("policy deny network allowed.test --path /echo/admin/** --sandbox box").ok();
    let paths = "/echo/admin/x /echo//admin /echo/a/../admin /echo/%61dmin /echo/admin%2fx /echo/other";
    let script = format!(
        "for path in {paths}; do curl -so /dev/null --path-as-is -w '%{{http_code}} ' https://allowed.test$path; done"
    );
    assert_eq!(rig.sh(&script).ok(), "403 403 403 403 403 200 ");

    // A rule that runs out, or is overruled, takes its connections with it.
    let stream = |host: &str| format!("curl -sN https://{host}/events | {{ read -r first; touch {host}; cat; }}");
    rig.line("policy allow network other.test --for 20s --sandbox box").ok();
    assert_ne!(rig.sh(&stream("other.test")).status, 0);
    assert_eq!((rig.read("other.test"), rig.curl("https://other.test/echo")), (String::new(), "403".into()));
    std::thread::scope(|scope| {
        let listening = scope.spawn(|| rig.sh(&stream("unlisted.test")).status);
        rig::eventually("the stream begins", || rig.workspace.join("unlisted.test").exists());
        rig.line("policy rm network --resource unlisted.test --sandbox box").ok();
        assert_ne!(listening.join().unwrap(), 0);
    });

    // A refusal waits for the user's answer.
    assert_eq!(rig.curl("https://unlisted.test/echo"), "403");
    let waiting = rig.json("policy approval ls");
    let id =
        waiting.as_array().unwrap().iter().find(|row| row["host"] == "unlisted.test").unwrap()["id"].as_str().unwrap();
    assert!(waiting.as_array().unwrap().iter().all(|row| row["host"] != "denied.test"));
    for (answer, second) in [("once", "403"), ("--option allow", "200")] {
        rig.line(&format!("policy approval respond {id} {answer}")).ok();
        assert_eq!([(); 2].map(|()| rig.curl("https://unlisted.test/echo")), ["200", second]);
    }
    rig.line("policy approval respond other.test always").ok();
    rig.line("policy check network other.test").ok();

    // Connections that the server never ends leave nothing behind, and a flood leaves room for a terminal.
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", rig.pids("box")[0])).unwrap().count();
    let before = descriptors();
    rig.write("many.py", MANY);
    rig.sh("python3 many.py").ok();
    rig::eventually("its descriptors are closed", || descriptors() <= before);
    rig.line("exec -d box python3 many.py flood").ok();
    rig::eventually("the flood is on", || rig.workspace.join("flooded").exists());
    rig.sh("pkill -f 'many.py floo[d]'").ok();

    // Keys take effect at once too, and go to their own host and to no other.
    rig.line("policy allow network api.anthropic.com --sandbox box").ok();
    rig::finish(&mut rig.command(&["secret", "set", "anthropic", "--sandbox", "box"]), KEY.as_bytes()).ok();
    let post =
        |key: &str, host: &str| rig.curl(&format!("-d '{{}}' -H \"x-api-key: {key}\" https://{host}/v1/messages"));
    assert_eq!(post("$ANTHROPIC_API_KEY", "api.anthropic.com"), "200");
    assert_eq!(post("$ANTHROPIC_API_KEY", "allowed.test"), "401");
    assert_eq!(post("a-strangers-key", "api.anthropic.com"), "403");

    // Nothing is forgotten when the proxy is killed.
    rig::kill(rig.pids("box")[0], rustix::process::Signal::KILL);
    assert_eq!([rig.curl("https://denied.test/echo"), rig.curl("https://allowed.test/echo")], ["403", "200"]);

    rig.line("rm box").ok();
    assert!(rig.logged("box", "blocked").contains(&"denied.test".into()));
}
