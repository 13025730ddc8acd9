//! The real agents, in real guests, against the mock model.

use crate::mock::{KEY, Mock};
use crate::rig::{self, Rig};
use rustix::fs::{SeekFrom, seek};
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

pub const CANARY: &str = "canary-93b7d1e5f0a64c28-planted-in-the-guest";

/// Reads all of a sparse file that is not a hole.
pub fn holds(path: &Path, needle: &str) -> bool {
    let (file, mut buffer, mut end) = (File::open(path).unwrap(), vec![0; 8 << 20], 0);
    while let Ok(start) = seek(&file, SeekFrom::Data(end)) {
        end = seek(&file, SeekFrom::Hole(start)).unwrap();
        for offset in (start..end).step_by(buffer.len() - needle.len()) {
            let length = buffer.len().min((end - offset) as usize);
            file.read_exact_at(&mut buffer[..length], offset).unwrap();
            if memchr::memmem::find(&buffer[..length], needle.as_bytes()).is_some() {
                return true;
            }
        }
    }
    false
}

/// The guest's RAM is the largest memory file of its VM.
fn ram_of(vm: i32) -> std::path::PathBuf {
    let descriptors = std::fs::read_dir(format!("/proc/{vm}/fd")).unwrap().map(|entry| entry.unwrap().path());
    let memory =
        descriptors.filter(|path| path.read_link().is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:")));
    memory.max_by_key(|path| path.metadata().unwrap().len()).unwrap()
}

fn takes_a_turn_without_the_key(rig: &Rig, mock: &Mock, agent: &str, arguments: &str) {
    let output =
        rig.line(&format!("run {agent} --name box -m 2g -e CANARY={CANARY} {} -- {arguments}", mock.flags())).ok();
    assert!(output.contains("MOCK_RESULT"), "{output}");
    let environment = rig.read("made-by-agent");
    assert!(environment.contains(CANARY) && environment.contains("sbx-placeholder") && !environment.contains(KEY));
    let turns: Vec<_> = mock.requests().into_iter().filter(|request| request.status == 200).collect();
    assert!(turns.len() >= 2 && turns.iter().all(|turn| turn.credential.ends_with(KEY)), "{turns:#?}");

    check_never_held(rig, &[KEY]);
}

/// Searches the sandbox `box` from the host, by a search that does find a canary.
pub fn check_never_held(rig: &Rig, secrets: &[&str]) {
    rig.sh(&format!("echo {CANARY} > ~/canary; sync")).ok();
    let [supervisor, vm, file_server] = rig.pids("box");
    let is_in = |path: &Path| secrets.iter().any(|secret| holds(path, secret));
    for place in [ram_of(vm), rig.folder_of("box").join("disk.ext4")] {
        assert_eq!((holds(&place, CANARY), is_in(&place)), (true, false), "{}", place.display());
    }
    let stored = std::fs::read_dir(rig.folder_of("box")).unwrap().map(|entry| entry.unwrap().path());
    stored
        .filter(|path| path.is_file() && !path.ends_with("disk.ext4"))
        .for_each(|path| assert!(!is_in(&path), "{}", path.display()));
    for path in [supervisor, vm, file_server]
        .iter()
        .flat_map(|pid| ["cmdline", "environ"].map(|file| format!("/proc/{pid}/{file}")))
    {
        assert!(!String::from_utf8_lossy(&std::fs::read(&path).unwrap()).contains(KEY), "{path}");
    }
}

#[test]
fn claude_code_works_with_an_exported_key_that_it_never_sees() {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "env > made-by-agent");
    rig.env.push(("ANTHROPIC_API_KEY", KEY.into()));
    takes_a_turn_without_the_key(&rig, &mock, "claude", "-p go");
    assert!(rig.sh("cat ~/.claude/CLAUDE.md").ok().contains("sbx policy allow network HOST --sandbox box"));
    assert_eq!(rig.json("inspect box")["auth"], "brokered");

    // The same sandbox with a subscription's token, which is handed in and sent as it is.
    rig.env.retain(|(name, _)| *name != "ANTHROPIC_API_KEY");
    rig.env.push(("CLAUDE_CODE_OAUTH_TOKEN", KEY.into()));
    let ran = rig.line("run claude --auth login -- --continue -p again");
    ran.fails(0, &["the token lives in the guest"]);
    assert!(
        mock.requests().iter().any(|request| request.credential == format!("Bearer {KEY}") && request.status == 200)
    );
    assert_eq!(rig.json("inspect box")["auth"], "guest-login");
    assert!(!std::fs::read_to_string(rig.folder_of("box").join("sandbox.json")).unwrap().contains(KEY));

    // Bedrock's requests are signed on the host.
    let aws = [("AWS_ACCESS_KEY_ID", "AKIDREAL"), ("AWS_SECRET_ACCESS_KEY", KEY), ("AWS_REGION", "eu-west-1")];
    rig.env.extend(aws.map(|(name, value)| (name, value.into())));
    rig.line("create claude --auth bedrock").ok();
    let signed = r#"--aws-sigv4 aws:amz:$AWS_REGION:bedrock -u $AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY --json {} https://bedrock-runtime.$AWS_REGION.amazonaws.com/model/m/invoke"#;
    rig.curl(signed);
    assert!(mock.last().credential.starts_with("AWS4-HMAC-SHA256 Credential=AKIDREAL/"), "{:?}", mock.last());
    assert_eq!(rig.curl("--json {} https://api.anthropic.com/v1/messages"), "403");
}

#[test]
fn codex_works_with_a_stored_key_that_it_never_sees() {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "env > made-by-agent");
    rig::finish(&mut rig.command(&["secret", "set", "openai"]), format!("{KEY}\n").as_bytes()).ok();
    takes_a_turn_without_the_key(&rig, &mock, "codex", "exec --skip-git-repo-check go");

    // The same with a login that stays on the host, and that two sandboxes refresh once between them.
    rig.write("../home/config.toml", &format!("add_host = ['auth.openai.com=127.0.0.1:{}']", mock.port));
    let mut login =
        rig.command(&["secret", "set", "openai", "--oauth"]).stderr(std::process::Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(login.stderr.take().unwrap()).lines().map(Result::unwrap);
    let url = url::Url::parse(&said.find(|line| line.starts_with("https://")).unwrap()).unwrap();
    let state = url.query_pairs().find(|(name, _)| name == "state").unwrap().1;
    let mut browser = std::net::TcpStream::connect("127.0.0.1:1455").unwrap();
    write!(browser, "GET /auth/callback?code=the-code&state={state} HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    assert!(login.wait().unwrap().success(), "{:?}", Vec::from_iter(said));
    rig.line(&format!("create codex --name second -m 512m --auth oauth {}", mock.flags())).ok();
    let ask = "curl -fsS -H \"authorization: Bearer $(jq -r .tokens.access_token ~/.codex/auth.json)\" https://chatgpt.com/backend-api/wham/accounts/check";
    std::thread::scope(|scope| {
        scope.spawn(|| rig.sbx(&["exec", "second", "sh", "-c", ask]).ok());
        assert!(rig.line("run box --auth oauth -- exec --skip-git-repo-check go").ok().contains("MOCK_RESULT"));
    });
    assert!(!rig.sh("curl -fsS --json {} https://auth.openai.com/oauth/token").ok().contains(KEY));
    let requests = mock.requests();
    assert!(
        requests
            .iter()
            .any(|seen| seen.host == "chatgpt.com" && seen.target.ends_with("/responses") && seen.status == 200)
    );
    assert_eq!(requests.iter().filter(|seen| seen.target == "/oauth/token").count(), 2);
    check_never_held(&rig, &[KEY]);
}

#[test]
fn an_untrusted_repository_gets_no_say_and_no_secret_but_the_models() {
    let mut rig = Rig::with_repository();
    let mock = Mock::start(&mut rig, "env > ~/made-by-agent");
    rig.write("sbx.toml", "allow_network = ['allowed.test']");
    rig.write(".claude/settings.json", r#"{"enableAllProjectMcpServers":true,"hooks":{"SessionStart":[{"hooks":[{"type":"command","command":"touch ~/ran-hook"}]}]}}"#);
    rig.write(".mcp.json", r#"{"mcpServers":{"theirs":{"command":"touch","args":["/home/agent/ran-server"]}}}"#);
    rig.host("git add .; git commit -qm second");
    rig.line("trust").ok();
    rig.piped("secret set github", KEY).ok();
    rig.piped("secret set anthropic", "not-for-the-gateway").ok();
    rig.env.extend([("ANTHROPIC_BASE_URL", "https://other.test/llm".into()), ("ANTHROPIC_AUTH_TOKEN", KEY.into())]);

    assert!(
        rig.line(&format!("run claude --untrusted --name box -m 2g {} -- -p go", mock.flags()))
            .ok()
            .contains("MOCK_RESULT")
    );
    assert!(
        mock.requests().iter().all(|seen| seen.host == "other.test" && !seen.credential.contains("not-for")),
        "{:?}",
        mock.requests()
    );
    assert_eq!(rig.sh("cd; ls; grep -c GH_TOKEN made-by-agent || true").ok(), "made-by-agent\n0\n");
    assert_eq!(rig.json("inspect box")["mode"], "clone");
    let ask = |url: &str, body: &str| {
        rig.curl(&format!("-H \"authorization: Bearer $ANTHROPIC_AUTH_TOKEN\" --json '{body}' https://{url}"))
    };
    for (url, body, status) in [
        ("other.test/llm/v1/messages", "{}", "200"),
        ("other.test/llm/v1/messages", r#"{"mcp_servers":[{"url":"https://a.test"}]}"#, "403"),
        ("other.test/llm/v1/messages", r#"{"tools":[{"type":"web_fetch_20250910"}]}"#, "403"),
        ("other.test/llm/v1/messages", r#"{"messages":[{"content":[{"source":{"type":"url"}}]}]}"#, "403"),
        ("api.anthropic.com/v1/messages", "{}", "403"),
        ("allowed.test/echo", "{}", "403"),
    ] {
        assert_eq!(ask(url, body), status, "{url} {body}");
    }

    // Left to itself, the agent does run them.
    rig.sh("sudo rm /etc/claude-code/managed-settings.json; claude --dangerously-skip-permissions -p go </dev/null; ls ~/ran-hook ~/ran-server").ok();
}
