//! Text that people write and read.

pub mod dotenv;
mod encoding;
mod input;
mod mistake;
mod output;

pub use encoding::{decode, decode_lossy, strip_utf16_bom};
pub use input::{ensure_absent, items, parse_toml, read, word};
pub use mistake::Mistake;
pub use output::{count, harmless_json, lines, printable, shell_word, some_of, tail};

/// Whether `name` matches `glob`, in which `*` stands for any text and no other character is special.
pub fn fits_glob(glob: &str, name: &str) -> bool {
    if !glob.contains('*') {
        return glob == name;
    }
    let escaped = glob.replace('\\', r"\\").replace('?', r"\?").replace('[', r"\[");
    crate::path_patterns::glob(&escaped, name)
}

/// The known word that `typed` is most likely a slip for.
pub fn near_miss<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let scored = known.into_iter().map(|word| (strsim::jaro(&typed, &word.to_lowercase()), word));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, word)| word)
}

/// Implements serde for a type that is stored as the text that `FromStr` and `Display` use.
#[macro_export]
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let parsed = String::deserialize(deserializer)?.parse();
                parsed.map_err(|error| serde::de::Error::custom($crate::error::with_hint(&error)))
            }
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_star_is_special_in_a_glob() {
        assert!(fits_glob(r"@a/*[?\*", r"@a/b/c[?\d"));
        assert!(!fits_glob("a?*", "ab") && !fits_glob("[a]*", "a") && !fits_glob(r"\**", "*"));
    }
}
