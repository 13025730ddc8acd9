//! The built-in mixins, each with its real tools. Go's, Maven's and Docker's registries are the mock.

use crate::mock::{KEY, Mock, Mocked};
use crate::rig::{Ran, Rig};
use crate::shared::scenario;

const BLOCKED: &str = "Blocked by network policy";

/// A sandbox `box` that reaches only `allowed.test` and what the kit brings. That host's TLS is the sandbox's own.
fn start(mut rig: Rig, kit: &str, registries: &str) -> (Rig, Mock) {
    let mock = Mock::start(&mut rig, "");
    rig.write("../home/config.toml", &format!("[registries]\n{registries}"));
    rig.write("../home/policy.toml", "preset = 'agent-only'\ninspect = 'all'");
    rig.line(&format!("create shell --name box -m 2g --kit {kit} --allow-network allowed.test {}", mock.flags())).ok();
    (rig, mock)
}

#[track_caller]
fn assert_nothing_was_refused(rig: &Rig) {
    assert_eq!(rig.logged("box", "blocked"), [""; 0]);
}

/// With no mirror, the kit's registry is the one that its client named, and is open for download only.
#[track_caller]
fn assert_has_a_default(rig: &Rig, url: &str) {
    rig.line("stop box").ok();
    rig.write("../home/config.toml", "");
    let check = |method| rig.line(&format!("policy check http {}/a --method {method} --sandbox box", url.trim()));
    assert_eq!([check("GET").status, check("PUT").status], [0, 1], "{url}");
}

/// Publishes `tools`, an image of the guest's own programs that has no roots.
const PUBLISH_IMAGE: &str = r#"
    programs=$(which sh curl cat)
    files=$({ echo "$programs"; ldd $programs | grep -o '/[^ :]*'; } | sort -u)
    tar -chf /tmp/layer --hard-dereference $files /bin/sh /etc/passwd 2>/dev/null
    mkdir -p public/v2/library/tools/{blobs,manifests}
    echo '{"token": "anonymous"}' >public/token
    cd public/v2/library/tools
    store() {
        digest=sha256:$(sha256sum <$1 | cut -c-64)
        cp $1 $2/$digest
        echo "{\"mediaType\": \"application/vnd.oci.image.$3\", \"digest\": \"$digest\", \"size\": $(stat -c %s $1)}"
    }
    layer=$(store /tmp/layer blobs layer.v1.tar)
    jq '{architecture: "amd64", os: "linux", config: {}, rootfs: {type: "layers", diff_ids: [.digest]}}' <<<$layer >/tmp/config
    store /tmp/config blobs config.v1+json | jq --argjson layer "$layer" \
        '{schemaVersion: 2, mediaType: "application/vnd.oci.image.manifest.v1+json", config: ., layers: [$layer]}' >manifests/latest
    store manifests/latest manifests manifest.v1+json"#;

const COMPOSE: &str = "services:
  web:
    image: built
    command: [python3, -m, http.server, '8000']
    environment: [LD_LIBRARY_PATH=/usr/lib/x86_64-linux-gnu]
    volumes: ['/usr:/usr:ro', '.:/site']
    working_dir: /site
    ports: ['8080:8000']
  client:
    image: built
    command: [sh, -c, 'curl -sS https://allowed.test/echo?compose web:8000/greeting --retry 60 --retry-delay 1 --retry-connrefused']
";

fn in_container(rig: &Rig, script: &str) -> Ran {
    rig.sh(&format!("docker run --rm built sh -c '{script}'"))
}

scenario!(docker, set_up -> Mocked, [
    its_daemon_waits_for_its_first_use,
    a_built_image_runs,
    a_container_obeys_the_policy,
    an_image_keeps_no_trace_of_the_sandbox,
    compose_works,
    a_container_outlives_a_pause,
    a_running_container_trusts_a_forks_ca,
    a_broken_daemon_config_is_named,
    its_default_registry_is_readable,
]);

fn set_up() -> Mocked {
    let (rig, mock) = start(Rig::new(), "docker", "docker = 'https://index.test/'");
    Mocked { rig, mock }
}

fn its_daemon_waits_for_its_first_use(Mocked { rig, .. }: &Mocked) {
    assert_eq!(rig.sh("pgrep dockerd").status, 1, "it waits for its first use");
}

fn a_built_image_runs(Mocked { rig, .. }: &Mocked) {
    rig.sh(PUBLISH_IMAGE).ok();
    rig.write("app/Dockerfile", "FROM tools\nRUN curl -fsS https://allowed.test/echo?build >/fetched\n");
    rig.sh("docker build -t built app").ok();
    assert_eq!(in_container(rig, "cat /fetched; curl -fsS https://allowed.test/echo?run").ok(), "build  0run  0");
    assert_nothing_was_refused(rig);
}

fn a_container_obeys_the_policy(Mocked { rig, .. }: &Mocked) {
    assert!(in_container(rig, "curl -sS https://denied.test/echo").ok().starts_with(BLOCKED));
    assert_eq!(rig.logged("box", "blocked"), ["denied.test"]);
}

fn an_image_keeps_no_trace_of_the_sandbox(Mocked { rig, .. }: &Mocked) {
    let added = rig.sh("docker save built | tar -xO --wildcards 'blobs/*' | grep -ac /dev/sbx || true").ok();
    assert_eq!(added, "0\n", "the image keeps no trace of the sandbox");
}

fn compose_works(Mocked { rig, .. }: &Mocked) {
    rig.write("compose.yaml", COMPOSE);
    rig.write("greeting", "hello");
    assert_eq!(rig.sh("docker compose up -d web; docker compose run --rm -T client").ok(), "compose  0hello");
}

fn a_container_outlives_a_pause(Mocked { rig, .. }: &Mocked) {
    let started = rig.sh("docker inspect -f '{{.State.StartedAt}}' project-web-1").ok();
    rig.line("pause box").ok();
    rig.line("resume box").ok();
    assert_eq!(rig.sh("curl -fsS localhost:8080/greeting").ok(), "hello");
    assert_eq!(rig.sh("docker inspect -f '{{.State.StartedAt}}' project-web-1").ok(), started);
}

fn a_running_container_trusts_a_forks_ca(Mocked { rig, .. }: &Mocked) {
    // A fork has a CA of its own, which a container that was already running must get.
    rig.line("fork box twin").ok();
    assert_eq!(
        rig.line("exec twin docker exec project-web-1 curl -fsS https://allowed.test/echo?twin").ok(),
        "twin  0"
    );
    rig.line("rm -f twin").ok();
}

fn a_broken_daemon_config_is_named(Mocked { rig, .. }: &Mocked) {
    rig.line("stop box").ok();
    rig.sh("sudo sed -i '1s/^/?/' /etc/docker/daemon.json; docker ps").fails(1, &["cannot start", "daemon.json"]);
    rig.sh("sudo sed -i '1s/^?//' /etc/docker/daemon.json").ok();
    assert_eq!(in_container(rig, "cat /fetched").ok(), "build  0");
}

fn its_default_registry_is_readable(Mocked { rig, .. }: &Mocked) {
    let usual = rig.sh("sudo unshare -n docker buildx imagetools inspect a 2>&1 | grep -o 'https://[^/]*/v2' || true");
    assert_has_a_default(rig, &usual.ok());
}

#[test]
fn rust_builds_with_a_crate() {
    let (rig, _mock) = start(Rig::new(), "rust", "");
    rig.write("Cargo.toml", "package = { name = 'a', edition = '2024' }\ndependencies.itoa = '1'\n");
    rig.write("src/main.rs", "fn main() {\n    print!(\"{}\", itoa::Buffer::new().format(42));\n}\n");
    assert_eq!(rig.sh("cargo fmt --check; cargo clippy -q; cargo run -q").ok(), "42");
    assert_nothing_was_refused(&rig);
}

#[test]
fn uv_adds_a_package() {
    let (rig, _mock) = start(Rig::new(), "python", "");
    let script = "uv init -q --bare; uv add -q six==1.16.0; uv run python -c 'import six; print(six.__version__)'";
    assert_eq!(rig.sh(script).ok(), "1.16.0\n");
    assert_nothing_was_refused(&rig);
    rig.line("policy deny package pypi:idna").ok();
    let refused = rig.sh("uv add idna");
    assert!(refused.status != 0 && refused.err.contains("deny package pypi:idna"), "{refused:?}");
}

#[test]
fn each_of_nodes_package_managers_adds_a_package() {
    let (rig, _mock) = start(Rig::new(), "node", "");
    for (folder, manifest, tool, version) in [
        ("a", "{}", "pnpm", ""),
        ("b", "{}", "yarn", "1."),
        ("c", r#"{"packageManager": "yarn@4.9.1"}"#, "yarn", "4.9.1"),
    ] {
        rig.write(&format!("{folder}/package.json"), manifest);
        let found = rig.sh(&format!("cd {folder}; {tool} add is-number@7.0.0 >&2; {tool} --version")).ok();
        assert!(
            found.starts_with(version) && rig.read(&format!("{folder}/package.json")).contains("is-number"),
            "{found}"
        );
    }
    assert_nothing_was_refused(&rig);
}

#[test]
fn node_comes_in_the_version_that_is_asked_for() {
    let (rig, _mock) = start(Rig::new(), "node --kit-arg node.version=24", "");
    let script = "npm install -s is-number@7.0.0; node -p 'require(`is-number`)(1) && process.version'";
    assert!(rig.sh(script).ok().starts_with("v24."));
    assert_nothing_was_refused(&rig);
}

#[test]
fn go_builds_with_a_module_from_the_users_proxy() {
    let mut rig = Rig::new();
    rig.env.extend([("GOPROXY", "https://index.test/public".into()), ("GONOSUMDB", "example.test".into())]);
    let (mut rig, _mock) = start(rig, "go", "");
    let module = "example.test/word@v1.0.0";
    let versions = "public/example.test/word/@v";
    rig.write(&format!("{module}/word.go"), "package word\nconst Word = \"hello\"\n");
    rig.write(&format!("{versions}/v1.0.0.mod"), "module example.test/word\n");
    rig.write(&format!("{versions}/v1.0.0.info"), r#"{"Version": "v1.0.0"}"#);
    rig.write("app/go.mod", "module app\ngo 1.22\nrequire example.test/word v1.0.0\n");
    rig.write("app/main.go", "package main\nimport \"example.test/word\"\nfunc main() { println(word.Word) }\n");
    let pack = format!("import zipfile; zipfile.ZipFile('{versions}/v1.0.0.zip', 'w').write('{module}/word.go')");
    let built = rig.sh(&format!("python3 -c \"{pack}\"; cd app; go mod tidy; go install; app 2>&1"));
    assert_eq!(built.ok(), "hello\n");
    assert_nothing_was_refused(&rig);
    rig.env.retain(|(name, _)| *name != "GOPROXY");
    assert_has_a_default(&rig, &rig.sh("GOENV=off go env GOPROXY | cut -d, -f1").ok());
}

#[test]
fn maven_fetches_from_the_users_mirror_and_java_trusts_the_sandbox() {
    let (rig, mock) = start(Rig::new(), "java", "maven = 'https://index.test/public/'");
    let parent = "<groupId>a</groupId><artifactId>b</artifactId><version>1</version>";
    let pom =
        |own: &str| format!("<project><modelVersion>4.0.0</modelVersion>{own}<packaging>pom</packaging></project>");
    rig.write("public/a/b/1/b-1.pom", &pom(parent));
    rig.write("pom.xml", &pom(&format!("<parent>{parent}<relativePath/></parent><artifactId>c</artifactId>")));
    rig.sh("mvn -B validate").ok();
    assert!(mock.requests().iter().any(|seen| seen.target == "/public/a/b/1/b-1.pom" && seen.status == 200));
    let fetch = "new java.net.URL(words[0]).openStream().transferTo(System.out); System.out.flush();";
    rig.write(
        "A.java",
        &format!("class A {{ public static void main(String[] words) throws Exception {{ {fetch} }} }}"),
    );
    assert_eq!(rig.sh("javac A.java; java A https://allowed.test/echo?java").ok(), "java  0");
    assert_nothing_was_refused(&rig);
    let usual =
        "unzip -p /usr/share/maven/lib/maven-model-builder-3.x.jar '*/pom-4*' | grep -oP '<url>\\K[^<]*' | sort -u";
    assert_has_a_default(&rig, &rig.sh(usual).ok());
}

#[test]
fn gh_reads_with_the_brokered_token_and_cannot_write() {
    let rig = Rig::new();
    rig.piped("secret set github", KEY).ok();
    let (rig, mock) = start(rig, "gh", "");
    assert_eq!(rig.sh("gh api repos/a/b --jq .node_id").ok(), "R_1\n");
    assert!(mock.last().credential.ends_with(KEY) && !rig.sh("gh auth token").ok().contains(KEY));
    rig.sh("gh api -X DELETE repos/a/b").fails(1, &["403"]);
    assert_eq!(mock.requests().len(), 1);
}

#[test]
fn the_browser_trusts_the_sandbox_and_obeys_the_policy() {
    let (rig, _mock) = start(Rig::new(), "browser", "");
    let page = rig.sh("chromium --screenshot=page.png --dump-dom https://allowed.test/echo?browser").ok();
    assert!(page.contains("browser  0"), "{page}");
    assert!(std::fs::read(rig.workspace.join("page.png")).unwrap().starts_with(b"\x89PNG"));
    assert_nothing_was_refused(&rig);
    assert!(rig.sh("chromium --dump-dom https://denied.test/echo").ok().contains(BLOCKED));
}

#[test]
fn cargo_builds_again_with_no_network_and_says_why_a_crate_is_refused() {
    let mut rig = Rig::new();
    rig.write(
        "Cargo.toml",
        "package = { name = 'a', edition = '2024' }\ndependencies = { itoa = '1', rustversion = '1' }\n",
    );
    rig.write("src/main.rs", "fn main() {}\n");
    let install = |rig: &Rig, flag: &str| {
        rig.line(&format!("create shell --name box -m 2g --kit rust {flag}")).ok();
        rig.sh("rm -f Cargo.lock; cargo check --target-dir /tmp/target").ok();
        assert_eq!(
            rig.packages("box", &["verified", "install_scripts"]),
            ["cargo:itoa true false", "cargo:rustversion true true"]
        );
    };
    install(&rig, "");
    rig.line("rm box").ok();
    let upstream = rig.cut_off();
    install(&rig, "--offline");
    rig.line("policy deny package cargo:itoa").ok();
    rig.sh("rm -r ~/.cargo/registry; cargo fetch").fails(101, &["the rule `deny package cargo:itoa` forbids it"]);
    assert!(upstream.accept().is_err());
}
