//! A number of bytes, as people type it.

use crate::error::hinted;
use std::fmt;
use std::str::FromStr;

/// Units are binary however they are spelled: `4g`, `4GB` and `4GiB` are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

const UNITS: [(&str, u32); 4] = [("T", 40), ("G", 30), ("M", 20), ("K", 10)];

impl Size {
    /// Reads one from a file, where a bare number is an easy slip.
    pub fn setting<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<Self>, D::Error> {
        let advice = |_| serde::de::Error::custom("it must be a number and a unit in quotes, such as \"4g\"");
        serde::Deserialize::deserialize(input).map(Some).map_err(advice)
    }

    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    /// To three digits or so, for a table.
    pub fn rounded(self) -> String {
        let (letter, shift) = UNITS.into_iter().find(|(_, shift)| self.0 >> shift > 0).unwrap_or(("K", 10));
        let number = self.0 as f64 / (1u64 << shift) as f64;
        format!("{number:.digits$}{letter}iB", digits = usize::from(number < 100.0))
    }

    pub const fn as_mib(self) -> u64 {
        self.0 >> 20
    }
}

impl FromStr for Size {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let invalid = || hinted(format!("`{text}` is not a size"), "a number and a unit, such as 512m or 4g");
        let upper = text.trim().to_ascii_uppercase();
        let (number, unit) = upper.split_at(upper.find(|c: char| c.is_ascii_alphabetic()).ok_or_else(invalid)?);
        let named = |letter: &str| matches!(unit.strip_prefix(letter), Some("" | "B" | "I" | "IB"));
        let shift = match UNITS.iter().find(|(letter, _)| named(letter)) {
            Some((_, shift)) => *shift,
            None if unit == "B" => 0,
            None => return Err(invalid()),
        };
        let bytes = number.trim().parse::<f64>().map_err(|_| invalid())? * (1u64 << shift) as f64;
        if (0.0..=(1u64 << 53) as f64).contains(&bytes) { Ok(Self(bytes as u64)) } else { Err(invalid()) }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match UNITS.iter().find(|(_, shift)| self.0 != 0 && self.0.is_multiple_of(1 << shift)) {
            Some((letter, shift)) => write!(f, "{}{letter}iB", self.0 >> shift),
            None => write!(f, "{}B", self.0),
        }
    }
}

crate::serde_as_text!(Size);

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn every_usual_spelling_is_understood() {
        for text in ["4g", "4G", "4GiB", "4gb", "4Gi", " 4 g ", "4096m", "4.0g"] {
            assert_eq!(text.parse::<Size>().unwrap(), Size::mib(4096), "{text}");
        }
        for text in ["", "4", "g", "-1g", "4x", "1e3g", "infg", "4gg", "9999999t", "1,5g"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(512))]
        #[test]
        fn what_is_printed_parses_back(count in 0u64..1 << 20, shift in 0u32..33, noise in "\\PC{0,8}") {
            let size = Size(count << shift);
            prop_assert_eq!(size.to_string().parse::<Size>().unwrap(), size);
            // Whatever it makes of noise, it must not panic.
            let _ = noise.parse::<Size>();
        }
    }
}
