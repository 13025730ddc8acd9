//! What holds of the decision, for chosen rules and for generated ones.

use crate::*;
use proptest::prelude::*;
use sbx_net::{Destination, Method, Reach};
use sbx_packages::LinkGrants;

/// `"+a.test GET /x"` allows, `"-a.test"` denies.
pub(crate) fn policy(lines: &[impl AsRef<str>]) -> Policy {
    let rule = |line: &str| {
        let mut words = line[1..].split(' ');
        let effect = if line.starts_with('+') { Effect::Allow } else { Effect::Deny };
        let mut entry = Entry::new(effect, words.next().unwrap().parse().unwrap());
        entry.methods.extend(words.next().map(|method| method.parse::<Method>().unwrap()));
        entry.paths.extend(words.next().map(|path| path.parse().unwrap()));
        entry.rules("test", &|_| vec![])
    };
    Policy::new(lines.iter().flat_map(|line| rule(line.as_ref())))
}

fn to(text: &str) -> Destination {
    Destination::parse(text, 443).unwrap()
}

fn request(policy: &Policy, method: &str, host: &str, target: &str) -> Result<Permit, Denial> {
    policy.decide_request(&Request::new(&to(host), method, target), &LinkGrants::default())
}

#[test]
fn an_empty_policy_allows_nothing() {
    assert!(matches!(Policy::default().decide(&to("a.test"), &LinkGrants::default()), Verdict::Denied(Denial::NoRule)));
}

#[test]
fn a_rule_about_requests_opens_the_connection() {
    for rules in [&["+a.test GET /x/**"][..], &["+a.test", "-a.test POST"]] {
        let policy = policy(rules);
        assert!(matches!(policy.decide(&to("a.test"), &LinkGrants::default()), Verdict::PerRequest));
        assert!(request(&policy, "GET", "a.test", "/x/1?q=/../").is_ok());
        assert!(request(&policy, "POST", "a.test", "/x/1").is_err());
    }
}

#[test]
fn near_addresses_need_to_be_written() {
    let open = policy(&["+**", "+0.0.0.0/0", "-192.0.2.0/24"]);
    for host in ["127.0.0.1", "169.254.169.254", "10.0.0.1", "host.sbx.internal", "[::ffff:10.0.0.1]"] {
        assert!(request(&open, "GET", host, "/").is_err(), "{host}");
        assert!(request(&policy(&[format!("+{host}")]), "GET", host, "/").is_ok(), "{host}");
    }
    let permit = request(&open, "GET", "a.test", "/").unwrap();
    let resolves_to = |address: &str, own| open.check_address(&permit, address.parse().unwrap(), own).is_ok();
    assert!(resolves_to("198.51.100.1", false));
    assert!(!resolves_to("198.51.100.1", true) && !resolves_to("10.0.0.1", false) && !resolves_to("192.0.2.1", false));
}

#[test]
fn a_link_grants_one_download_and_yields_to_a_deny() {
    let mut links = LinkGrants::default();
    links.grant(&"https://files.test/a+1.whl#sha256=0".parse().unwrap(), &to("index.test"), Reach::Public);
    let allowed = |policy: &Policy, method, target| {
        policy.decide_request(&Request::new(&to("files.test"), method, target), &links).is_ok()
    };
    let none = Policy::default();
    assert!(allowed(&none, "GET", "/a%2B1.whl") && allowed(&none, "HEAD", "/a+1.whl.metadata"));
    assert!(
        !allowed(&none, "PUT", "/a+1.whl") && !allowed(&none, "GET", "/a+1.whl?x") && !allowed(&none, "GET", "/b.whl")
    );
    assert!(!allowed(&policy(&["-files.test"]), "GET", "/a+1.whl"));
}

const RULE: &str =
    r"(\*\*|(\*\.|\*\*\.)?[ab]\.test|10\.0\.0\.0/8|10\.0\.0\.1)(:443|:80)?( (GET|POST)( /x| /x/\*\*| /\*)?)?";

proptest! {
    #![proptest_config(sbx_testing::seeded(2000))]
    #[test]
    fn a_deny_never_allows_more_and_a_tunnel_hides_no_denial(
        mut rules in prop::collection::vec(proptest::string::string_regex(&format!("[++-]{RULE}")).unwrap(), 0..5),
        deny in RULE,
        host in r"(([ab]\.){1,3}test|10\.0\.0\.[12]):(443|80)",
        method in "GET|POST",
        target in r"(/x|/y|/\.\.|/){1,3}",
    ) {
        let before = request(&policy(&rules), &method, &host, &target).is_ok();
        match policy(&rules).decide(&to(&host), &LinkGrants::default()) {
            Verdict::Allowed(_) => prop_assert!(before),
            Verdict::Denied(_) => prop_assert!(!before),
            Verdict::PerRequest => {}
        }
        rules.push(format!("-{deny}"));
        prop_assert!(before || request(&policy(&rules), &method, &host, &target).is_err());
    }
}

/// `text` with each letter as it is, in the other case or, if `escapes`, as a percent escape.
fn respelled(text: &str, choices: &[u8], escapes: bool) -> String {
    let spell = |(c, choice): (char, &u8)| match choice % 5 {
        0 => c.to_ascii_uppercase().to_string(),
        1 if escapes => format!("%{:02x}", c as u8),
        2 if escapes => format!("%25{:02X}", c as u8),
        _ => c.to_string(),
    };
    text.chars().zip(choices.iter().cycle()).map(spell).collect()
}

proptest! {
    #![proptest_config(sbx_testing::seeded(2000))]
    #[test]
    fn no_spelling_of_a_denied_host_is_allowed(
        others in prop::collection::vec(proptest::string::string_regex(&format!("[+]{RULE}")).unwrap(), 0..4),
        (deny, host) in prop::sample::select(vec![
            ("bad.a.test", "bad.a.test"), ("*.a.test", "bad.a.test"), ("**.test", "bad.a.test"), ("BAD.a.test.", "bad.a.test"),
            ("localhost", "host.docker.internal"), ("host.sbx.internal", "localhost"),
            ("192.0.2.1", "[::ffff:c000:201]"), ("192.0.2.0/24", "[64:ff9b::192.0.2.1]"), ("192.0.2.1", "[2002:c000:201::]"),
            ("192.0.2.1", "3221225985"), ("192.0.2.1", "0xc0.0.2.1"), ("192.0.2.1", "0300.0.2.1"), ("192.0.2.1", "192.0.513"),
            ("2001:db8::1", "[2001:0db8:0:0::0001]"), ("::ffff:192.0.2.1", "192.0.2.1"), ("::ffff:192.0.2.0/120", "192.0.2.1"),
        ]),
        choices in prop::collection::vec(any::<u8>(), 1..8),
        ending in r"(|\.|\.\.| |%00|\x00\.b\.test|@b\.test)(|:443|:0443)",
    ) {
        let rules = [others, vec!["+**".into(), "+localhost".into(), format!("-{deny}")]].concat();
        if let Ok(destination) = Destination::parse(&(respelled(host, &choices, false) + &ending), 443) {
            prop_assert!(matches!(policy(&rules).decide(&destination, &LinkGrants::default()), Verdict::Denied(_)));
            prop_assert!(policy(&rules).decide_request(&Request::new(&destination, "GET", "/"), &LinkGrants::default()).is_err());
        }
    }

    #[test]
    fn no_spelling_of_a_denied_path_is_allowed(
        [first, second] in prop::array::uniform2(r"(/|//|/\./|/x/\.\./|/%2e/|/x/%2E%2e/|/x/\.\.;/|/;a/|/x/%c0%ae%c0%ae/|/%2f|/\\)"),
        choices in prop::collection::vec(any::<u8>(), 1..8),
        ending in r"(|/|/\.|\.|%20|;a=b|\?|\?a=/../b|#x|%00|/y/\.\.)",
        deny in r"/admin/keys|/admin/\*|/admin/\*\*|/\*/keys",
        method in "GET|get",
    ) {
        let rules = policy(&["+a.test".into(), format!("-a.test GET {deny}")]);
        let target = format!("{first}{}{second}{}{ending}", respelled("admin", &choices, true), respelled("keys", &choices, true));
        prop_assert!(request(&rules, &method, "a.test", &target).is_err(), "{}", target);
        prop_assert!(request(&rules, &method, "a.test", "/public/file").is_ok());
    }
}

fn with_body(policy: &Policy, method: &str, url: &str, body: &str) -> bool {
    let (host, path) = url.split_at(url.find('/').unwrap());
    let mut request = Request::new(&to(host), method, path);
    let content = Content { bytes: Some(body.as_bytes()), is_only_json: true, repository_id: Some("R_ours") };
    request.met = policy.conditions(&request).into_iter().filter(|condition| condition.is_met(&content)).collect();
    policy.decide_request(&request, &LinkGrants::default()).is_ok()
}

#[test]
fn github_is_read_only_but_for_the_granted_branches_and_a_pull_request() {
    let push = |branch: &str| {
        let command = format!("{0} {0} refs/heads/{branch}\0report-status", "1".repeat(40));
        format!("{:04x}{command}0000", command.len() + 4)
    };
    let pull = |id: &str| {
        format!(
            r#"{{"query":"mutation P($i:I!){{createPullRequest(input:$i){{url}}}}","variables":{{"i":{{"repositoryId":"{id}"}}}}}}"#
        )
    };
    let reading = policy(&["+@github"]);
    let pushing = policy(&["+push:O/r:agent/*", "+push:o/r:fix"]);
    let receive = "github.com/o/R.git/git-receive-pack";
    let graphql = "api.github.com/graphql";
    for (method, url, body, allowed) in [
        ("GET", "github.com/a/b/info/refs?service=git-upload-pack", "".into(), [true, true]),
        ("POST", "github.com/a/b.git/git-upload-pack", "".into(), [true, true]),
        ("POST", "github.com/a/b/info/lfs/objects/batch", r#"{"operation":"download"}"#.into(), [true, true]),
        ("POST", graphql, r#"{"query":"{viewer{login}}"}"#.into(), [true, true]),
        ("POST", receive, push("agent/a/b"), [false, true]),
        ("POST", receive, push("fix"), [false, true]),
        ("POST", "api.github.com/repos/o/r/pulls", "".into(), [false, true]),
        ("POST", graphql, pull("R_ours"), [false, true]),
        ("POST", graphql, pull("R_theirs"), [false, false]),
        ("POST", graphql, r#"{"query":"mutation{mergePullRequest{a}}"}"#.into(), [false, false]),
        ("POST", receive, push("main"), [false, false]),
        ("POST", "github.com/o/other/git-receive-pack", push("fix"), [false, false]),
        ("POST", "github.com/a/b/info/lfs/objects/batch", r#"{"operation":"upload"}"#.into(), [false, false]),
        ("PUT", "api.github.com/repos/o/r/pulls/1/merge", "".into(), [false, false]),
        ("PATCH", "api.github.com/repos/o/r/git/refs/heads/main", "".into(), [false, false]),
        ("POST", "api.github.com/gists", "".into(), [false, false]),
    ] {
        assert_eq!([&reading, &pushing].map(|policy| with_body(policy, method, url, &body)), allowed, "{url} {body}");
    }
    assert!(!with_body(&policy(&["+**", "+push:o/r:fix"]), "POST", receive, &push("main")));
    assert!(!with_body(&policy(&["+**", "-@github"]), "GET", "github.com:22/", ""));
}

proptest! {
    #![proptest_config(sbx_testing::seeded(300))]
    #[test]
    fn a_read_only_rule_allows_downloads_and_fetches_alone(
        method in "GET|HEAD|POST|PUT|DELETE|OPTIONS",
        repository in "(/[ab]){1,3}",
        last in r"|/git-upload-pack|/git-receive-pack|/git-upload-pack/\.\./git-receive-pack",
        is_websocket in any::<bool>(),
    ) {
        let rules = Entry::read_only("a.test".parse().unwrap()).rules("test", &|_| vec![]);
        let request = Request { is_websocket, ..Request::new(&to("a.test"), &method, &format!("{repository}{last}")) };
        let reads = matches!((&*method, &*last), ("GET" | "HEAD", _) | ("POST", "/git-upload-pack")) && !is_websocket;
        prop_assert_eq!(Policy::new(rules).decide_request(&request, &LinkGrants::default()).is_ok(), reads);
        prop_assert_eq!(request.is_reading(), reads);
    }
}

#[test]
fn the_docs_group_has_no_page_that_names_another_host() {
    let group = |host, target| Request::new(&to(host), "GET", target).group();
    assert_eq!(group("pkg.go.dev", "/net/http"), "@docs".parse().ok());
    assert_eq!(group("pkg.go.dev", "/a.test/module"), None);
}
