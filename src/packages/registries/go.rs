//! Reads the module proxies and the checksum database from the host's Go settings.

use super::clients::HostClients;
use super::http_url;
use super::read;
use std::collections::BTreeMap;
use url::Url;

/// They keep the names of private modules from public servers, so a guest needs them too.
const SETTINGS: [&str; 4] = ["GOSUMDB", "GOPRIVATE", "GONOPROXY", "GONOSUMDB"];

impl HostClients<'_> {
    /// The variable, else what `go env -w` stored.
    fn go_env(&self, name: &str) -> Option<String> {
        let stored = || {
            let on_macos = self.in_application_support("go/env").filter(|path| path.exists());
            let text = read(self.variable("GOENV").map(Into::into).or(on_macos).or(self.in_config("go/env"))?)?;
            text.lines().rev().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix('=')).map(Into::into)
        };
        self.variable(name).or_else(stored).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    pub fn go_proxies(&self) -> Vec<Url> {
        // Go takes a bare name with a dot in it for HTTPS. `direct` and `off` have none.
        let address = |word: &str| match word.trim() {
            word if word.contains(":/") => http_url(word),
            word => http_url(&format!("https://{word}")).filter(|_| word.contains('.')),
        };
        self.go_env("GOPROXY").unwrap_or_default().split([',', '|']).filter_map(address).collect()
    }

    pub fn go_settings(&self) -> BTreeMap<String, String> {
        SETTINGS.into_iter().filter_map(|name| Some((name.into(), self.go_env(name)?))).collect()
    }
}

/// `GOSUMDB` is `off`, or `NAME[+KEY] [URL]`.
fn checksum_parts(setting: &str) -> Option<(&str, Url)> {
    let mut words = setting.split_whitespace();
    let key = words.next().filter(|key| *key != "off")?;
    let address = words.next().map_or(format!("https://{}", key.split('+').next()?), Into::into);
    Some((key, super::as_folder(&address.parse().ok()?).ok()?))
}

pub fn checksum_database(settings: &BTreeMap<String, String>) -> Option<Url> {
    checksum_parts(settings.get("GOSUMDB")?).map(|(_, url)| url)
}

/// A setting as a guest gets it: on one line, and with no login.
pub fn for_guest(name: &str, value: &str) -> String {
    let words = Vec::from_iter(value.split_whitespace());
    match checksum_parts(value).filter(|_| name == "GOSUMDB" && words.len() > 1) {
        Some((key, url)) => format!("{name}={key} {}\n", super::seen_from_guest(&url).as_str().trim_end_matches('/')),
        None => format!(
            "{name}={}\n",
            words.first().filter(|_| name == "GOSUMDB").map_or(words.concat(), |key| (*key).into())
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_database_is_found_in_each_spelling_and_loses_its_login() {
        for (setting, address, passed) in [
            ("s.test", Some("https://s.test/"), "s.test"),
            ("s.test+1+key", Some("https://s.test/"), "s.test+1+key"),
            (" s.test https://u:p@m.test/sums ", Some("https://m.test/sums/"), "s.test https://m.test/sums"),
            ("s.test ftp://u:p@m.test", None, "s.test"),
            ("off", None, "off"),
        ] {
            let found = checksum_database(&[("GOSUMDB".into(), setting.into())].into());
            assert_eq!(found.as_ref().map(Url::as_str), address);
            assert_eq!(for_guest("GOSUMDB", setting), format!("GOSUMDB={passed}\n"));
        }
    }
}
