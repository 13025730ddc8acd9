//! Takes the logins out of a git config or an `.npmrc` for the guest, and puts them back in what it wrote.

use crate::git::config::heading;

const HIDDEN: &str = "# sbx: a login is hidden here";
const SECRET_KEYS: [&str; 6] = ["extraheader", "_auth", "password", "token", "smtppass", "secret"];

fn scrub_line(line: &str) -> String {
    let lower = line.to_ascii_lowercase();
    if let Some((key, value)) = lower.split_once('=').filter(|_| !line.trim_start().starts_with('[')) {
        let bare = value.trim().trim_matches(['"', '\'']);
        let is_reference = bare.starts_with("${") && bare.ends_with('}');
        if (SECRET_KEYS.iter().any(|word| key.contains(word)) && !is_reference) || value.contains("password=") {
            return HIDDEN.into();
        }
    }
    out_of_urls(line)
}

pub fn out_of_urls(line: &str) -> String {
    let mut parts = line.split("://");
    let mut scrubbed = parts.next().unwrap_or_default().to_owned();
    for rest in parts {
        let authority = &rest[..rest.find(['/', ' ', '"']).unwrap_or(rest.len())];
        // The user of an SSH URL is no secret, and is needed.
        let start = authority.rfind('@').filter(|_| !scrubbed.ends_with("ssh")).map_or(0, |at| at + 1);
        scrubbed += &format!("://{}", &rest[start..]);
    }
    scrubbed
}

/// Each line with the heading above it, as the guest sees that.
fn with_sections(text: &str) -> impl Iterator<Item = (String, &[u8])> {
    text.split('\n').scan(String::new(), |section, line| {
        *section = heading(&scrub_line(line)).unwrap_or(std::mem::take(section));
        Some((section.clone(), line.as_bytes()))
    })
}

pub fn scrub(original: &[u8]) -> Vec<u8> {
    let line = |line: &[u8]| {
        let text = String::from_utf8_lossy(line);
        Some(scrub_line(&text)).filter(|scrubbed| *scrubbed != text).map_or(line.into(), String::into_bytes)
    };
    original.split(|byte| *byte == b'\n').map(line).collect::<Vec<_>>().join(&b'\n')
}

/// A login only ever goes back to the line, and the section, that it came from.
pub fn restore(original: &[u8], edited: &[u8]) -> Vec<u8> {
    let original = String::from_utf8_lossy(original);
    let text = String::from_utf8_lossy(edited);
    let mut hidden: Vec<_> = with_sections(&original)
        .map(|(section, line)| (section, scrub(line), line))
        .filter(|(_, shown, line)| shown != line)
        .collect();
    let lines = with_sections(&text).zip(edited.split(|byte| *byte == b'\n')).map(|((section, _), line)| {
        let place = hidden.iter().position(|(home, shown, _)| *home == section && shown == line);
        place.map_or(line, |place| hidden.remove(place).2)
    });
    lines.collect::<Vec<_>>().join(&b'\n')
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const LINES: [&str; 9] = [
        "[remote \"o\"]",
        "\turl = https://me:hush@a.test/r\r",
        "\turl = ssh://git@a.test/r",
        "[url \"https://hush@a.test/\"]",
        "\textraHeader = AUTHORIZATION: hush",
        "//a.test/:_authToken=hush",
        "//b.test/:_authToken=${TOKEN}",
        "\thelper = \"!f() { echo password=hush; }; f\"",
        "",
    ];

    #[test]
    fn a_login_does_not_follow_its_line_to_another_section() {
        let original = b"[http \"https://a.test\"]\n\textraheader = hush\n";
        let moved = String::from_utf8(scrub(original)).unwrap().replace("a.test", "b.test");
        assert_eq!(restore(original, moved.as_bytes()), moved.as_bytes());
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(500))]
        #[test]
        fn no_login_shows_and_each_comes_back(lines in prop::collection::vec(prop::sample::select(&LINES[..]), 0..8)) {
            let original = lines.join("\n");
            let shown = String::from_utf8(scrub(original.as_bytes())).unwrap();
            let keeps_the_rest = ["git@", "${TOKEN}"].iter().all(|kept| shown.contains(kept) == original.contains(kept));
            prop_assert!(!shown.contains("hush") && keeps_the_rest);
            prop_assert_eq!(restore(original.as_bytes(), format!("{shown}\n[user]").as_bytes()), format!("{original}\n[user]").into_bytes());
        }
    }
}
