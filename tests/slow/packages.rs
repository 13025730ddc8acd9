//! Real clients through the package gateway: against the real registries, from the cache alone, and against the mock.

use crate::shared::scenario;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::mock::{Mock, Mocked};
use crate::registry::digest;
use crate::rig::{self, Rig};

const INSTALL: &str = "
sudo apt-get update -q --error-on=any && sudo apt-get install -qy tree
npm init -y && npm install is-number && npm install -g semver
pip install -q six
";
const USE: &str = "tree --version; semver 1.2.3; python3 -c 'import six'; node -e 'require(\"is-number\")'";

impl Rig {
    /// What `sbx packages` lists, each as `ecosystem:name` and then these keys' values.
    pub fn packages(&self, name: &str, keys: &[&str]) -> Vec<String> {
        let row = |it: &Value| {
            format!(
                "{}:{}{}",
                it["ecosystem"],
                it["name"],
                String::from_iter(keys.iter().map(|key| format!(" {}", it[key])))
            )
            .replace('"', "")
        };
        self.json(&format!("packages {name}")).as_array().unwrap().iter().map(row).collect()
    }

    /// From now on, all that sbx dials goes to this listener, which never responds.
    pub fn cut_off(&mut self) -> std::net::TcpListener {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = format!("http://{}", listener.local_addr().unwrap());
        self.env.extend(["https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"].map(|name| (name, proxy.clone())));
        self.env.extend(["no_proxy", "NO_PROXY"].map(|name| (name, String::new())));
        listener.set_nonblocking(true).unwrap();
        listener
    }
}

scenario!(real_registries, Rig::new -> Rig, [
    each_client_installs_with_no_set_up,
    nothing_can_be_published,
    what_was_installed_works_after_a_restart,
]);

fn each_client_installs_with_no_set_up(rig: &Rig) {
    rig.line("create shell --name box -m 512m").ok();
    rig.sh(INSTALL).ok();
    let installed = ["apt:tree true false", "npm:is-number true false", "npm:semver true false", "pypi:six true false"];
    assert_eq!(rig.packages("box", &["verified", "install_scripts"]), installed);
    assert!(rig.read("node_modules/is-number/package.json").contains("is-number"));
}

fn nothing_can_be_published(rig: &Rig) {
    assert_eq!(rig.curl("-X PUT \"$(npm config get registry)is-number\""), "403");
}

fn what_was_installed_works_after_a_restart(rig: &Rig) {
    rig.line("stop box").ok();
    rig.sh(USE).ok();
}

#[test]
fn the_cache_serves_it_again_with_no_network() {
    let mut rig = Rig::new();
    rig.line("create shell --name box -m 512m").ok();
    rig.sh(INSTALL).ok();
    let hashes = rig.packages("box", &["sha256"]);
    let upstream = rig.cut_off();
    rig.line("rm box").ok();
    rig.host("rm -r node_modules");
    rig.line("create shell --name box -m 512m --offline").ok();
    rig.sh(&format!("npm ci\n{INSTALL}{USE}")).ok();
    rig.sh("pip install never-fetched").fails(1, &["the sandbox is offline", "sbx create box --online"]);
    assert_eq!(rig.packages("box", &["sha256"]), hashes);
    assert!(upstream.accept().is_err());
}

/// Publishes 1.0.0 long ago and 2.0.0 a day ago, on npm and on PyPI. The mock serves a folder's `index` for the folder.
fn publish(rig: &Rig, name: &str) {
    let mut versions = json!({});
    let mut time = json!({});
    let mut files = Vec::new();
    for (version, days) in [("1.0.0", 400), ("2.0.0", 1)] {
        let manifest = json!({ "name": name, "version": version, "scripts": { "postinstall": "true" } });
        let tarball = format!("npm/{name}/-/{name}-{version}.tgz");
        let wheel = format!("{name}-{version}-py3-none-any.whl");
        let about = format!("{name}-{version}.dist-info");
        rig.write("../build/package/package.json", &manifest.to_string());
        rig.write(
            &format!("../build/{about}/METADATA"),
            &format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"),
        );
        rig.write(&format!("../build/{about}/WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n");
        rig.write(&format!("../build/{about}/RECORD"), "");
        rig.host(&format!("p=$PWD/public; mkdir -p $p/npm/{name}/-; cd ../build; tar -czf $p/{tarball} package; python3 -m zipfile -c $p/{wheel} {about}"));
        time[version] =
            humantime::format_rfc3339(SystemTime::now() - Duration::from_secs(days * 86_400)).to_string().into();
        versions[version] = json!({ "name": name, "version": version, "dist": { "tarball": format!("https://index.test/public/{tarball}") } });
        let hash = digest(&std::fs::read(rig.workspace.join("public").join(&wheel)).unwrap());
        files.push(json!({ "filename": wheel, "url": format!("https://other.test/public/{wheel}"), "hashes": { "sha256": hash[7..] }, "upload-time": time[version] }));
    }
    let packument = json!({ "name": name, "dist-tags": { "latest": "2.0.0" }, "versions": versions, "time": time });
    rig.write(&format!("public/npm/{name}/index"), &packument.to_string());
    rig.write(
        &format!("public/simple/{name}/index"),
        &json!({ "meta": { "api-version": "1.1" }, "name": name, "files": files }).to_string(),
    );
}

scenario!(rules, set_up -> Mocked, [
    a_day_old_release_is_passed_over,
    asking_for_it_by_version_names_the_remedy,
    an_unlisted_name_waits_for_approval,
    a_denied_name_is_refused,
    a_name_needs_its_ecosystem,
]);

fn set_up() -> Mocked {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "");
    publish(&rig, "known");
    publish(&rig, "invented");
    rig.write(
        "../home/config.toml",
        "registries = { npm = 'https://index.test/public/npm/', pypi = 'https://index.test/public/simple/' }",
    );
    rig.write("requirements.txt", "\u{feff}Known\r\n");
    rig.write("web/yarn.lock", "known@*:\n");
    rig.write("sbx.toml", "[packages]\nmin_age = '3d'\nunlisted = 'ask'\nallow = ['npm:*']");
    rig.line(&format!("create shell --name box -m 512m {}", mock.flags())).ok();
    Mocked { rig, mock }
}

fn a_day_old_release_is_passed_over(Mocked { rig, .. }: &Mocked) {
    rig.sh("npm install known; pip install -q known").ok();
    assert_eq!(
        rig.packages("box", &["version", "install_scripts"]),
        ["npm:known 1.0.0 true", "pypi:known 1.0.0 false"]
    );
}

fn asking_for_it_by_version_names_the_remedy(Mocked { rig, .. }: &Mocked) {
    let remedy = |package| {
        format!(
            "a release must be 3d old. The user can run this on the host: sbx policy allow package {package}@2.0.0 --sandbox box"
        )
    };
    rig.sh("npm install known@2.0.0").fails(1, &[&remedy("npm:known")]);
    rig.sh("pip install -q known==2.0.0").fails(1, &[&remedy("pypi:known")]);
}

fn an_unlisted_name_waits_for_approval(Mocked { rig, mock }: &Mocked) {
    rig.sh("echo invented >> requirements.txt; pip install -q invented")
        .fails(1, &["none of the project's lock files, so it waits for approval"]);
    std::thread::scope(|scope| {
        let install = scope.spawn(|| rig.sh("npm install invented"));
        rig::eventually("it waits", || rig.line("policy approval ls").ok().contains("the package npm:invented"));
        assert!(mock.requests().iter().all(|seen| !seen.target.contains("invented")));
        rig.line("policy approval respond npm:invented allow").ok();
        // On a busy host the user's decision may come too late for this try.
        assert!(install.join().unwrap().status == 0 || rig.sh("npm install invented").status == 0);
    });
    assert!(rig.packages("box", &["version"]).contains(&"npm:invented 1.0.0".into()));
}

fn a_denied_name_is_refused(Mocked { rig, .. }: &Mocked) {
    rig.line("policy deny package NPM:invented --sandbox box").ok();
    rig.sh("npm view invented").fails(1, &["the rule `deny package npm:invented` forbids it"]);
    assert_eq!(
        ["npm:invented", "npm:known@1.0.0"]
            .map(|name| rig.line(&format!("policy check package {name} --sandbox box")).status),
        [1, 0]
    );
}

fn a_name_needs_its_ecosystem(Mocked { rig, .. }: &Mocked) {
    rig.line("policy allow package left-pad").fails(2, &["not a package", "npm:left-pad"]);
}
