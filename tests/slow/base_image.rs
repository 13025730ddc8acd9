//! The base image's package managers and compilers, with the real registries.

use crate::rig::Rig;
use crate::shared::Shared;

const ADDON: &str = r#"
echo '{"targets": [{"target_name": "addon", "sources": ["addon.c"]}]}' >binding.gyp; echo '{}' >package.json
cat >addon.c <<'END'
#include <node_api.h>
NAPI_MODULE_INIT() { napi_value answer; napi_create_int32(env, 42, &answer); return answer; }
END
npm install >&2; node -p 'require("./build/Release/addon")'
"#;

/// Each has a script that the set-up skips, or one that calls a program that it skips.
const REINSTALLED: &str = "ca-certificates libc6 libpam0g libpam-modules e2fsprogs";

static SANDBOX: Shared<Rig> = Shared::new(|| {
    let rig = Rig::new();
    rig.line("create shell --name box -m 2g").ok();
    rig
});

#[track_caller]
fn output(script: &str) -> String {
    SANDBOX.lock().sh(&format!("cd $(mktemp -d); {script}")).ok()
}

#[test]
fn npm_installs_a_package() {
    assert_eq!(output(r#"npm install is-number >&2; node -p 'require("is-number")(1)'"#), "true\n");
}

#[test]
fn npx_runs_a_package() {
    assert_eq!(output("npx -y semver@7 -i minor 1.2.3"), "1.3.0\n");
}

#[test]
fn a_native_addon_builds() {
    assert_eq!(output(ADDON), "42\n");
}

#[test]
fn pip_installs_into_a_virtual_environment() {
    output("python3 -m venv env; env/bin/pip install six; env/bin/python -c 'import six'");
}

#[test]
fn a_cpp_program_builds_against_openssl_and_python() {
    let source =
        r"#include <Python.h>\n#include <openssl/ssl.h>\n#include <string>\nint main() { return !TLS_method(); }";
    output(&format!("printf '{source}' >a.cc; g++ a.cc $(pkg-config --cflags --libs python3 openssl); ./a.out"));
}

#[test]
fn apt_installs_and_reinstalls_on_a_sound_database() {
    let trusted = "cat <(grep -v '^#' /etc/ca-certificates.conf) <(ls /etc/ssl/certs/*.pem) | grep -v /sbx | sort";
    let script = format!(
        "{trusted} >before; export DEBIAN_FRONTEND=noninteractive; sudo apt-get update -q --error-on=any >&2
        sudo apt-get install -qy --no-install-recommends --reinstall python3-six cron {REINSTALLED} >&2
        sudo apt-get check >&2; sudo dpkg --audit; {trusted} | diff before -"
    );
    assert_eq!(output(&script), "");
}
