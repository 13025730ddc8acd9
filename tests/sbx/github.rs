//! `@github` and `--allow-push`, with real git on both sides.

use crate::mock::{KEY, Mock, Mocked};
use crate::rig::{Ran, Rig};
use crate::shared::scenario;

fn git(rig: &Rig, script: &str) -> Ran {
    rig.sh(&format!("cd ~/app; {script}"))
}

fn branches(rig: &Rig, repository: &str) -> String {
    rig.host(&format!("git -C ../git/team/{repository}.git for-each-ref --format='%(refname:short) %(subject)'"))
}

scenario!(pushing, set_up -> Mocked, [
    a_clone_by_its_ssh_url_works,
    a_push_needs_a_grant,
    a_granted_branch_is_pushed,
    no_other_ref_is_pushed,
    the_api_can_open_a_pull_request_but_change_no_branch,
    the_guest_never_holds_the_token,
]);

fn set_up() -> Mocked {
    let mut rig = Rig::with_repository();
    let mock = Mock::start(&mut rig, "true");
    rig.host("git clone -q --bare . ../git/team/app.git; git clone -q --bare . ../git/team/other.git");
    rig.env.push(("GH_TOKEN", KEY.into()));
    rig.line(&format!("create shell --name box -m 512m --allow-network @github {}", mock.flags())).ok();
    Mocked { rig, mock }
}

fn a_clone_by_its_ssh_url_works(Mocked { rig, .. }: &Mocked) {
    rig.sh("git clone -q git@github.com:team/app.git ~/app").ok();
}

fn a_push_needs_a_grant(Mocked { rig, .. }: &Mocked) {
    git(rig, "head -c 3M /dev/urandom > large; git add .; git commit -qm second").ok();
    git(rig, "git push origin HEAD:agent/fix")
        .fails(1, &["Blocked by network policy", "push:github.com/team/app:BRANCH"]);
}

fn a_granted_branch_is_pushed(Mocked { rig, .. }: &Mocked) {
    rig.line("create box --allow-push team/app:agent/*").ok();
    git(rig, "git push -q origin HEAD:agent/fix").ok();
}

fn no_other_ref_is_pushed(Mocked { rig, .. }: &Mocked) {
    for refused in [
        "origin HEAD:main",
        "origin HEAD:agent/b HEAD:main",
        "origin :main",
        "origin HEAD:refs/tags/agent/v1",
        "https://github.com/team/other.git HEAD:agent/fix",
    ] {
        git(rig, &format!("git push {refused}")).fails(1, &["Blocked by network policy"]);
    }
    assert_eq!([branches(rig, "app"), branches(rig, "other")], ["agent/fix second\nmain first\n", "main first\n"]);
}

fn the_api_can_open_a_pull_request_but_change_no_branch(Mocked { rig, .. }: &Mocked) {
    let api = |method: &str, path: &str, body: &str| {
        rig.curl(&format!(
            "-X {method} -H \"authorization: Bearer $GH_TOKEN\" --json '{body}' https://api.github.com{path}"
        ))
    };
    let open = |id: &str| {
        format!(
            r#"{{"query":"mutation($input:CreatePullRequestInput!){{createPullRequest(input:$input){{pullRequest{{id}}}}}}","variables":{{"input":{{"repositoryId":"{id}"}}}}}}"#
        )
    };
    for (method, path, body, status) in [
        ("GET", "/repos/team/app/pulls", "", "200"),
        ("POST", "/graphql", r#"{"query":"{viewer{login}}"}"#, "200"),
        ("POST", "/repos/team/app/pulls", "{}", "200"),
        ("POST", "/graphql", &open("R_1"), "200"),
        ("POST", "/graphql", &open("R_2"), "403"),
        ("POST", "/graphql", r#"{"query":"mutation{mergePullRequest(input:{}){clientMutationId}}"}"#, "403"),
        ("PUT", "/repos/team/app/pulls/1/merge", "{}", "403"),
        ("PATCH", "/repos/team/app/git/refs/heads/main", "{}", "403"),
    ] {
        assert_eq!(api(method, path, body), status, "{method} {path} {body}");
    }
}

fn the_guest_never_holds_the_token(Mocked { rig, .. }: &Mocked) {
    crate::leaks::check_never_held(rig, &[KEY, crate::services::basic("x-access-token").trim_start_matches("Basic ")]);
}
