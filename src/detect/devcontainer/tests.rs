//! Whole `devcontainer.json` files.

use super::*;
use crate::tests::project;
use proptest::prelude::*;
use serde_json::json;
use std::os::unix::fs::symlink;

const FILE: &str = ".devcontainer/devcontainer.json";

fn read(settings: Value) -> Result<DevContainer> {
    let folder =
        project(&[(FILE, &settings.to_string()), (".devcontainer/Dockerfile", "ARG V=18\nFROM node:$V AS dev")]);
    devcontainer(folder.path(), "/work/app").map(Option::unwrap)
}

fn names(tools: &[ToolSpec]) -> String {
    Vec::from_iter(tools.iter().map(ToString::to_string)).join(" ")
}

#[test]
fn a_file_may_have_comments_and_come_from_windows() {
    let folder = project(&[(".devcontainer.json", "\u{feff}{\r\n// why\r\n\"image\": \"a.test/b:1\", /* c */\r\n}")]);
    let expected =
        DevContainer { file: ".devcontainer.json".into(), image: Some("a.test/b:1".into()), ..Default::default() };
    assert_eq!(devcontainer(folder.path(), "/w").unwrap(), Some(expected));
}

#[test]
fn of_several_files_the_first_is_used_and_the_others_are_named() {
    let folder = project(&[(".devcontainer/b/devcontainer.json", "{}"), (".devcontainer/a/devcontainer.json", "{}")]);
    let found = devcontainer(folder.path(), "/w").unwrap().unwrap();
    assert_eq!(found.file, ".devcontainer/a/devcontainer.json");
    assert_eq!(found.ignored, [".devcontainer/b/devcontainer.json"]);
}

#[test]
fn a_file_outside_the_project_is_not_read() {
    let (outside, folder) = (project(&[("devcontainer.json", "{}")]), project(&[]));
    symlink(outside.path(), folder.path().join(".devcontainer")).unwrap();
    assert_eq!(devcontainer(folder.path(), "/w").unwrap(), None);
}

#[test]
fn an_image_is_never_a_path() {
    for image in ["/home/a.tar", "./layout", "~/a", "a.tar.gz", "a; b", "oci://a", "a/../b", ""] {
        assert!(read(json!({"image": image})).is_err(), "{image}");
    }
}

#[test]
fn a_build_is_relative_to_the_file() {
    let args = json!({"V": "${localEnv:V:22}", "TOKEN": "${localEnv:PATH}"});
    let found =
        read(json!({"build": {"dockerfile": "Dockerfile", "context": "..", "args": args, "target": "dev"}})).unwrap();
    let build = found.build.unwrap();
    assert_eq!(build.dockerfile, build.context.join(".devcontainer/Dockerfile"));
    assert_eq!((build.args, build.target), ([("V".into(), "22".into())].into(), Some("dev".into())));
    assert_eq!((names(&found.image_tools).as_str(), found.ignored), ("node@22", vec!["build.args.TOKEN".into()]));
}

#[test]
fn a_build_stays_within_the_project() {
    let outside = project(&[("Dockerfile", "FROM a")]);
    for build in [
        json!({"dockerfile": "Dockerfile", "context": "../.."}),
        json!({"dockerfile": "Dockerfile", "context": "/"}),
        json!({"dockerfile": outside.path().join("Dockerfile")}),
    ] {
        let error = read(json!({"build": build})).unwrap_err();
        assert!(format!("{error:#}").contains("outside the project"), "{error:#}");
    }
    let folder = project(&[(FILE, r#"{"dockerFile": "link"}"#)]);
    symlink(outside.path().join("Dockerfile"), folder.path().join(".devcontainer/link")).unwrap();
    assert!(devcontainer(folder.path(), "/w").is_err());
}

#[test]
fn the_environment_never_comes_from_the_host() {
    let found = read(json!({
        "containerEnv": {"PATH": "${containerEnv:PATH}:/a", "GONE": "1", "LEAK": "${localEnv:PATH}", "A B": "1"},
        "remoteEnv": {"PATH": "${containerEnv:PATH}:${containerWorkspaceFolder}", "GONE": null, "U": "${env:PATH:a:b}"},
    }))
    .unwrap();
    assert_eq!(json!(found.env), json!({"PATH": "${PATH}:/a:/work/app", "U": "a:b"}));
    assert_eq!(found.ignored, ["containerEnv.LEAK", "containerEnv.A B"]);
}

#[test]
fn only_the_containers_own_ports_are_published() {
    let found =
        read(json!({"forwardPorts": [3000, "localhost:80", "db:5432", 0, 3000], "appPort": "81:8080"})).unwrap();
    assert_eq!(found.ports, [3000, 80, 8080]);
    assert_eq!(found.ignored, ["forwardPorts db:5432", "forwardPorts 0"]);
}

#[test]
fn commands_become_scripts_in_the_order_of_the_lifecycle() {
    let found = read(json!({
        "postCreateCommand": ["echo", "a b", "${localWorkspaceFolderBasename}"],
        "onCreateCommand": "echo ${HOME:-x}",
        "updateContentCommand": "",
        "postAttachCommand": {"only": "true"},
    }))
    .unwrap();
    assert_eq!(found.on_create, ["echo ${HOME:-x}", "echo 'a b' app"]);
    assert_eq!(found.on_attach, ["true"]);
}

#[test]
fn named_commands_all_run_and_one_failure_fails_them() {
    let found = read(json!({"postCreateCommand": {"a": "exit 3 # why", "b": ["echo", "it's"]}})).unwrap();
    let output = std::process::Command::new("sh").args(["-ec", &found.on_create[0]]).output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(3), &b"it's\n"[..]));
}

#[test]
fn what_is_not_honoured_is_named() {
    let found = read(json!({
        "name": "a", "customizations": {"a": 1}, "capAdd": [], "initializeCommand": "id", "mounts": ["a"], "x\u{1b}": 1,
        "build": {"options": ["--ssh"]},
    }));
    assert_eq!(found.unwrap().ignored, ["initializeCommand", "mounts", "x\u{fffd}", "build.options"]);
}

#[test]
fn common_features_become_tools() {
    let found = read(json!({"features": {
        "a.test/features/java:1": {"version": "21", "installMaven": true},
        "a.test/features/github-cli": {},
        "a.test/features/node:1": "22",
        "a.test/features/python:1": {"version": "os-provided"},
        "a.test/features/go:1": {"version": "none"},
        "a.test/features/ruby:1": {"version": "3; id"},
        "a.test/features/docker-in-docker:2": {},
        "a.test/features/aws-cli:1": {},
        "./rust": {},
    }}))
    .unwrap();
    assert_eq!((names(&found.tools).as_str(), found.wants_docker), ("node@22 python ruby java@21 maven gh", true));
    assert_eq!(found.ignored, ["the version of ruby in a.test/features/ruby:1", "a.test/features/aws-cli:1", "./rust"]);
}

#[test]
fn an_images_name_says_what_it_has() {
    for (image, expected) in [
        ("a.test/devcontainers/javascript-node:1-18-bullseye", "node@18"),
        ("a.test/devcontainers/typescript-node:4-bookworm", "node"),
        ("a.test/devcontainers/python:3-3.12", "python@3.12"),
        ("golang:1.23-alpine3.20", "go@1.23"),
        ("maven:3.9-eclipse-temurin-21", "java@21 maven@3.9"),
        ("a.test/devcontainers/base:ubuntu-24.04", ""),
    ] {
        assert_eq!(names(&tools::in_image(image)), expected);
    }
}

proptest! {
    #![proptest_config(sbx_testing::seeded(512))]
    #[test]
    fn any_value_at_any_key_is_refused_or_harmless(
        key in prop::sample::select([HONOURED, &CREATE_COMMANDS].concat()),
        text in r"([a./:;é\x00\x1b ]|\$\{|\}|localEnv:PATH|containerEnv:){0,6}",
        shape in 0..4_usize,
    ) {
        let value = &[json!(text), json!([text, 1]), json!({&text: text}), json!({"dockerfile": text, "A": [text]})][shape];
        if let Ok(found) = read(json!({key: value})) {
            prop_assert!(found.image.iter().all(|image| !image.starts_with(['.', '/']) && !image.contains([';', ' '])));
            prop_assert!(found.ignored.iter().all(|name| !name.contains(char::is_control)));
            prop_assert!(found.env.values().chain(&found.on_create).all(|text| !text.contains('\0')));
        }
    }
}
