//! Secrets for any service, as real clients in a guest use them.

use crate::mock::{KEY, Mock};
use crate::rig::Rig;
use crate::services::basic;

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

#[test]
fn a_custom_secret_reaches_its_hosts_and_never_the_guest() {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "true");
    let env_file = format!("\u{feff}PORT=3000\r\n\r\n  PAYMENT_KEY = \"{KEY}\" \r\nJWT_SECRET=hush\r\n");
    rig.write(".env", &env_file);
    rig.line(&format!(
        "create shell --name box -m 512m --allow-network *.test,localhost:{} {}",
        mock.port,
        mock.flags()
    ))
    .ok();
    let set = |flags: &str, value: &str| {
        rig.piped(&format!("secret set-custom --env MINE --value-stdin --sandbox box {flags}"), value)
    };
    set("--host allowed.test", "a\nb").fails(1, &["line break"]);
    set("--host allowed.test other.test --query token", &format!("{KEY}\r\n")).fails(0, &["only you can read"]);

    let (placeholder, echoed) = (rig.sh("echo -n $MINE").ok(), rig.sh(CLIENTS).ok());
    let expected = " Bearer P 0 2\n P 0\ntoken=P  0\n Bearer P 0".replace('P', &placeholder);
    assert_eq!(echoed, expected);
    let arrived = Vec::from_iter(
        mock.requests().into_iter().map(|seen| format!("{}{}", seen.target, seen.credential).contains(KEY)),
    );
    assert_eq!(arrived, [true, true, true, false]);
    rig.sh(EVENTS).ok();
    rig.sh(CERTIFICATE).ok();
    let upload = rig.sh("head -c 40M /dev/zero | curl -sS -T - -H \"x-api-key: $MINE\" https://allowed.test/echo").ok();
    assert!(upload.ends_with(&format!(" {}", 40 << 20)), "{upload}");

    let send = |url: &str| (rig.curl(&format!("-H 'x-api-key: {placeholder}' {url}")), mock.last().credential);
    let (echo, got) =
        ("https://allowed.test/echo", |status: &str, credential: &str| (status.to_owned(), credential.to_owned()));
    assert_eq!(send("http://allowed.test/echo").0, "403");
    assert_eq!(rig.curl(&format!("-H 'authorization: Bearer mine' {echo}")), "403");

    // Rotated, limited and removed, while it runs.
    set("--host allowed.test --method GET --path /echo/a --max-requests 1", "second-key").ok();
    assert_eq!([send(echo), send(&format!("{echo}/a"))], [got("200", &placeholder), got("200", "second-key")]);
    assert_eq!(send(&format!("{echo}/a")).0, "403");
    assert_eq!(rig.json("secret ls")[0]["requests"], 1);
    set("--host allowed.test --for 0s", "third-key").ok();
    crate::rig::eventually("it expires", || send(echo).0 == "403");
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
    assert_eq!(send(echo), got("200", "from-2"));
    set(&format!("--host localhost:{} --scheme basic:u", mock.port), KEY).ok();
    rig.curl(&format!("http://host.sbx.internal:{}/echo", mock.port));
    assert_eq!(mock.last().credential, basic("u"));
    rig.line("secret rm MINE --sandbox box").ok();
    assert_eq!((send(echo), rig.sh("echo ${MINE:-}").ok()), (got("200", &placeholder), "\n".into()));

    rig.sh("test ! -e .env").ok();
    rig.line("secret import --env-file .env --host PAYMENT_KEY=allowed.test --sandbox box").ok();
    crate::rig::eventually("the copy appears", || rig.sh("test -e .env").status == 0);
    let copy = rig.sh(&format!("cat .env; source .env; curl -sS -H \"x-api-key: $PAYMENT_KEY\" {echo}")).ok();
    assert!(copy.contains("\nPORT=3000\n") && !copy.contains(KEY) && !copy.contains("hush"), "{copy}");
    assert_eq!((mock.last().credential, rig.read(".env"), rig.changed(None)), (KEY.into(), env_file, Vec::new()));

    rig.line("rm box").ok();
    assert_eq!(rig.json("secret ls"), serde_json::json!([]));
}
