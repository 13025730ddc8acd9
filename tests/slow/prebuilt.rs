//! The packages that `packaging/package.sh` has made, installed outside the checkout, on hosts unlike the one that built them.

use crate::agent::WRITE_ENVIRONMENT;
use crate::mock::{KEY, Mock, Mocked};
use crate::registry::alpine_like;
use crate::rig::{self, Rig};
use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Runs its arguments in the root file system `$ROOT`, as an ordinary user, with the folders `$FOLDERS` at their own paths.
const ENTER: &str = r#"
mount --bind "$ROOT" "$ROOT"
for folder in /dev /proc /sys $FOLDERS; do mkdir -p "$ROOT$folder"; mount --rbind "$folder" "$ROOT$folder"; done
mkdir -p "$ROOT/tmp" "$ROOT/old" "$ROOT/etc"; cp /etc/hosts /etc/resolv.conf "$ROOT/etc"
# Once the root has changed, the old one's programs run only through its own loader.
libraries=/old/usr/lib/$(uname -m)-linux-gnu
/sbin/pivot_root "$ROOT" "$ROOT/old"
exec "$libraries"/ld-linux-*.so.? --library-path "$libraries" /old/usr/bin/unshare --map-user=1000 --map-group=1000 "$@"
"#;

/// Fedora keeps its libraries in `lib64`, behind links to other names, and its roots under `/etc/pki`.
const FEDORA_LIKE: &str = r#"
mkdir -p ../root/{usr/{bin,lib64},etc/pki/tls/certs}; cd ../root; ln -s usr/{bin,lib64} .
for library in $(ldd /bin/sh /usr/bin/git | grep -o '/lib[^ ]*' | sort -u); do
    name=${library##*/}; cp "$library" "usr/lib64/${name%%.*}-15.so"; ln -s "${name%%.*}-15.so" "usr/lib64/$name"
done
cp /bin/sh usr/bin; echo ID=fedora > etc/os-release; cp "$SSL_CERT_FILE" etc/pki/tls/certs/ca-bundle.crt
"#;

const ALPINE_LIKE: &str = r#"
mv ../layers/1 ../root; cd ../root; mkdir etc/ssl; echo ID=alpine > etc/os-release; cp "$SSL_CERT_FILE" etc/ssl/cert.pem
"#;

fn package(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("dist").join(name);
    assert!(path.exists(), "{} is missing: run `packaging/package.sh {ARCH}-unknown-linux-musl`", path.display());
    path
}

fn set_up() -> Mocked {
    let mut rig = Rig::without_guest();
    let mock = Mock::start(&mut rig, WRITE_ENVIRONMENT);
    rig.host("mkdir ../user; echo mine > notes");
    Mocked { rig, mock }
}

/// Returns sbx's path.
fn unpack_archive(rig: &Rig) -> String {
    let archive = package(&format!("sbx-{VERSION}-{ARCH}-unknown-linux-musl.tar.gz"));
    let check = format!("(cd '{}'; sha256sum -c SHA256SUMS)", archive.parent().unwrap().display());
    rig.host(&format!("{check}; mkdir ../prefix; tar -xzf '{}' -C ../prefix --strip-components 1", archive.display()));
    rig.host("cd ../prefix/share; ls man/man1/sbx-run.1 bash-completion/completions/sbx zsh/site-functions/_sbx");
    format!("{}/prefix/bin/sbx", rig.root.display())
}

/// A turn of Claude Code, and then its undo. sbx gets a home that is empty, and no variable but those of `settings`.
fn does_the_main_job(Mocked { rig, mock }: &Mocked, sbx: &[&str], settings: &[(&str, String)]) {
    let run = |words: &str| {
        let mut command = rig.program(sbx[0]);
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", rig.root.join("user"));
        command.env("SBX_BACKEND", "tcg").env("ANTHROPIC_API_KEY", KEY).envs(settings.iter().cloned());
        rig::finish(command.args(&sbx[1..]).args(words.split_whitespace()), b"").ok()
    };
    assert!(run(&format!("run claude --rm --name box {} -- -p go", mock.flags())).contains("MOCK_RESULT"));
    let environment = rig.read("made-by-agent");
    assert!(environment.contains("sbx-placeholder") && !environment.contains(KEY));
    assert!(mock.requests().iter().any(|request| request.status == 200 && request.credential == KEY));
    assert!(run("diff box").contains("+++ b/made-by-agent"));
    run("undo box");
    assert_eq!(rig.host("ls; cat notes"), "notes\nmine\n");
    assert!(run("doctor").contains("guest: passed"));
}

fn mock_roots(rig: &Rig) -> (&'static str, String) {
    rig.env.iter().find(|(name, _)| *name == "SSL_CERT_FILE").unwrap().clone()
}

/// Spares a test the first run's downloads.
fn shared_cache() -> (&'static str, String) {
    rig::prepare("claude");
    ("SBX_CACHE_DIR", rig::cache().display().to_string())
}

#[test]
fn the_archive_does_the_main_job_from_an_empty_home() {
    let mocked = set_up();
    does_the_main_job(&mocked, &[&unpack_archive(&mocked.rig)], &[mock_roots(&mocked.rig)]);
}

#[test]
fn the_deb_does_the_main_job_from_an_empty_home() {
    let mocked = set_up();
    let deb = package(&format!("sbx_{VERSION}_{}.deb", rig::arch()));
    let dpkg = "unshare --map-root-user dpkg --root=../root --log=/dev/null --force-depends --force-bad-path";
    mocked.rig.host(&format!("mkdir -p ../root/var/lib/dpkg; {dpkg} -i '{}'", deb.display()));
    let sbx = format!("{}/root/usr/bin/sbx", mocked.rig.root.display());
    does_the_main_job(&mocked, &[&sbx], &[mock_roots(&mocked.rig)]);
}

/// `make_root` fills `../root`. It has no QEMU, and sbx must find its roots by itself.
fn the_archive_does_the_main_job_in(mocked: &Mocked, make_root: &str) {
    let rig = &mocked.rig;
    rig.host(make_root);
    let (sbx, cache) = (unpack_archive(rig), shared_cache());
    let folders = format!("{} {}", rig.root.display(), cache.1);
    let settings = [("ROOT", format!("{}/root", rig.root.display())), ("FOLDERS", folders), cache];
    does_the_main_job(mocked, &["unshare", "--map-root-user", "--mount", "sh", "-ec", ENTER, "sh", &sbx], &settings);
}

#[test]
fn the_archive_does_the_main_job_with_musl_and_no_glibc() {
    let mocked = set_up();
    alpine_like(&mocked.rig);
    the_archive_does_the_main_job_in(&mocked, ALPINE_LIKE);
}

#[test]
fn the_archive_does_the_main_job_with_fedoras_layout() {
    the_archive_does_the_main_job_in(&set_up(), FEDORA_LIKE);
}
