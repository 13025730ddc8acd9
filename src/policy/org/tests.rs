//! An organisation's rules, laid over a user's.

use super::*;
use crate::{Denial, Effect, Entry, Policy, Verdict};
use sbx_packages::{LinkGrants, Package};

const GUARDRAILS: &str = include_str!("../guardrails.cedar");
const STRICT: &str = include_str!("../strict.cedar");

fn decision(text: &str, request: OrgRequest) -> String {
    OrgPolicy::parse(text, "file")
        .unwrap()
        .permits(|| request)
        .map_or_else(|denial| denial.to_string(), |()| "yes".into())
}

fn package(text: &str, version: &str) -> Package {
    Package { name: text.parse().unwrap(), version: version.into() }
}

#[test]
fn each_question_fits_the_schema() {
    let schema = Schema::from_cedarschema_str(OrgPolicy::SCHEMA).unwrap().0;
    let address = "[::1.2.3.4]:1".parse().unwrap();
    for OrgRequest { action, kind, attributes, .. } in [
        OrgRequest::start(&SandboxAttributes::default()),
        OrgRequest::connect(&"a.test".parse().unwrap()),
        OrgRequest::dial(address),
        OrgRequest::publish(address),
        OrgRequest::mount("/a", true),
        OrgRequest::kit("a", "a", true),
        OrgRequest::image("a"),
        OrgRequest::server("a", "host", "a"),
        OrgRequest::tool("a", "a", "a"),
        OrgRequest::install(&package("npm:a", "1")),
    ] {
        let entity = json!([{ "uid": { "type": kind, "id": "" }, "attrs": attributes, "parents": [] }]);
        Entities::from_json_value(entity, Some(&schema)).unwrap();
        let action = format!("Action::\"{action}\"").parse().unwrap();
        assert!(schema.resources_for_action(&action).unwrap().any(|known| known.to_string() == kind));
    }
}

#[test]
fn the_examples_refuse_by_name_and_permit_the_twin() {
    let dial = |text: &str| OrgRequest::dial(text.parse().unwrap());
    let start = |guard, clone| OrgRequest::start(&SandboxAttributes { guard, clone, ..SandboxAttributes::default() });
    for (text, refused, twin, said) in [
        (GUARDRAILS, start(false, true), start(true, false), "`never-no-guard` forbids it (Changes to hooks"),
        (GUARDRAILS, dial("[::ffff:10.20.1.1]:22"), dial("10.21.1.1:22"), "`not-production`"),
        (
            GUARDRAILS,
            OrgRequest::tool("DELETE_all", "a", "b"),
            OrgRequest::tool("list", "a", "b"),
            "`no-destructive-tools`",
        ),
        (
            GUARDRAILS,
            OrgRequest::install(&package("npm:Event-Stream", "3.3.6")),
            OrgRequest::install(&package("npm:event-stream", "3.3.5")),
            "`hijacked-release`",
        ),
        (STRICT, start(true, false), start(true, true), "`always-clone`"),
        (
            STRICT,
            OrgRequest::mount("/srv", true),
            OrgRequest::mount("/home/a/work/b", false),
            "permits sbx to share /srv",
        ),
        (STRICT, OrgRequest::kit("a", "/a", false), OrgRequest::kit("a", "a", true), "permits sbx to use the kit /a"),
    ] {
        let refusal = decision(text, refused);
        assert!(refusal.contains(said), "{refusal}");
        assert_eq!(decision(text, twin), "yes");
    }
}

#[test]
fn no_rule_of_the_users_gets_past_it() {
    let all = || Entry::new(Effect::Allow, "**".parse().unwrap()).rules("test", &|_| Vec::new());
    let policy = Policy::new(all()).under(&OrgPolicy::parse(GUARDRAILS, "file").unwrap()).with(&all());
    let decide = |host: &str| policy.decide(&host.parse().unwrap(), &LinkGrants::default());
    assert!(matches!(decide("PASTE.example.com."), Verdict::Denied(Denial::Organisation(_))));
    let Verdict::Allowed(permit) = decide("example.com") else { panic!() };
    let request = crate::Request::new(&"paste.example.com".parse().unwrap(), "GET", "/");
    assert!(policy.decide_request(&request, &LinkGrants::default()).is_err());
    assert!(matches!(policy.check_address(&permit, [10, 20, 0, 1].into(), false), Err(Denial::Organisation(_))));
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let all = "permit (principal, action, resource);\r\n";
    for (rule, said) in [
        ("forbid (principal, action resource);".into(), "file, line 2"),
        (r#"forbid (principal, action == Action::"start", resource) when { resource.gaurd };"#.into(), "guard"),
        (r#"forbid (principal, action == Action::"conect", resource);"#.into(), "unrecognized action"),
        ("forbid (principal == ?principal, action, resource);".into(), "template"),
        (format!("forbid (principal, action, resource) when {{ {} }};", "(".repeat(100_000)), "deep"),
    ] {
        let error = sbx_base::error::with_hint(&OrgPolicy::parse(&format!("{all}{rule}"), "file").unwrap_err());
        assert!(error.contains(said), "{error}");
    }
}

#[test]
fn a_rule_that_cannot_be_evaluated_denies() {
    let all = "permit (principal, action, resource);";
    let overflow = format!("{all} forbid (principal, action, resource) when {{ {} + 1 < principal.uid }};", i64::MAX);
    assert!(decision(&overflow, OrgRequest::image("a")).contains("cannot be worked out"));
}

#[test]
fn an_empty_policy_denies() {
    assert!(decision("", OrgRequest::image("a")).contains("no rule"));
}
