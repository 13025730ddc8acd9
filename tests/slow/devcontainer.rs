//! A project's `devcontainer.json`, with an image from a real registry and with a Dockerfile on top of that.

use crate::mock::Mock;
use crate::registry::{Registry, alpine_like};
use crate::rig::{Ran, Rig, finish_within};
use crate::shared::scenario;
use serde_json::{Value, json};
use std::time::Duration;

const BUILD_TIMEOUT: Duration = Duration::from_secs(1800);
const DOCKERFILE: &str = r#"
ARG BASE
FROM $BASE AS dev
ARG GREETING=default
COPY conf /conf
RUN echo "$GREETING" >/greeting && wget -qO /fetched 'http://allowed.test/echo?build'
ENV BUILT=yes

FROM dev AS broken
RUN wget -qO /dev/null http://other.test/echo
"#;

struct Project {
    rig: Rig,
    mock: Mock,
    /// Stopped once the image has been built.
    registry: Option<Registry>,
    image: String,
}

scenario!(devcontainer, set_up -> Project, [
    its_image_is_used_only_once_it_is_trusted,
    a_denied_registry_is_not_asked,
    a_failed_build_names_the_blocked_host,
    its_dockerfile_is_built_without_the_masked_files,
    an_unrelated_edit_builds_nothing,
    a_built_image_is_reclaimable_once_no_sandbox_has_it,
]);

fn set_up() -> Project {
    let mut rig = Rig::new();
    finish_within(BUILD_TIMEOUT, &mut rig.command(&["prepare", "--kit", "docker"]), b"").ok();
    let registry = Registry::start(&mut rig);
    let mock = Mock::start(&mut rig, "true");
    let [lower, upper] = alpine_like(&rig);
    let process = json!({"Env": ["PATH=/opt/bin:/bin", "FROM_IMAGE=yes"]});
    let image = registry.push_image("musl", "amd64", process, &[&lower, &upper]);
    rig.write(".devcontainer/Dockerfile", DOCKERFILE);
    rig.write(".dockerignore", "conf/ignored");
    for name in ["copied", "ignored", "masked"] {
        rig.write(&format!("conf/{name}"), name);
    }
    rig.write("conf/.env", "API_KEY=6f1c9e0b7a2d4c58aa71\n");
    Project { rig, mock, registry: Some(registry), image }
}

impl Project {
    fn describe(&self, settings: Value) {
        self.rig.write(".devcontainer/devcontainer.json", &settings.to_string());
    }

    fn trust_a_build_of(&self, target: &str) {
        let args = json!({"BASE": self.image, "GREETING": "hello there"});
        self.describe(json!({"build": {"dockerfile": "Dockerfile", "context": "..", "args": args, "target": target}}));
        self.rig.line("trust").ok();
    }

    fn run(&self, flags: &str, script: &str) -> Ran {
        let line =
            format!("run shell -m 512m --mask masked --allow-network allowed.test {} {flags}", self.mock.flags());
        let arguments = Vec::from_iter(line.split_whitespace().chain(["--", "-ec", script]));
        finish_within(BUILD_TIMEOUT, &mut self.rig.command(&arguments), b"")
    }
}

fn its_image_is_used_only_once_it_is_trusted(project: &Project) {
    project.describe(json!({
        "image": project.image,
        "containerEnv": {"MORE": "${containerEnv:FROM_IMAGE}-more"},
        "initializeCommand": "touch on-host",
        "postCreateCommand": ["cp", "/etc/passwd", "/tmp/set-up"],
    }));
    let script = r#"echo "$FROM_IMAGE $MORE"; ls /tmp/set-up || true"#;
    assert_eq!(project.run("--rm", script).ok(), " \n");
    project.rig.line("trust").ok();
    let ran = project.run("--rm", script);
    ran.fails(0, &["initializeCommand"]);
    assert_eq!(ran.ok(), "yes yes-more\n/tmp/set-up\n");
    assert!(!project.rig.workspace.join("on-host").exists());
}

fn a_denied_registry_is_not_asked(project: &Project) {
    project.trust_a_build_of("dev");
    let deny = format!("--rm --deny-network {}", project.registry.as_ref().unwrap().host);
    project.run(&deny, "test ! -e /greeting").fails(0, &["sbx's own image", "cannot pull"]);
}

fn a_failed_build_names_the_blocked_host(project: &Project) {
    project.trust_a_build_of("broken");
    project.run("--rm", "test ! -e /greeting").fails(0, &["sbx's own image", "it was refused other.test:80"]);
}

fn its_dockerfile_is_built_without_the_masked_files(project: &Project) {
    project.trust_a_build_of("dev");
    let ran = project.run("--name box", r#"echo "$FROM_IMAGE $BUILT"; ls -A /conf; cat /greeting /fetched"#);
    ran.fails(0, &["hidden from the build: conf/.env, conf/masked"]);
    assert_eq!(ran.ok(), "yes yes\ncopied\nhello there\nbuild  0");
    project.rig.line("stop box").ok();
}

fn an_unrelated_edit_builds_nothing(project: &mut Project) {
    project.registry = None;
    project.rig.write("main.c", "edited");
    project.rig.write("conf/ignored", "edited");
    assert_eq!(project.run("--rm --name second", "cat /greeting").ok(), "hello there\n");
}

fn a_built_image_is_reclaimable_once_no_sandbox_has_it(Project { rig, .. }: &Project) {
    let kept = || {
        let items = rig.json("df");
        let is_kept =
            |item: &&Value| item["name"].as_str().unwrap().starts_with("build-") && item["reclaimable"] == false;
        items.as_array().unwrap().iter().filter(is_kept).count()
    };
    assert_eq!(kept(), 1);
    rig.line("rm box --force --purge").ok();
    assert_eq!(kept(), 0);
}

#[test]
fn a_server_among_the_start_up_commands_keeps_nobody_out() {
    let rig = Rig::new();
    let settings = json!({"postStartCommand": "touch /tmp/started; sleep 9001", "postAttachCommand": "sleep 9002"});
    rig.write(".devcontainer.json", &settings.to_string());
    rig.line("trust").ok();
    let created = rig.line("create shell --name box -m 512m");
    created.fails(0, &["sleep 9001` has not ended after 30 s"]);
    assert!(!created.err.contains("9002` has not ended"), "{created:?}");
    assert_eq!(rig.sh("test -e /tmp/started; pgrep -cfx 'sleep 900[12]'").ok(), "2\n");
}
