//! Sets of versions, and the notations that npm, Python, Poetry and Bundler have for them.
//!
//! One type serves them all, since requirements from different files must be intersected. The crates for each
//! notation can test a version, but cannot do that.

use crate::{Version, quoted};
use anyhow::{Context, Result, bail, ensure};
use std::fmt;
use std::str::FromStr;

const MAX_TEXT: usize = 256;
const MAX_INTERVALS: usize = 16;
/// Those that begin with another come first.
const OPERATORS: [&str; 12] = ["===", "==", "!=", "<=", ">=", "~=", "~>", "=", "<", ">", "^", "~"];

/// A set of versions that is not empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct VersionReq(/* Sorted, and no two touch. */ Vec<Interval>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Interval {
    start: Version,
    /// Exclusive.
    end: Option<Version>,
}

/// What `3.12` means after `=`, `>`, `<=` or no operator.
#[derive(Clone, Copy, PartialEq)]
enum ShortVersion {
    /// `3.12.*`, as for npm and version managers.
    Series,
    /// `3.12.0`, as for Python and Bundler.
    Padded,
}

impl Interval {
    fn all() -> Self {
        Self::from(Version::zero())
    }

    fn from(start: Version) -> Self {
        Self { start, end: None }
    }

    fn below(end: Version) -> Self {
        Self { start: Version::zero(), end: Some(end) }
    }

    fn series(version: &Version) -> Self {
        Self { start: version.clone(), end: Some(version.next_series()) }
    }

    /// From `version` to the end of the series of its first `precision` numbers.
    fn rest_of_series(version: &Version, precision: usize) -> Self {
        Self { start: version.clone(), end: Some(version.with_precision(precision).next_series()) }
    }

    fn contains(&self, version: &Version) -> bool {
        self.start <= *version && self.end.as_ref().is_none_or(|end| version < end)
    }

    fn intersection(&self, other: &Self) -> Self {
        let end = self.end.iter().chain(&other.end).min().cloned();
        Self { start: (&self.start).max(&other.start).clone(), end }
    }
}

impl VersionReq {
    pub fn any() -> Self {
        Self(vec![Interval::all()])
    }

    pub fn is_any(&self) -> bool {
        *self == Self::any()
    }

    pub fn matches(&self, version: &Version) -> bool {
        self.0.iter().any(|interval| interval.contains(version))
    }

    /// The smallest minor or major series that holds all of this and more.
    pub fn widened(&self) -> Option<Self> {
        let start = &self.0.first()?.start;
        let series = [2, 1].map(|precision| Self::series(&start.with_precision(precision)));
        series.into_iter().find(|wider| wider != self && wider.intersection(self).as_ref() == Some(self))
    }

    /// `version`, and every version that begins with it.
    pub fn series(version: &Version) -> Self {
        Self(vec![Interval::series(version)])
    }

    pub fn at_least(version: &Version) -> Self {
        Self(vec![Interval::from(version.clone())])
    }

    /// `None` if no version satisfies both.
    pub fn intersection(&self, other: &Self) -> Option<Self> {
        Self::union(intersect(&self.0, &other.0))
    }

    /// As PEP 440, Poetry and Bundler read it.
    pub fn parse_padded(text: &str) -> Result<Self> {
        Self::parse(text, ShortVersion::Padded)
    }

    fn union(mut intervals: Vec<Interval>) -> Option<Self> {
        intervals.retain(|interval| interval.contains(&interval.start));
        intervals.sort_by(|a, b| a.start.cmp(&b.start));
        let mut merged: Vec<Interval> = Vec::new();
        for next in intervals {
            match merged.last_mut() {
                Some(last) if last.end.as_ref().is_none_or(|end| next.start <= *end) => {
                    last.end = last.end.take().zip(next.end).map(|(a, b)| a.max(b));
                }
                _ => merged.push(next),
            }
        }
        (!merged.is_empty()).then_some(Self(merged))
    }

    fn parse(text: &str, short: ShortVersion) -> Result<Self> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("latest") {
            return Ok(Self::any());
        }
        ensure!(text.len() <= MAX_TEXT, "{} is too long for a version", quoted(text));
        let mut intervals = Vec::new();
        for alternative in text.replace("||", "|").split('|') {
            let Some(found) = parse_alternative(alternative.trim(), short) else {
                bail!("{} is not a released version or a range of versions", quoted(text));
            };
            intervals.extend(found);
        }
        let parsed = Self::union(intervals).with_context(|| format!("no version satisfies {}", quoted(text)))?;
        ensure!(parsed.is_storable(), "{} has too many parts", quoted(text));
        Ok(parsed)
    }

    /// Whether its text is within the limits for reading it back.
    pub(crate) fn is_storable(&self) -> bool {
        self.0.len() <= MAX_INTERVALS && self.to_string().len() <= MAX_TEXT
    }
}

fn intersect(left: &[Interval], right: &[Interval]) -> Vec<Interval> {
    let pairs = left.iter().flat_map(|a| right.iter().map(|b| a.intersection(b)));
    pairs.filter(|interval| interval.contains(&interval.start)).collect()
}

/// Comparisons that must all hold, between commas or spaces; or npm's `16 - 18`.
fn parse_alternative(text: &str, short: ShortVersion) -> Option<Vec<Interval>> {
    if let Some((first, last)) = text.split_once(" - ") {
        return Some(intersect(&comparison(">=", first.trim(), short)?, &comparison("<=", last.trim(), short)?));
    }
    let is_separator = |c: char| c == ',' || c.is_whitespace();
    let mut intervals = vec![Interval::all()];
    let mut rest = text;
    loop {
        let operator = OPERATORS.into_iter().find(|operator| rest.starts_with(operator)).unwrap_or_default();
        rest = rest[operator.len()..].trim_start();
        let (operand, after) = rest.split_at(rest.find(|c| is_separator(c) || "<>".contains(c)).unwrap_or(rest.len()));
        intervals = intersect(&intervals, &comparison(operator, operand, short)?);
        rest = after.trim_start_matches(is_separator);
        if rest.is_empty() {
            return Some(intervals);
        }
    }
}

fn comparison(operator: &str, operand: &str, short: ShortVersion) -> Option<Vec<Interval>> {
    let is_wildcard = |part: &str| matches!(part, "*" | "x" | "X");
    let mut operand = operand.split_once('+').map_or(operand, |(version, _build)| version);
    if operand.split('.').all(is_wildcard) {
        return (!matches!(operator, "<" | ">" | "!=")).then(|| vec![Interval::all()]);
    }
    let mut has_wildcard = false;
    while let Some((series, _)) = operand.rsplit_once('.').filter(|(_, last)| is_wildcard(last)) {
        (operand, has_wildcard) = (series, true);
    }
    // Among releases, a pre-release as a bound is the same as its release.
    let release = without_pre_release(operand);
    let operator = match (release == operand, operator) {
        (true, _) | (false, ">=" | "<" | "^" | "~" | "~=" | "~>") => operator,
        (false, ">") => ">=",
        (false, "<=") => "<",
        (false, _) => return None,
    };
    let version: Version = release.parse().ok()?;
    let precision = version.precision();
    let series = match short == ShortVersion::Padded && !has_wildcard {
        true => version.with_precision(precision.max(3)),
        false => version.clone(),
    };
    Some(vec![match operator {
        ">=" => Interval::from(version),
        ">" => Interval::from(series.next_series()),
        "<" => Interval::below(version),
        "<=" => Interval::below(series.next_series()),
        "^" => Interval::rest_of_series(&version, (version.leading_zeros() + 1).min(precision)),
        "~" => Interval::rest_of_series(&version, precision.min(2)),
        "~=" | "~>" => Interval::rest_of_series(&version, precision - 1),
        "!=" => return Some(vec![Interval::from(series.next_series()), Interval::below(series)]),
        _ => Interval::series(&series),
    }])
}

/// `18.0.0` for `18.0.0-0`, and `3.13.0` for `3.13.0rc1`.
fn without_pre_release(text: &str) -> &str {
    let is_tag = |tag: &str| tag.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
    let starts = ["-", "a", "b", "rc", ".dev"].into_iter().filter_map(|marker| text.find(marker));
    starts.min().filter(|start| is_tag(&text[*start..])).map_or(text, |start| &text[..start])
}

impl FromStr for VersionReq {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text, ShortVersion::Series)
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = self.start.trimmed();
        let is_from_zero = start == Version::zero();
        let Some(end) = self.end.as_ref().map(Version::trimmed) else {
            return if is_from_zero { write!(f, "*") } else { write!(f, ">={start}") };
        };
        let series = start.with_precision(end.precision());
        if Self::series(&series) == *self {
            write!(f, "{series}")
        } else if is_from_zero {
            write!(f, "<{end}")
        } else {
            write!(f, ">={start},<{end}")
        }
    }
}

impl fmt::Display for VersionReq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let intervals: Vec<_> = self.0.iter().map(Interval::to_string).collect();
        f.pad(&intervals.join("||"))
    }
}

sbx_base::serde_as_text!(VersionReq);

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn req(text: &str) -> VersionReq {
        text.parse().unwrap()
    }

    #[test]
    fn npms_notation_has_one_canonical_form() {
        for (text, canonical) in [
            ("v22", "22"),
            ("22.x.x", "22"),
            ("22.0.0", "22.0.0"),
            ("=22.3.0", "22.3.0"),
            ("latest", "*"),
            ("x", "*"),
            ("^18 || ^20", "18||20"),
            ("^18 || ^19 || >=20.0.0", ">=18"),
            ("^20.11.1", ">=20.11.1,<21"),
            ("^0.2.3", ">=0.2.3,<0.3"),
            ("~1.2", "1.2"),
            (">= 3.10 , < 3.13", ">=3.10,<3.13"),
            (">=18<21", ">=18,<21"),
            (">18 <=20", ">=19,<21"),
            ("16 - 18", ">=16,<19"),
            (">=18.0.0-0", ">=18"),
            ("9.1.0+sha512.abc", "9.1.0"),
        ] {
            assert_eq!(req(text).to_string(), canonical, "{text}");
        }
    }

    #[test]
    fn python_and_bundler_pad_a_short_version() {
        for (text, canonical) in [
            (">3.8", ">=3.8.1"),
            ("<=3.12", "<3.12.1"),
            ("==3.12", "3.12.0"),
            ("==3.12.*", "3.12"),
            ("~=3.10", ">=3.10,<4"),
            ("~> 3.2.1", ">=3.2.1,<3.3"),
            ("^3.9", ">=3.9,<4"),
            (">=3.8, !=3.9.*", "3.8||>=3.10"),
            (">=3.13.0rc1", ">=3.13"),
        ] {
            assert_eq!(VersionReq::parse_padded(text).unwrap().to_string(), canonical, "{text}");
        }
    }

    #[test]
    fn what_no_release_satisfies_is_refused() {
        for text in ["", "3.14.0rc1", ">=3,<2", "22;id", "../22", ">=", "22 ||", "<0", "banana", &"1 ".repeat(200)] {
            assert!(text.parse::<VersionReq>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_exact_version_matches_its_builds() {
        assert!(req("17.0.5").matches(&"17.0.5.8".parse().unwrap()));
        assert!(!req("3.1").matches(&"3.12".parse().unwrap()));
    }

    #[test]
    fn widening_goes_to_the_minor_and_then_the_major_series() {
        let steps = |text| Vec::from_iter(std::iter::successors(Some(req(text)), VersionReq::widened));
        assert_eq!(steps("22.3.0"), ["22.3.0", "22.3", "22"].map(req));
        assert_eq!(steps("^20.11"), ["^20.11", "20"].map(req));
        assert_eq!(steps(">=18"), [req(">=18")]);
    }

    const RANGE: &str = r"(((>=|<|>|<=|\^|~|~=|!=|)[0-3](\.[0-3]){0,2} ){1,2}\|\| ){0,2}[0-3](\.[0-3]){0,2}";

    proptest! {
        #![proptest_config(sbx_testing::seeded(1024))]
        #[test]
        fn the_text_reads_back(text in RANGE) {
            let parsed = req(&text);
            prop_assert!(parsed.to_string().chars().all(|c| c.is_ascii_digit() || ".,<>=|*".contains(c)));
            prop_assert_eq!(req(&parsed.to_string()), parsed);
        }

        #[test]
        fn an_intersection_matches_what_both_do(a in RANGE, b in RANGE, version in r"[0-4](\.[0-4]){0,3}") {
            let (a, b, version) = (req(&a), req(&b), version.parse().unwrap());
            let in_both = a.intersection(&b).is_some_and(|both| both.matches(&version));
            prop_assert_eq!(in_both, a.matches(&version) && b.matches(&version));
        }

        #[test]
        fn any_text_is_refused_or_reads_back(text in "[0-9.<>=!~^|,*xva+ é-]{0,12}") {
            if let Ok(parsed) = text.parse::<VersionReq>() {
                prop_assert_eq!(req(&parsed.to_string()), parsed);
            }
        }
    }
}
