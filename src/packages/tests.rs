//! Registries' URLs, listings and files, lock files, and the cache.

use std::io::Write;
use std::path::Path;

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::Ecosystem::{Apt, Cargo, Npm, Pypi};
use crate::cache::Spool;
use crate::formats::apt;
use crate::formats::contents::Contents;
use crate::formats::url_path::{self, Resource, within};
use crate::*;
use sbx_base::size::Size;

const EMPTY: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

fn name(text: &str) -> PackageName {
    text.parse().unwrap()
}

#[test]
fn a_path_names_its_package() {
    for (ecosystem, path, expected) in [
        (Npm, "left-pad", "listing npm:left-pad"),
        (Npm, "@a/b", "listing npm:@a/b"),
        (Npm, "a-1/-/a-1-2.0.0-rc-1.tgz", "file npm:a-1@2.0.0-rc-1"),
        (Npm, "@a/b/-/@a/b-1.0.0.tgz", "file npm:@a/b@1.0.0"),
        (Npm, "a/-/A-1.0.0.tgz", "file npm:a@1.0.0"),
        (Npm, "-/v1/search", "nothing"),
        (Npm, "-/ping", "nothing"),
        (Npm, "@a/b/latest", "manifest npm:@a/b"),
        (Npm, "a/1.0.0", "manifest npm:a"),
        (Npm, "a/next", "about npm:a"),
        (Pypi, "Zope.Event", "listing pypi:zope-event"),
        (Pypi, "x/Zope.Event-1.0-py3-none-any.whl", "file pypi:zope-event@1.0"),
        (Pypi, "x/zope-event-1.0.tar.gz", "file pypi:zope-event@1.0"),
        (Pypi, "x/a-1+cpu-cp312-abi3-x.whl.metadata", "metadata pypi:a@1+cpu"),
        (Pypi, "x/a.whl", "nothing"),
        (Pypi, "Zope.Event/1.0/json", "page pypi:zope-event@1.0"),
        (Cargo, "se/rd/serde_json", "listing cargo:serde_json"),
        (Cargo, "3/s/syn", "listing cargo:syn"),
        (Cargo, "config.json", "index"),
        (Cargo, "crates/md-5/0.1.0+a/download", "file cargo:md-5@0.1.0+a"),
        (Cargo, "crates/md-5/md-5-0.1.0-b.1.crate", "file cargo:md-5@0.1.0-b.1"),
        (Apt, "pool/main/g/gcc/g++_14.2~a-1_amd64.deb", "file apt:g++@14.2~a-1"),
        (Apt, "dists/trixie/InRelease", "index"),
    ] {
        let found = match within(ecosystem, &Vec::from_iter(path.split('/'))) {
            Some(Resource::Listing(name)) => {
                assert_eq!(
                    within(
                        ecosystem,
                        &Vec::from_iter(url_path::of_listing(&name).replace("%2f", "/").split_terminator('/'))
                    ),
                    Some(Resource::Listing(name.clone()))
                );
                format!("listing {name}")
            }
            Some(Resource::File(package)) => format!("file {package}"),
            Some(Resource::Metadata(package)) => format!("metadata {package}"),
            Some(Resource::Manifest(name)) => format!("manifest {name}"),
            Some(Resource::About(name)) => format!("about {name}"),
            Some(Resource::ReleasePage(package)) => format!("page {package}"),
            Some(Resource::Index(_)) => "index".into(),
            None => "nothing".into(),
        };
        assert_eq!(found, expected);
    }
}

/// With the last release withheld.
fn without_last(package: &str, text: &str, accepts: &str) -> (Listing, String) {
    let listing = Listing::parse(&name(package), text.as_bytes()).unwrap();
    let mut reasons = vec![None; listing.releases.len()];
    *reasons.last_mut().unwrap() = Some("too \"new\"".into());
    let page = listing.withhold(&name(package), text.as_bytes(), &reasons, accepts).unwrap().unwrap();
    (listing, String::from_utf8(page.text).unwrap())
}

#[test]
fn npm_is_left_the_version_before_and_no_link_of_a_publishers() {
    let version = |url: &str| json!({ "tarball": "https://x.test", "dependencies": { "b": "npm:@c/d@^1" }, "peerDependencies": [], "dist": { "tarball": url } });
    let versions = json!({ "1.10.0": version("a"), "1.9.0": version("b"), "2.0.0-rc": version("c"), "2.0.1-rc": { "dist": { "tarball": null, "shasum": 1 } }, "3.0.0": version("d") });
    let text = json!({ "dist-tags": { "latest": "3.0.0" }, "versions": versions, "time": { "3.0.0": "2030-01-01T00:00:00.5Z" } });
    let (listing, page) = without_last("npm:a", &text.to_string(), "");
    assert_eq!(String::from_iter(listing.releases.iter().map(|release| &*release.url)), "abcd");
    assert!(listing.needs == [name("npm:@c/d")] && listing.releases[4].published.is_some());
    let page: Value = serde_json::from_str(&page).unwrap();
    assert!(page["dist-tags"]["latest"] == "1.10.0" && page["versions"]["3.0.0"].is_null());
    assert!(
        page["policyRestrictions"]["versions"]["3.0.0"].is_object()
            && page["policyRestrictions"]["message"] == "too \"new\""
    );
}

#[test]
fn a_python_release_is_yanked_in_the_form_that_its_client_reads() {
    let file = |url: &str| json!({ "url": url, "filename": "f", "hashes": { "md5": "00", "sha256": EMPTY }, "upload-time": "2030-01-01T00:00:00Z" });
    let json = json!({ "files": [file("../a-b-1.0-rc1.tar.gz"), file("a_b-2-py3-none-any.whl")] }).to_string();
    let html = format!(
        "<link href=x><A data-requires-python=\">=3\" href='../a-b-1.0-rc1.tar.gz#sha256={EMPTY}'>href=y</a><a\nhref=a_b-2-py3-none-any.whl>"
    );
    for (text, accepts, mark) in [
        (&json, "+json", r#""yanked":"too \"new\"""#),
        (&json, "", "yanked=\"too &quot;"),
        (&html, "+json", "yanked=\"too &quot;"),
    ] {
        let (listing, page) = without_last("pypi:A.b", text, accepts);
        assert_eq!(Vec::from_iter(listing.releases.iter().map(|release| &*release.version)), ["1.0-rc1", "2"]);
        assert_eq!((page.matches(mark).count(), page.starts_with('{')), (1, mark.starts_with('"')), "{page}");
        let again = Listing::parse(&name("pypi:a-b"), page.as_bytes()).unwrap();
        assert_eq!(again.releases[0].digest, Digest::from_hex("sha256", EMPTY));
    }
}

#[test]
fn a_python_index_is_read_as_html() {
    let html = "<!-- <a href='a-0.tar.gz'> --><a href='a-1%2Bx.tar.gz?p=&#49;&amp;q=2' href=a-9.tar.gz>é</a><a href='a-2.tar.gz'/>";
    let (listing, page) = without_last("pypi:a", html, "");
    let urls = Vec::from_iter(listing.releases.iter().map(|release| &*release.url));
    assert_eq!(urls, ["a-1%2Bx.tar.gz?p=1&q=2", "a-2.tar.gz"]);
    assert_eq!(page, html.replace("'/>", "' data-yanked=\"too &quot;new&quot;\">"));
}

#[test]
fn a_crate_is_yanked_and_needs_nothing_for_its_tests() {
    let line = |version| json!({ "vers": version, "cksum": EMPTY, "deps": [{ "name": "a", "package": "b" }, { "name": "c", "kind": "dev" }] });
    let (listing, page) = without_last("cargo:x", &format!("{}\r\n{}\n", line("1.0.0"), line("1.0.1")), "");
    assert_eq!(listing.needs, [name("cargo:b")]);
    assert_eq!(Vec::from_iter(page.lines().map(|line| line.contains("yanked"))), [false, true]);
}

#[test]
fn a_debs_hash_is_found_in_its_list() {
    let list = format!(
        "Package: a\nVersion: 1:2\nFilename: pool/a.deb\nSHA256: {EMPTY}\n\nFilename: pool/b.deb\nSHA256: 00\nVersion: 3"
    );
    let mut table = Vec::new();
    apt::tabulate(list.as_bytes(), &mut table).unwrap();
    let find =
        |file| apt::find(str::from_utf8(&table).unwrap(), file).map(|found| (found.version, found.digest.is_some()));
    assert_eq!(
        ["pool/a.deb", "pool/b.deb", "a.deb"].map(find),
        [Some(("1:2".into(), true)), Some(("3".into(), false)), None]
    );
}

#[test]
fn a_list_of_packages_is_told_by_its_path() {
    let folders = [
        "/d/binary-all/by-hash/SHA256/0",
        "/d/binary-all/Packages.xz",
        "/d/binary-all/Packages.diff/by-hash/SHA256/0",
        "/d/binary-all/Release",
    ];
    assert_eq!(folders.map(apt::listed_folder), [Some("/d/binary-all"), Some("/d/binary-all"), None, None]);
}

fn archive(files: &[(&str, &str)]) -> std::fs::File {
    let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(tempfile::tempfile().unwrap(), Default::default()));
    for (path, text) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        tar.append_data(&mut header, path, text.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap().finish().unwrap()
}

#[test]
fn install_scripts_are_told_from_the_file_itself() {
    let plain = ("p/package.json", r#"{"scripts":{"test":"a"}}"#);
    let scripted = ("p/package.json", r#"{"scripts":{"postinstall":"a"}}"#);
    for (ecosystem, files, expected) in [
        (Npm, &[plain, ("p/sub/package.json", scripted.1)][..], Some(false)),
        (Npm, &[plain, scripted], Some(true)),
        (Npm, &[plain, ("p/binding.gyp", "")], Some(true)),
        (Npm, &[], None),
        (Cargo, &[("a/Cargo.toml", "[package]\nbuild = false"), ("a/build.rs", "")], Some(false)),
        (Cargo, &[("a/Cargo.toml", "[package]"), ("a/build.rs", "")], Some(true)),
        (Cargo, &[("a/Cargo.toml", "[lib]\nproc-macro = true")], Some(true)),
        (Pypi, &[], Some(true)),
        (Apt, &[], None),
    ] {
        assert_eq!(Contents::of(ecosystem, "a.tar.gz", archive(files)).has_scripts, expected, "{files:?}");
    }
}

#[test]
fn a_wheel_tells_its_needs_and_whether_it_runs_at_start() {
    for (file, has_scripts) in [("a/weights.pth", false), ("a.pth", true)] {
        let mut wheel = zip::ZipWriter::new(tempfile::tempfile().unwrap());
        for path in [file, "a-1.dist-info/METADATA"] {
            wheel.start_file(path, zip::write::SimpleFileOptions::default()).unwrap();
            wheel.write_all(b"Requires-Dist: B_c[d] >=1\r\n\r\nRequires-Dist: prose").unwrap();
        }
        let expected = Contents { has_scripts: Some(has_scripts), needs: vec![name("pypi:b-c")] };
        assert_eq!(Contents::of(Pypi, "a.whl", wheel.finish().unwrap()), expected);
    }
}

#[test]
fn each_lock_file_gives_its_registry_packages_however_it_was_saved() {
    for (file, text, expected) in [
        (
            "package-lock.json",
            r#"{"packages":{"":{"name":"me"},"node_modules/x/node_modules/@a/b":{},"node_modules/l":{"link":true},"node_modules/y":{"name":"c"}}}"#,
            "npm:@a/b npm:c",
        ),
        ("package-lock.json", r#"{"dependencies":{"a":{"dependencies":{"b":{"version":"npm:c@1"}}}}}"#, "npm:a npm:c"),
        (
            "yarn.lock",
            "# x@1\n\"@a/b@^1\", \"@a/b@^2\":\n  version \"x@1\"\nc@npm:^1:\nd@npm:e@1:\n\"me@workspace:.\":\n",
            "npm:@a/b npm:c npm:e",
        ),
        ("pnpm-lock.yaml", "packages:\n  '@a/b@1.0.0':\n    x@1: y\n  /c@1(d@2):\n", "npm:@a/b npm:c"),
        ("bun.lock", "\"packages\": {\n  \"x\": [\"@a/b@1\", \"\", {}],\n}", "npm:@a/b"),
        (
            "Cargo.lock",
            "[[package]]\nname = \"me\"\n[[package]]\nname = \"a_B\"\nsource = \"registry+x\"\n",
            "cargo:a-b",
        ),
        ("uv.lock", "[[package]]\nname = \"me\"\nsource = { editable = \".\" }\n[[package]]\nname = \"a\"\n", "pypi:a"),
        ("pylock.dev.toml", "[[packages]]\nname = \"a\"\n", "pypi:a"),
        ("Pipfile.lock", r#"{"_meta":{"hash":{}},"default":{"a":{}}}"#, "pypi:a"),
        (
            "Requirements-dev.txt",
            "A.b==1 \\\n  --hash=sha256:0\n# c\n\n -e .\ngit+https://x.test\n  d[e]\n",
            "pypi:a-b pypi:d",
        ),
    ] {
        let wide = Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [text.into(), format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(), wide] {
            let names = lockfiles::parse::reader(Path::new(file)).unwrap()(&sbx_base::text::decode_lossy(&bytes));
            assert_eq!(Vec::from_iter(names.iter().map(ToString::to_string)).join(" "), expected, "{file}");
        }
    }
}

/// A cache of 12 KiB, and the folder that has its files.
fn small_cache(folder: &tempfile::TempDir) -> (Cache, std::path::PathBuf) {
    (Cache::new(folder.path(), Some(Size(12 << 10))), folder.path().join("packages/1/files"))
}

fn keep(cache: &Cache, text: &str, expected: Option<&Digest>) -> Result<String, Digest> {
    let mut spool = Spool::new(Some(cache), expected);
    spool.add(text.as_bytes());
    spool.finish().map(|(sha256, _)| sha256)
}

#[test]
fn the_cache_keeps_and_gives_back_only_what_has_the_expected_digest() {
    let folder = tempfile::tempdir().unwrap();
    let (cache, files) = small_cache(&folder);
    let of_a = Digest::from_integrity("sha1-hvfkN/qlp/zhXR3cuerq6jd2Z7g=");
    assert!(keep(&cache, "b", of_a.as_ref()).is_err() && files.read_dir().unwrap().count() == 0);
    let a = keep(&cache, "a", of_a.as_ref()).unwrap();
    let b = keep(&cache, "b", None).unwrap();
    assert!(cache.file(&a, of_a.as_ref()).is_some() && cache.file(&b, of_a.as_ref()).is_none());
}

#[test]
fn the_cache_does_not_give_back_a_damaged_file() {
    let folder = tempfile::tempdir().unwrap();
    let (cache, files) = small_cache(&folder);
    let b = keep(&cache, "b", None).unwrap();
    std::fs::write(files.join(&b), "c").unwrap();
    assert!(cache.file(&b, None).is_none());
}

#[test]
fn the_cache_takes_no_file_of_over_half_its_size() {
    let folder = tempfile::tempdir().unwrap();
    let (cache, _) = small_cache(&folder);
    assert!(cache.file(&keep(&cache, &"x".repeat(7 << 10), None).unwrap(), None).is_none());
}

#[test]
fn trimming_the_cache_spares_what_was_used_last() {
    let folder = tempfile::tempdir().unwrap();
    let (cache, files) = small_cache(&folder);
    let [a, ..] = ["a", "b", "d", "e", "f"].map(|text| keep(&cache, text, None).unwrap());
    let later = std::time::SystemTime::now() + std::time::Duration::from_secs(9);
    cache.file(&a, None).unwrap().set_modified(later).unwrap();
    cache.trim();
    assert!(files.read_dir().unwrap().count() == 3 && cache.file(&a, None).is_some());
}

proptest! {
    #![proptest_config(sbx_testing::seeded(1000))]

    #[test]
    fn what_parses_can_be_withheld_and_then_parses_again(
        text in r#"(\{"versions":\{("[12]\.0\.0":\{("dist":\{\})?\},?){0,2}\}\}|\{"files":\[(\{"url":"[aé#/-]{0,5}"\}|3,?){0,2}\]\}|(<a|href=|["'> é]){0,9}|(\{"vers":"1","cksum":""\}\n?){0,2})"#,
        package in "npm:a|pypi:a|cargo:a",
    ) {
        if let Ok(listing) = Listing::parse(&name(&package), text.as_bytes()) {
            let page = listing.withhold(&name(&package), text.as_bytes(), &vec![Some("no".into()); listing.releases.len()], "").unwrap();
            prop_assert!(page.is_none_or(|page| Listing::parse(&name(&package), &page.text).is_ok()));
        }
    }

    #[test]
    fn no_path_and_no_lock_file_breaks_a_parser(text in r"(/|-|@|a|é|1\.0\.0|\.tgz|\.whl|\.crate|_|\.deb|npm:|\n| ){0,12}") {
        for ecosystem in [Npm, Pypi, Cargo, Apt] {
            if let Some(Resource::File(package)) = within(ecosystem, &Vec::from_iter(text.split('/'))) {
                prop_assert!(package.to_string().chars().all(|c| c.is_ascii_graphic()));
            }
        }
        for file in ["yarn.lock", "pnpm-lock.yaml", "bun.lock", "requirements.txt"] {
            lockfiles::parse::reader(Path::new(file)).unwrap()(&text);
        }
    }
}
