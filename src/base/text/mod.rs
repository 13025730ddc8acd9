//! Text that people write and read.

pub mod dotenv;
mod input;
mod output;

pub use input::{decode, ensure_absent, items, mistake, parse_toml, read, word};
pub use output::{count, harmless_json, lines, printable, shell_word, some_of, tail};

/// In `glob`, `*` stands for any text.
pub fn fits_glob(glob: &str, name: &str) -> bool {
    let Some(((first, _), (_, last))) = glob.split_once('*').zip(glob.rsplit_once('*')) else { return glob == name };
    let middle = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    let mut inner = glob[first.len()..glob.len() - last.len()].split('*');
    middle.and_then(|middle| inner.try_fold(middle, |rest, part| Some(rest.split_once(part)?.1))).is_some()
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
