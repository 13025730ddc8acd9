//! Picks Debian's own archives out of the host's apt sources.

use url::Url;

const SUITES: [&str; 10] =
    ["stable", "oldstable", "testing", "unstable", "sid", "bullseye", "bookworm", "trixie", "forky", "duke"];

struct Source {
    url: Url,
    suite: String,
    signed_by: String,
}

/// The main archive and the security archive, from the text of each sources file.
pub fn debian_archives(files: impl Iterator<Item = String>) -> (Option<Url>, Option<Url>) {
    let mut sources: Vec<Source> = files.flat_map(|text| parse(&text)).collect();
    // Vendors use Debian's suite names too, but sign with keys of their own.
    sources.retain(|source| {
        source.signed_by.contains("debian-archive")
            || (source.signed_by.is_empty() && source.url.as_str().contains("debian"))
    });
    sources.retain(|source| matches!(source.url.scheme(), "http" | "https"));
    let find = |suffix| {
        let is_wanted =
            |source: &&Source| source.suite.strip_suffix(suffix).is_some_and(|suite| SUITES.contains(&suite));
        sources.iter().find(is_wanted).map(|source| source.url.clone())
    };
    (find(""), find("-security"))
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

    fn archives(text: &str) -> [Option<String>; 2] {
        let (main, security) = debian_archives([text.to_owned()].into_iter());
        [main, security].map(|url| url.map(String::from))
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
