//! `@github` and `--allow-push`, with real git on both sides.

use crate::mock::{KEY, Mock};
use crate::rig::Rig;

#[test]
fn git_pushes_to_the_granted_branches_only_with_a_token_that_it_never_held() {
    let mut rig = Rig::with_repository();
    let mock = Mock::start(&mut rig, "true");
    rig.host("git clone -q --bare . ../git/team/app.git; git clone -q --bare . ../git/team/other.git");
    rig.env.push(("GH_TOKEN", KEY.into()));
    rig.line(&format!("create shell --name box -m 512m --allow-network @github {}", mock.flags())).ok();
    let git = |script: &str| rig.sh(&format!("cd ~/app; {script}"));
    let branches = |name: &str| {
        rig.host(&format!("git -C ../git/team/{name}.git for-each-ref --format='%(refname:short) %(subject)'"))
    };

    rig.sh("git clone -q git@github.com:team/app.git ~/app").ok();
    git("head -c 3M /dev/urandom > large; git add .; git commit -qm second").ok();
    git("git push origin HEAD:agent/fix").fails(1, &["Blocked by network policy", "push:github.com/team/app:BRANCH"]);
    rig.line("create box --allow-push team/app:agent/*").ok();
    git("git push -q origin HEAD:agent/fix").ok();
    for refused in [
        "origin HEAD:main",
        "origin HEAD:agent/b HEAD:main",
        "origin :main",
        "origin HEAD:refs/tags/agent/v1",
        "https://github.com/team/other.git HEAD:agent/fix",
    ] {
        git(&format!("git push {refused}")).fails(1, &["Blocked by network policy"]);
    }
    assert_eq!([branches("app"), branches("other")], ["agent/fix second\nmain first\n", "main first\n"]);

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
    crate::agents::check_never_held(
        &rig,
        &[KEY, crate::services::basic("x-access-token").trim_start_matches("Basic ")],
    );
}
