//! The user's time zone and locale, for a guest.

use crate::model::env_vars::Variables;
use sbx_base::env::Env;
use sbx_protocol::{Content, FileEdit};
use serde::{Deserialize, Serialize};
use std::path::Path;

const LOCALTIME: &str = "/etc/localtime";
const ZONEINFO: &str = "/usr/share/zoneinfo";
/// Not all of `LC_*`, in which SSH clients pass other things too.
const VARIABLES: [&str; 15] = [
    "LANG",
    "LANGUAGE",
    "LC_ALL",
    "LC_ADDRESS",
    "LC_COLLATE",
    "LC_CTYPE",
    "LC_IDENTIFICATION",
    "LC_MEASUREMENT",
    "LC_MESSAGES",
    "LC_MONETARY",
    "LC_NAME",
    "LC_NUMERIC",
    "LC_PAPER",
    "LC_TELEPHONE",
    "LC_TIME",
];
const MAX_ZONE_FILE: u64 = 256 << 10;

#[derive(Serialize, Deserialize)]
pub struct HostLocale {
    pub variables: Variables,
    zone: Option<Zone>,
}

#[derive(Serialize, Deserialize)]
struct Zone {
    /// Such as `Asia/Tokyo`. Node and Java go by this, and not by the rules.
    name: Option<String>,
    /// A TZif file, for a guest that lacks the zone.
    rules: Vec<u8>,
}

impl Zone {
    fn read(path: &Path) -> Option<Self> {
        path.metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_ZONE_FILE)?;
        let rules = std::fs::read(path).ok().filter(|bytes| bytes.starts_with(b"TZif"))?;
        let name_in = |path: &Path| {
            let (_, name) = path.to_str()?.rsplit_once("/zoneinfo/")?;
            let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/_+-".contains(&byte));
            is_plain.then(|| name.trim_start_matches("posix/").to_owned())
        };
        // On macOS the link may lead on to `zoneinfo.default`.
        let name =
            name_in(path).or_else(|| name_in(&path.canonicalize().ok()?)).or_else(|| name_in(&path.read_link().ok()?));
        Some(Self { name, rules })
    }
}

impl HostLocale {
    pub fn gather(env: &Env) -> Self {
        Self::with_system_zone(env, Path::new(LOCALTIME))
    }

    fn with_system_zone(env: &Env, localtime: &Path) -> Self {
        let mut variables =
            Variables::from_iter(VARIABLES.iter().filter_map(|&name| Some((name.into(), env.var(name)?))));
        variables.retain(|_, value| !value.is_empty());

        // As in the C library, `TZ` is empty for UTC, names a file, or else is a POSIX rule such as `CET-1CEST`.
        let wanted = env.var("TZ").map(|value| match value.trim_start_matches(':') {
            "" => "UTC".to_owned(),
            other => other.to_owned(),
        });
        let zones = env.non_empty("TZDIR").map_or(Path::new(ZONEINFO), Path::new);
        let named = wanted.as_ref().and_then(|wanted| Zone::read(&zones.join(wanted)));
        let rule = wanted.filter(|wanted| named.is_none() && !wanted.starts_with('/'));
        let zone = named.or_else(|| Zone::read(localtime));
        variables.extend(rule.or_else(|| zone.as_ref()?.name.clone()).map(|value| ("TZ".into(), value)));
        Self { variables, zone }
    }

    pub fn localtime(&self) -> Option<FileEdit> {
        let Zone { name, rules } = self.zone.as_ref()?;
        let target = match name {
            Some(name) => format!("{ZONEINFO}/{name}"),
            None => format!("/etc/sbx/zone-{}", &sbx_base::hash::sha256(rules)[..12]),
        };
        Some(FileEdit { path: LOCALTIME.into(), content: Content::Symlink { target, fallback: rules.clone() } })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    /// On a host whose own zone is Europe/Paris. `ROOT` in a value stands for its folder.
    fn locale(exported: &[(&str, &str)]) -> HostLocale {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        fs::create_dir_all(root.join("zoneinfo/Europe")).unwrap();
        for file in ["zoneinfo/Europe/Paris", "zoneinfo/Japan", "zoneinfo/UTC", "copy"] {
            fs::write(root.join(file), format!("TZif {file}")).unwrap();
        }
        fs::write(root.join("diary"), "hush").unwrap();
        std::os::unix::fs::symlink("zoneinfo/Europe/Paris", root.join("localtime")).unwrap();
        let all = exported.iter().chain(&[("TZDIR", "ROOT/zoneinfo")]);
        let variables = all.map(|(name, value)| (name.into(), value.replace("ROOT", root.to_str().unwrap()).into()));
        HostLocale::with_system_zone(&Env { variables: variables.collect(), ..Env::default() }, &root.join("localtime"))
    }

    #[test]
    fn tz_is_read_as_the_c_library_reads_it() {
        for (exported, variable, file) in [
            (None, Some("Europe/Paris"), "zoneinfo/Europe/Paris"),
            (Some("Japan"), Some("Japan"), "zoneinfo/Japan"),
            (Some(":ROOT/localtime"), Some("Europe/Paris"), "zoneinfo/Europe/Paris"),
            (Some(""), Some("UTC"), "zoneinfo/UTC"),
            (Some("<+0330>-3:30"), Some("<+0330>-3:30"), "zoneinfo/Europe/Paris"),
            (Some("ROOT/copy"), None, "copy"),
            (Some("ROOT/diary"), Some("Europe/Paris"), "zoneinfo/Europe/Paris"),
        ] {
            let found = locale(exported.map(|value| ("TZ", value)).as_slice());
            assert_eq!(found.variables.get("TZ").map(String::as_str), variable, "{exported:?}");
            assert_eq!(found.zone.unwrap().rules, format!("TZif {file}").as_bytes(), "{exported:?}");
        }
    }

    #[test]
    fn only_the_locales_own_variables_are_passed_on() {
        let found = locale(&[("LANG", "de_DE.UTF-8"), ("LC_TIME", "en_GB"), ("LC_ALL", ""), ("LC_TOKEN", "hush")]);
        assert_eq!(Vec::from_iter(found.variables.keys()), ["LANG", "LC_TIME", "TZ"]);
    }
}
