//! The environment variables that make a command feel as it does on the user's machine, such as their locale.

use anyhow::{Context, Result};
use sbx_protocol::USER_ENV;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{PoisonError, RwLock};

type Variables = BTreeMap<String, String>;

const LOCALES: &str = "/usr/lib/locale";
const NEUTRAL_LOCALE: &str = "C.UTF-8";

static VARIABLES: RwLock<Variables> = RwLock::new(Variables::new());

/// Reads what the host has written. A guest that builds an image has no such file.
pub fn load() -> Result<()> {
    let Ok(text) = std::fs::read(USER_ENV) else { return Ok(()) };
    let wanted = serde_json::from_slice(&text).with_context(|| format!("cannot read {USER_ENV}"))?;
    *VARIABLES.write().unwrap_or_else(PoisonError::into_inner) = with_installed_locales(wanted, Path::new(LOCALES));
    Ok(())
}

/// What lies beneath a command's `own` variables.
pub fn defaults_for(own: &Variables) -> Variables {
    let mut defaults = VARIABLES.read().unwrap_or_else(PoisonError::into_inner).clone();
    // Each of the others would outrank its `LANG`.
    if own.contains_key("LANG") {
        defaults.retain(|name, _| !names_locale(name) && name != "LANGUAGE");
    }
    defaults.entry("LANG".into()).or_insert_with(|| NEUTRAL_LOCALE.into());
    defaults
}

fn names_locale(variable: &str) -> bool {
    variable == "LANG" || variable.starts_with("LC_")
}

/// Programs warn of a locale that is not installed, and then fall back to ASCII.
fn with_installed_locales(mut variables: Variables, locales: &Path) -> Variables {
    for (name, locale) in &mut variables {
        if names_locale(name) && !is_installed(locale, locales) {
            *locale = NEUTRAL_LOCALE.into();
        }
    }
    variables
}

/// As glibc looks it up: `de_DE.UTF-8` is in `de_DE.utf8`, and `en_IN.UTF-8` in `en_IN`, which has that codeset.
fn is_installed(locale: &str, locales: &Path) -> bool {
    // The smallest of a locale's files. Each ends with the name of its codeset.
    let read = |folder: &str| std::fs::read(locales.join(folder).join("LC_MEASUREMENT"));
    let Some((language, rest)) = locale.split_once('.') else { return read(locale).is_ok() };
    let (codeset, modifier) = rest.split_at(rest.find('@').unwrap_or(rest.len()));
    let codeset = normalised(codeset.as_bytes());
    read(&format!("{language}.{codeset}{modifier}")).is_ok()
        || read(&format!("{language}{modifier}")).is_ok_and(|file| normalised(&file).ends_with(&codeset))
}

fn normalised(codeset: &[u8]) -> String {
    codeset
        .iter()
        .filter(|byte| byte.is_ascii_alphanumeric())
        .map(|byte| char::from(byte.to_ascii_lowercase()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_locale_that_is_not_installed_becomes_the_neutral_one() {
        let locales = tempfile::tempdir().unwrap();
        for (installed, codeset) in [("de_DE.utf8", "UTF-8"), ("sr_RS@latin", "UTF-8"), ("fr_FR", "ISO-8859-1")] {
            std::fs::create_dir(locales.path().join(installed)).unwrap();
            std::fs::write(locales.path().join(installed).join("LC_MEASUREMENT"), format!("\x01{codeset}\0")).unwrap();
        }
        for (name, wanted, given) in [
            ("LANG", "de_DE.UTF-8", "de_DE.UTF-8"),
            ("LC_TIME", "sr_RS.UTF-8@latin", "sr_RS.UTF-8@latin"),
            ("LANG", "fr_FR", "fr_FR"),
            ("LANG", "fr_FR.UTF-8", NEUTRAL_LOCALE),
            ("LC_ALL", "en_DE.UTF-8", NEUTRAL_LOCALE),
            ("LC_CTYPE", "UTF-8", NEUTRAL_LOCALE),
            ("LANG", "POSIX", NEUTRAL_LOCALE),
            ("TZ", "Asia/Tokyo", "Asia/Tokyo"),
        ] {
            assert_eq!(with_installed_locales([(name.into(), wanted.into())].into(), locales.path())[name], given);
        }
    }
}
