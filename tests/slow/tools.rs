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

/// Makes a root of the user's, and two more JDKs. One's store has only that root, as PKCS #12.
const ADD_A_ROOT: &str = r#"
    keytool -genkeypair -keyalg EC -dname CN=mine -alias mine -keystore /tmp/keys -storepass secret
    keytool -exportcert -alias mine -keystore /tmp/keys -storepass secret -file /tmp/root
    jlink --add-modules java.base --output ~/jdk; rm ~/jdk/lib/security/cacerts
    cp -r ~/jdk shared-jdk
    add='-importcert -noprompt -file /tmp/root -storepass changeit -alias'
    plain='-J-Dkeystore.pkcs12.certProtectionAlgorithm=NONE -J-Dkeystore.pkcs12.macAlgorithm=NONE'
    keytool $add other $plain -keystore ~/jdk/lib/security/cacerts
    cp /etc/sbx/cacerts shared-jdk/lib/security/cacerts
    shared-jdk/bin/keytool $add root-1 -cacerts
    sudo keytool $add root-1 -cacerts
    javac Roots.java
"#;
const ROOTS: &str = r#"
import javax.net.ssl.*;
class Roots { public static void main(String[] words) throws Exception {
    var factory = TrustManagerFactory.getInstance("PKIX");
    factory.init((java.security.KeyStore) null);
    var names = new java.util.ArrayList<String>();
    for (var root : ((X509TrustManager) factory.getTrustManagers()[0]).getAcceptedIssuers())
        names.add(root.getSubjectX500Principal().getName());
    System.out.println(names.contains("CN=mine") + " " + names.stream().anyMatch(name -> name.contains("sbx")));
} }"#;

#[test]
fn each_jdk_trusts_the_sandbox_and_what_keytool_adds_across_a_restart() {
    let rig = Rig::new();
    rig.write("Roots.java", ROOTS);
    rig.write(".gitignore", "shared-jdk");
    rig.line("create shell --name box -m 2g --tool java").ok();
    rig.sh(ADD_A_ROOT).ok();
    for _ in 0..2 {
        let trusted = rig.sh("for java in java ~/jdk/bin/java shared-jdk/bin/java; do $java Roots; done");
        assert_eq!(trusted.ok(), "true true\n".repeat(3));
        rig.line("stop box").ok();
    }
    let on_host = std::fs::read(rig.workspace.join("shared-jdk/lib/security/cacerts")).unwrap();
    assert!(!on_host.windows(6).any(|bytes| bytes == b"root-1"));
}
