//! Request paths, in the form that a server may act on.

use percent_encoding::percent_decode_str;
use sbx_base::error::hinted;
use std::fmt;
use std::str::FromStr;

/// A path with its escapes decoded and doubled slashes merged.
pub struct RequestPath {
    /// `None` if servers would disagree on where it leads, as they do over dot segments.
    segments: Option<Vec<String>>,
}

impl RequestPath {
    /// A query, if there is one, is left out.
    pub fn new(target: &str) -> Self {
        let raw = target.split_once('?').map_or(target, |(path, _)| path);
        let decoded = percent_decode_str(raw).decode_utf8_lossy();
        let escaped_twice = percent_decode_str(&decoded).decode_utf8_lossy() != decoded;
        let odd = |c: char| c.is_control() || matches!(c, '\\' | ';' | '?' | '#' | char::REPLACEMENT_CHARACTER);
        let segments: Vec<String> = decoded.split('/').filter(|segment| !segment.is_empty()).map(Into::into).collect();
        let dots = segments.iter().any(|segment| segment.trim_matches(['.', ' ']).is_empty());
        Self {
            segments: (raw.starts_with('/') && !escaped_twice && !dots && !decoded.contains(odd)).then_some(segments),
        }
    }

    /// Those that follow the ones of `root`.
    pub fn below(&self, root: &str) -> Option<&[String]> {
        self.segments.as_ref()?.strip_prefix(&Self::new(root).segments?[..])
    }

    pub fn in_lower_case(&self) -> Self {
        Self {
            segments: self
                .segments
                .as_ref()
                .map(|all| all.iter().map(|segment| segment.to_ascii_lowercase()).collect()),
        }
    }

    /// The pattern that matches this path and no other, if there is one.
    pub fn exactly(&self) -> Option<PathGlob> {
        self.segments.clone().filter(|segments| !segments.iter().any(|segment| segment.contains('*'))).map(PathGlob)
    }
}

/// `*` is one segment, and a final `**` is any number, none included.
#[derive(Clone, Debug, PartialEq)]
pub struct PathGlob(Vec<String>);

impl PathGlob {
    /// `prefix` and everything below it.
    pub fn below(prefix: &str) -> Option<Self> {
        Some(Self(RequestPath::new(prefix).exactly()?.0.into_iter().chain(["**".into()]).collect()))
    }

    /// The same, for a server that has moved from the root to `prefix`. Of this, `skipped` segments go.
    pub fn moved(&self, skipped: usize, prefix: &str) -> Option<Self> {
        Some(Self(
            RequestPath::new(prefix).exactly()?.0.into_iter().chain(self.0.iter().skip(skipped).cloned()).collect(),
        ))
    }

    /// Whether every server would take `path` to be one of these. An allow asks this.
    pub fn surely_matches(&self, path: &RequestPath) -> bool {
        path.segments.as_ref().is_some_and(|segments| self.compare(segments, |a, b| a == b))
    }

    /// Whether any server might. A deny asks this.
    pub fn may_match(&self, path: &RequestPath) -> bool {
        // Windows drops a name's final dots and spaces.
        let same = |a: &str, b: &str| {
            a.trim_end_matches(['.', ' ']).to_lowercase() == b.trim_end_matches(['.', ' ']).to_lowercase()
        };
        path.segments.as_ref().is_none_or(|segments| self.compare(segments, same))
    }

    fn compare(&self, segments: &[String], same: fn(&str, &str) -> bool) -> bool {
        let (fixed, length_fits) = match self.0.split_last() {
            Some((last, fixed)) if last == "**" => (fixed, segments.len() >= fixed.len()),
            _ => (&self.0[..], segments.len() == self.0.len()),
        };
        length_fits && fixed.iter().zip(segments).all(|(wanted, segment)| wanted == "*" || same(wanted, segment))
    }
}

impl FromStr for PathGlob {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let wildcards_fit = |segments: &Vec<String>| {
            let fits = |(at, segment): (usize, &String)| {
                segment == "*" || !segment.contains('*') || (segment == "**" && at + 1 == segments.len())
            };
            segments.iter().enumerate().all(fits)
        };
        RequestPath::new(text.trim())
            .segments
            .filter(|_| !text.contains('?'))
            .filter(wildcards_fit)
            .map(Self)
            .ok_or_else(|| {
                hinted(
                    format!("`{}` is not a path pattern", text.escape_debug()),
                    "one like /repos/*/issues/**, with ** last and no query",
                )
            })
    }
}

impl fmt::Display for PathGlob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A final space would be lost when it is read again.
        write!(f, "/{}", self.0.join("/").replace(' ', "%20"))
    }
}

sbx_base::serde_as_text!(PathGlob);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_allow_cannot_be_stretched() {
        let allows = |path| "/simple/**".parse::<PathGlob>().unwrap().surely_matches(&RequestPath::new(path));
        assert!(["/simple", "/simple/", "/simple/@a%2fb", "//simple/a+b%20c"].into_iter().all(allows));
        let escapes =
            ["/simplex", "/simple/../x", "/simple/%2e%2e/x", "/simple/..%2fx", "/simple/%252e%252e/x", "/simple/..;/x"];
        assert!(!escapes.into_iter().chain(["/simple/..\\x", "/SIMPLE/a", "*"]).any(allows));
    }

    #[test]
    fn a_deny_cannot_be_dodged() {
        let denies = |path| "/admin/*".parse::<PathGlob>().unwrap().may_match(&RequestPath::new(path));
        assert!(
            ["/admin/x", "/ADMIN/x/", "//admin//x", "/%61dmin/x", "/a/../admin/x", "/admin;a/x"]
                .into_iter()
                .all(denies)
        );
        assert!(!["/admin", "/public/x"].into_iter().any(denies));
    }
}
