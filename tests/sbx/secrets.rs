//! Secrets for any service, as real clients in a guest use them.

use crate::mock::{KEY, Mock, Mocked};
use crate::rig::{Ran, Rig};
use crate::services::basic;
use crate::shared::scenario;

const CLIENTS: &str = r#"
curl -sS -H "authorization: Bearer $MINE" -w ' %{http_version}\n' https://allowed.test/echo
python3 -c 'import os, urllib.request as web
print(web.urlopen(web.Request("https://other.test/echo", headers={"x-api-key": os.environ["MINE"]})).read().decode())'
node -e 'fetch("https://other.test/echo?token=" + process.env.MINE).then(answer => answer.text()).then(console.log)'
curl -sS -H "authorization: Bearer $MINE" https://unlisted.test/echo
"#;

/// The second event is only sent once the client has shown that it has the first.
const EVENTS: &str = r#"
curl -sN -m 100 -H "x-api-key: $MINE" https://allowed.test/events | { read -r first; curl -s https://allowed.test/release; grep two; }
"#;

const CERTIFICATE: &str = r#"
openssl s_client -connect allowed.test:443 -servername allowed.test </dev/null 2>/dev/null | openssl x509 >/tmp/leaf
openssl verify -x509_strict -attime $(($(date +%s) - 3600)) /tmp/leaf
openssl x509 -in /tmp/leaf -noout -issuer | grep -v mock
"#;

const ECHO: &str = "https://allowed.test/echo";
/// What `$MINE` was in the guest when the secret was first set. A running program goes on sending that.
const FIRST_PLACEHOLDER: &str = "../placeholder";

fn env_file() -> String {
    format!("\u{feff}PORT=3000\r\n\r\n  PAYMENT_KEY = \"{KEY}\" \r\nJWT_SECRET=hush\r\n")
}

fn set(rig: &Rig, flags: &str, value: &str) -> Ran {
    rig.piped(&format!("secret set-custom --env MINE --value-stdin --sandbox box {flags}"), value)
}

/// The status of a request with the placeholder.
fn send(rig: &Rig, url: &str) -> String {
    rig.curl(&format!("-H 'x-api-key: {}' {url}", rig.read(FIRST_PLACEHOLDER)))
}

/// The credential that the server gets in such a request, which must succeed.
#[track_caller]
fn delivered(rig: &Rig, mock: &Mock, url: &str) -> String {
    assert_eq!(send(rig, url), "200", "{url}");
    mock.last().credential
}

scenario!(custom, set_up -> Mocked, [
    a_value_with_a_line_break_is_refused,
    it_is_set_while_the_sandbox_runs,
    real_clients_get_it_to_its_hosts_without_seeing_it,
    events_stream_through_the_interception,
    the_intercepting_certificate_passes_strict_checks,
    a_large_upload_arrives_whole,
    it_is_not_sent_over_plain_http,
    a_strangers_credential_is_refused,
    a_rotated_one_keeps_to_its_limits,
    an_expired_one_is_refused,
    its_value_can_come_from_a_command,
    it_reaches_a_port_of_the_host_as_a_basic_login,
    a_removed_one_is_no_longer_injected,
    an_imported_dotenv_file_is_shown_with_placeholders,
    it_goes_with_its_sandbox,
]);

fn set_up() -> Mocked {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "true");
    rig.write(".env", &env_file());
    rig.line(&format!(
        "create shell --name box -m 512m --allow-network *.test,localhost:{} {}",
        mock.port,
        mock.flags()
    ))
    .ok();
    Mocked { rig, mock }
}

fn a_value_with_a_line_break_is_refused(Mocked { rig, .. }: &Mocked) {
    set(rig, "--host allowed.test", "a\nb").fails(1, &["line break"]);
}

fn it_is_set_while_the_sandbox_runs(Mocked { rig, .. }: &Mocked) {
    set(rig, "--host allowed.test other.test --query token", &format!("{KEY}\r\n")).fails(0, &["only you can read"]);
    rig.write(FIRST_PLACEHOLDER, &rig.sh("echo -n $MINE").ok());
}

fn real_clients_get_it_to_its_hosts_without_seeing_it(Mocked { rig, mock }: &Mocked) {
    let echoed = rig.sh(CLIENTS).ok();
    let expected = " Bearer P 0 2\n P 0\ntoken=P  0\n Bearer P 0".replace('P', &rig.read(FIRST_PLACEHOLDER));
    assert_eq!(echoed, expected);
    let arrived = Vec::from_iter(
        mock.requests().into_iter().map(|seen| format!("{}{}", seen.target, seen.credential).contains(KEY)),
    );
    assert_eq!(arrived, [true, true, true, false]);
}

fn events_stream_through_the_interception(Mocked { rig, .. }: &Mocked) {
    rig.sh(EVENTS).ok();
}

fn the_intercepting_certificate_passes_strict_checks(Mocked { rig, .. }: &Mocked) {
    rig.sh(CERTIFICATE).ok();
}

fn a_large_upload_arrives_whole(Mocked { rig, .. }: &Mocked) {
    let upload = rig.sh("head -c 40M /dev/zero | curl -sS -T - -H \"x-api-key: $MINE\" https://allowed.test/echo").ok();
    assert!(upload.ends_with(&format!(" {}", 40 << 20)), "{upload}");
}

fn it_is_not_sent_over_plain_http(Mocked { rig, .. }: &Mocked) {
    assert_eq!(send(rig, "http://allowed.test/echo"), "403");
}

fn a_strangers_credential_is_refused(Mocked { rig, .. }: &Mocked) {
    assert_eq!(rig.curl(&format!("-H 'authorization: Bearer mine' {ECHO}")), "403");
}

fn a_rotated_one_keeps_to_its_limits(Mocked { rig, mock }: &Mocked) {
    set(rig, "--host allowed.test --method GET --path /echo/a --max-requests 1", "second-key").ok();
    assert_eq!(delivered(rig, mock, ECHO), rig.read(FIRST_PLACEHOLDER));
    assert_eq!(delivered(rig, mock, &format!("{ECHO}/a")), "second-key");
    assert_eq!(send(rig, &format!("{ECHO}/a")), "403");
    assert_eq!(rig.json("secret ls")[0]["requests"], 1);
}

fn an_expired_one_is_refused(Mocked { rig, .. }: &Mocked) {
    set(rig, "--host allowed.test --for 0s", "third-key").ok();
    crate::rig::eventually("it expires", || send(rig, ECHO) == "403");
}

fn its_value_can_come_from_a_command(Mocked { rig, mock }: &Mocked) {
    rig.sbx(&[
        "secret",
        "set-custom",
        "--env",
        "MINE",
        "--host",
        "allowed.test",
        "--sandbox",
        "box",
        "--command",
        "echo from-$((1 + 1))",
    ])
    .ok();
    assert_eq!(delivered(rig, mock, ECHO), "from-2");
}

fn it_reaches_a_port_of_the_host_as_a_basic_login(Mocked { rig, mock }: &Mocked) {
    set(rig, &format!("--host localhost:{} --scheme basic:u", mock.port), KEY).ok();
    rig.curl(&format!("http://host.sbx.internal:{}/echo", mock.port));
    assert_eq!(mock.last().credential, basic("u"));
}

fn a_removed_one_is_no_longer_injected(Mocked { rig, mock }: &Mocked) {
    rig.line("secret rm MINE --sandbox box").ok();
    assert_eq!(delivered(rig, mock, ECHO), rig.read(FIRST_PLACEHOLDER));
    assert_eq!(rig.sh("echo ${MINE:-}").ok(), "\n");
}

fn an_imported_dotenv_file_is_shown_with_placeholders(Mocked { rig, mock }: &Mocked) {
    rig.sh("test ! -e .env").ok();
    rig.line("secret import --env-file .env --host PAYMENT_KEY=allowed.test --sandbox box").ok();
    crate::rig::eventually("the copy appears", || rig.sh("test -e .env").status == 0);
    let copy = rig.sh(&format!("cat .env; source .env; curl -sS -H \"x-api-key: $PAYMENT_KEY\" {ECHO}")).ok();
    assert!(copy.contains("\nPORT=3000\n") && !copy.contains(KEY) && !copy.contains("hush"), "{copy}");
    assert_eq!((mock.last().credential, rig.read(".env"), rig.changed(None)), (KEY.into(), env_file(), Vec::new()));
}

fn it_goes_with_its_sandbox(Mocked { rig, .. }: &Mocked) {
    rig.line("rm box").ok();
    assert_eq!(rig.json("secret ls"), serde_json::json!([]));
}
