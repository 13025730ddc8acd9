//! Each language at the version that a project's files ask for, building something.

use crate::rig::Rig;

fn output_in(files: &[(&str, &str)], script: &str) -> String {
    let rig = Rig::new();
    for (name, text) in files {
        rig.write(name, text);
    }
    rig.line("create shell --name box -m 2g").ok();
    let output = rig.sh(script).ok();
    assert_eq!(rig.logged("box", "blocked"), [""; 0]);
    output
}

#[test]
fn node_and_pnpm() {
    let package = r#"{"packageManager": "pnpm@10.18.0", "dependencies": {"is-number": "7.0.0"}}"#;
    let script =
        "pnpm install >&2; pnpm --version; node -p 'require(`is-number`)(1) + ` ` + parseInt(process.versions.node)'";
    assert_eq!(output_in(&[(".nvmrc", "v22"), ("package.json", package)], script), "10.18.0\ntrue 22\n");
}

#[test]
fn python_and_uv() {
    let project =
        "[project]\nname = 'a'\nversion = '1'\nrequires-python = '==3.12.*'\ndependencies = ['six']\n[tool.uv]\n";
    let script = "uv lock --refresh; uv run python -c 'import six, ssl, sys; print(sys.version_info[:2])'";
    let files = [("pyproject.toml", project), (".tool-versions", "uv latest")];
    assert_eq!(output_in(&files, script), "(3, 12)\n");
}

#[test]
fn a_pinned_rust() {
    let script =
        "echo 'fn main() { println!(\"built\") }' >/tmp/a.rs; rustc /tmp/a.rs -o /tmp/a; /tmp/a; cargo -V | cut -c-10";
    assert_eq!(output_in(&[("rust-toolchain.toml", "toolchain.channel = '1.81'")], script), "built\ncargo 1.81\n");
}
