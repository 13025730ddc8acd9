//! Picks Debian's own archives out of the host's apt sources.

use super::read;
use std::path::{Path, PathBuf};
use url::Url;

const SUITES: [&str; 10] =
    ["stable", "oldstable", "testing", "unstable", "sid", "bullseye", "bookworm", "trixie", "forky", "duke"];

struct Source {
    url: Url,
    suite: String,
    signed_by: String,
}

/// Why a source is taken for Debian's, the best reason first. Vendors use Debian's name and its suites' names too.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    /// It must be signed with Debian's keys, or the index that apt last fetched from it is Debian's.
    Certain,
    /// The host is Debian, and the source looks like a mirror.
    Likely,
}

/// The main archive and the security archive of the host whose root folder is `root`.
pub fn debian_archives(root: &Path) -> (Option<Url>, Option<Url>) {
    let os_release = read(root.join("etc/os-release")).unwrap_or_default();
    let is_debian = os_release.lines().any(|line| line.replace(['"', '\''], "").trim() == "ID=debian");
    let mut sources: Vec<Source> =
        source_files(root).into_iter().filter_map(read).flat_map(|text| parse(&text)).collect();
    sources.retain(|source| matches!(source.url.scheme(), "http" | "https"));
    let find = |suffix| {
        let is_wanted =
            |source: &&Source| source.suite.strip_suffix(suffix).is_some_and(|suite| SUITES.contains(&suite));
        let judged = sources.iter().filter(is_wanted).filter_map(|it| Some((it.evidence(root, is_debian)?, it)));
        judged.min_by_key(|(evidence, _)| *evidence).map(|(_, source)| source.url.clone())
    };
    (find(""), find("-security"))
}

/// The security archive that a file of apt's sources names.
pub fn security_archive(text: &str) -> Option<Url> {
    let source = parse(text).into_iter().find(|source| source.suite.ends_with("-security"))?;
    super::as_folder(&source.url).ok()
}

/// Where apt keeps its copy of a file of an archive, from the root folder.
pub fn list_path(archive: &Url, suite: &str, file: &str) -> String {
    let place = archive[url::Position::BeforeHost..url::Position::AfterPath].trim_end_matches('/');
    let escape = |c: char| match c {
        '/' => "_".into(),
        _ if "\\|{}[]<>\"^~_=!@#$%&*".contains(c) => format!("%{:02x}", c as u8),
        _ => c.to_string(),
    };
    let name: String = format!("{place}/dists/{suite}/{file}").chars().map(escape).collect();
    format!("var/lib/apt/lists/{name}")
}

impl Source {
    fn evidence(&self, root: &Path, is_debian_host: bool) -> Option<Evidence> {
        if !self.signed_by.is_empty() {
            return self.signed_by.contains("debian-archive").then_some(Evidence::Certain);
        }
        if let Some(index) = read(root.join(list_path(&self.url, &self.suite, "InRelease"))) {
            return index.lines().any(|line| line.trim_end() == "Origin: Debian").then_some(Evidence::Certain);
        }
        (is_debian_host && self.url.as_str().contains("debian")).then_some(Evidence::Likely)
    }
}

/// Debian's own files first, since vendors add files of theirs.
fn source_files(root: &Path) -> Vec<PathBuf> {
    let parts = std::fs::read_dir(root.join("etc/apt/sources.list.d")).into_iter().flatten().flatten();
    let mut files: Vec<PathBuf> = parts.map(|entry| entry.path()).collect();
    files.retain(|path| path.extension().is_some_and(|kind| kind == "list" || kind == "sources"));
    files.sort();
    files.insert(0, root.join("etc/apt/sources.list"));
    files.sort_by_key(|path| path.file_stem().is_none_or(|stem| stem != "debian" && stem != "sources"));
    files
}

fn parse(text: &str) -> Vec<Source> {
    let lines: Vec<&str> = text.lines().map(str::trim).filter(|line| !line.starts_with('#')).collect();
    let paragraphs = lines.split(|line| line.is_empty()).flat_map(paragraph);
    lines.iter().filter_map(|line| one_line(line)).chain(paragraphs).collect()
}

/// `deb [options] URL SUITE COMPONENT...`
fn one_line(line: &str) -> Option<Source> {
    let rest = line.strip_prefix("deb").filter(|rest| rest.starts_with([' ', '\t']))?.trim_start();
    let (options, rest) = rest.strip_prefix('[').and_then(|rest| rest.split_once(']')).unwrap_or(("", rest));
    let signed_by = options.split_whitespace().find_map(|option| option.strip_prefix("signed-by=")).unwrap_or_default();
    let mut words = rest.split_whitespace();
    let source = Source { url: words.next()?.parse().ok()?, suite: words.next()?.into(), signed_by: signed_by.into() };
    words.any(|component| component == "main").then_some(source)
}

fn paragraph(lines: &[&str]) -> Vec<Source> {
    let field = |name: &str| {
        let mut fields = lines.iter().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map_or("", |(_, value)| value.trim())
    };
    let url = field("URIs").split_whitespace().next().and_then(|url| url.parse::<Url>().ok());
    let Some(url) = url.filter(|_| field("Enabled") != "no" && field("Components").contains("main")) else {
        return Vec::new();
    };
    let source = |suite: &str| Source { url: url.clone(), suite: suite.into(), signed_by: field("Signed-By").into() };
    field("Suites").split_whitespace().map(source).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const VENDOR: &str = "deb https://v.test/debian/ stable main\n";
    const MIRROR: &str = "deb http://me:hush@m.test:81/debian trixie main\n";

    /// Of a host whose `ID` is `system`, and which has these files.
    fn archives_on(system: &str, files: &[(&str, &str)]) -> [Option<String>; 2] {
        let root = tempfile::tempdir().unwrap();
        let os_release = format!("ID={system}\nID_LIKE=debian\n");
        for (path, content) in files.iter().chain(&[("etc/os-release", os_release.as_str())]) {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, content).unwrap();
        }
        let (main, security) = debian_archives(root.path());
        [main, security].map(|url| url.map(String::from))
    }

    fn archives(text: &str) -> [Option<String>; 2] {
        archives_on("debian", &[("etc/apt/sources.list", text)])
    }

    fn main_host(system: &str, files: &[(&str, &str)]) -> Option<String> {
        let [main, _] = archives_on(system, files);
        main.map(|url| Url::parse(&url).unwrap().host_str().unwrap().into())
    }

    #[test]
    fn the_security_archive_of_an_example_is_found_past_its_comments() {
        let source = |name: &str, suite: &str| {
            format!("## URIs: a URL\nTypes: deb\nURIs: http://a.test/{name}\nSuites: {suite}\nComponents: main\n\n")
        };
        let text = source("main", "trixie trixie-updates") + &source("security", "trixie-security");
        assert_eq!(security_archive(&text).unwrap().as_str(), "http://a.test/security/");
    }

    #[test]
    fn on_another_distribution_a_source_counts_only_with_debians_keys() {
        let signed = "deb [signed-by=/k/debian-archive-keyring.gpg] http://m.test/debian trixie main\n";
        assert_eq!(main_host("ubuntu", &[("etc/apt/sources.list.d/vendor.list", VENDOR)]), None);
        assert_eq!(
            main_host("ubuntu", &[("etc/apt/sources.list", [VENDOR, signed].concat().as_str())]).unwrap(),
            "m.test"
        );
    }

    #[test]
    fn on_debian_its_own_file_outranks_a_vendors() {
        let files = [("etc/apt/sources.list.d/a.list", VENDOR), ("etc/apt/sources.list.d/debian.list", MIRROR)];
        assert_eq!(main_host("debian", &files).unwrap(), "m.test");
    }

    #[test]
    fn the_index_that_apt_fetched_decides_on_any_distribution() {
        let vendors = ("var/lib/apt/lists/v.test_debian_dists_stable_InRelease", "Origin: Vendor\n");
        let mirrors = ("var/lib/apt/lists/m.test:81_debian_dists_trixie_InRelease", "Hash: x\n\nOrigin: Debian\n");
        assert_eq!(main_host("debian", &[("etc/apt/sources.list", VENDOR), vendors]), None);
        let both = [VENDOR, MIRROR].concat();
        assert_eq!(main_host("linuxmint", &[("etc/apt/sources.list", both.as_str()), mirrors]).unwrap(), "m.test");
    }

    #[test]
    fn both_formats_give_debians_archives() {
        let expected = [Some("http://m.test/debian".into()), Some("http://m.test/debian-security".into())];
        let list = "# deb http://old.test/debian trixie main\ndeb-src http://src.test/debian trixie main\n\
                    deb [arch=amd64] http://m.test/debian trixie main\ndeb http://m.test/debian-security trixie-security main\n";
        let sources = "Types: deb\r\nURIs: http://m.test/debian-security\r\nSuites: bookworm-security\r\nComponents: main\r\n\r\n\
                       Types: deb\r\n# x\r\nURIs: http://m.test/debian\r\nSuites: bookworm-updates bookworm\r\nComponents: main\r\n";
        assert_eq!([archives(list), archives(sources)], [expected.clone(), expected]);
    }

    #[test]
    fn a_vendors_or_another_distributions_archive_is_not_debian() {
        let list = "deb [signed-by=/k/vendor.gpg] https://v.test/debian bookworm main\n\
                    deb https://v.test/chrome stable main\ndeb http://u.test/ubuntu noble main\n";
        assert_eq!(archives(list), [None, None]);
    }
}
