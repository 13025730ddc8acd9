//! What the base image has, although its set-up takes shortcuts. `tests/slow/base_image.rs` has what needs a registry.

use crate::rig::Rig;
use crate::shared::Shared;

static SANDBOX: Shared<Rig> = Shared::new(|| {
    let rig = Rig::new();
    rig.line("create shell --name box -m 512m").ok();
    rig
});

#[track_caller]
fn output(script: &str) -> String {
    SANDBOX.lock().sh(&format!("cd $(mktemp -d); {script}")).ok()
}

#[test]
fn the_programs_that_the_docs_name_run() {
    output("for name in bash git git-lfs curl rg jq nano python python3 node gcc g++ make; do $name --version; done");
}

#[test]
fn a_c_program_builds() {
    assert_eq!(output(r#"echo 'int puts(); int main() { puts("built"); }' >a.c; make -s a; ./a"#), "built\n");
}

#[test]
fn every_package_is_configured() {
    assert_eq!(output("sudo dpkg --audit; dpkg-query -Wf '${db:Status-Abbrev}\\n' | sort -u"), "ii \n");
}

#[test]
fn each_of_debians_root_certificates_is_trusted() {
    let script = r#"roots=(/usr/share/ca-certificates/mozilla/*.crt)
        diff <(printf '%s\n' "${roots[@]}" | sort) <(readlink -f /etc/ssl/certs/*.0 | grep /mozilla/ | sort)
        cat "${roots[@]}" | { ! grep -vxFf /etc/ssl/certs/ca-certificates.crt; }
        openssl verify -no-CAfile -no-CAstore -no_check_time "${roots[0]}""#;
    output(script);
}

#[test]
fn a_kernel_module_loads_with_those_that_it_needs() {
    assert_eq!(output("sudo modprobe vfat; grep -o '^v*fat' /proc/modules"), "vfat\nfat\n");
}

#[test]
fn pip_and_the_usual_modules_start_without_compiling() {
    let script = r#"python3 -v -m pip install --help >/dev/null 2>log
        python3 -v -c 'import argparse, asyncio, decimal, json, multiprocessing, sqlite3, unittest, venv' 2>>log
        grep -q "code object from '.*/asyncio/.*pyc'" log; sed -n 's/^# code object from \(.*\.py\)$/\1/p' log"#;
    assert_eq!(output(script), "");
}

#[test]
fn a_module_that_has_no_bytecode_works() {
    assert_eq!(output(r#"python3 -c 'print("\u3042".encode("shift_jis").hex())'"#), "82a0\n");
}
