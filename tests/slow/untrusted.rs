//! `--untrusted`, with the real Claude Code.

use crate::mock::{KEY, Mock, Mocked};
use crate::rig::Rig;
use crate::shared::scenario;

scenario!(repository, set_up -> Mocked, [
    the_agent_gets_only_the_models_secret,
    its_settings_run_nothing,
    it_is_cloned,
    only_plain_model_requests_leave,
    left_to_itself_the_agent_does_run_its_hooks,
]);

fn set_up() -> Mocked {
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
    Mocked { rig, mock }
}

fn the_agent_gets_only_the_models_secret(Mocked { rig, mock }: &Mocked) {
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
}

fn its_settings_run_nothing(Mocked { rig, .. }: &Mocked) {
    assert_eq!(rig.sh("cd; ls; grep -c GH_TOKEN made-by-agent || true").ok(), "made-by-agent\n0\n");
}

fn it_is_cloned(Mocked { rig, .. }: &Mocked) {
    assert_eq!(rig.json("inspect box")["mode"], "clone");
}

fn only_plain_model_requests_leave(Mocked { rig, .. }: &Mocked) {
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
}

fn left_to_itself_the_agent_does_run_its_hooks(Mocked { rig, .. }: &Mocked) {
    rig.sh("sudo rm /etc/claude-code/managed-settings.json; claude --dangerously-skip-permissions -p go </dev/null; ls ~/ran-hook ~/ran-server").ok();
}
