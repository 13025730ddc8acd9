//! The patterns of a `.dockerignore`. Unlike git's, they are all anchored, and can take back a file in an ignored folder.

use gix::glob::wildmatch;

struct Pattern {
    text: String,
    is_exception: bool,
}

pub struct Dockerignore(Vec<Pattern>);

/// Whether `path` matches `pattern`, in which only `**` matches a slash.
pub fn matches(pattern: &str, path: &[u8]) -> bool {
    wildmatch(pattern.into(), path.into(), wildmatch::Mode::NO_MATCH_SLASH_LITERAL)
}

impl Dockerignore {
    pub fn parse(text: &str) -> Self {
        let parse = |line: &str| {
            let (body, is_exception) = line.trim().strip_prefix('!').map_or((line, false), |body| (body, true));
            let names = Vec::from_iter(body.trim().split('/').filter(|name| !matches!(*name, "" | ".")));
            // For Docker, `**.log` matches at any depth too.
            let at_any_depth = |name: &str| match name.strip_prefix("**") {
                Some(rest) if !rest.is_empty() => format!("**/*{rest}"),
                _ => name.to_owned(),
            };
            let text = Vec::from_iter(names.into_iter().map(at_any_depth)).join("/");
            (!text.is_empty()).then_some(Pattern { text, is_exception })
        };
        Self(text.lines().filter(|line| !line.starts_with('#')).filter_map(parse).collect())
    }

    /// The last pattern that matches `path`, or a folder above it, decides.
    pub fn ignores(&self, path: &[u8]) -> bool {
        let ends = Vec::from_iter(memchr::memchr_iter(b'/', path).chain([path.len()]));
        let last = self.0.iter().rfind(|pattern| ends.iter().any(|end| matches(&pattern.text, &path[..*end])));
        last.is_some_and(|pattern| !pattern.is_exception)
    }

    /// Whether an exception could match something beneath `folder`.
    pub fn may_keep_beneath(&self, folder: &[u8]) -> bool {
        self.0.iter().filter(|pattern| pattern.is_exception).any(|pattern| {
            let pairs = pattern.text.split('/').zip(folder.split(|byte| *byte == b'/'));
            pairs.take_while(|(part, _)| !part.contains("**")).all(|(part, name)| matches(part, name))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_are_anchored_and_the_last_one_decides() {
        let ignore = Dockerignore::parse("# a\n*.md\n!README.md\n ./out/ \r\n!out/keep\n**/*.log\n**.key");
        for path in ["a.md", "out", "out/a/b", "a.log", "a/b/c.log", "a/b.key"] {
            assert!(ignore.ignores(path.as_bytes()), "{path}");
        }
        for path in ["# a", "README.md", "docs/a.md", "a/out", "out/keep/a"] {
            assert!(!ignore.ignores(path.as_bytes()), "{path}");
        }
    }

    #[test]
    fn an_ignored_folder_is_searched_only_for_an_exception() {
        let ignore = Dockerignore::parse("*\n!a/*/keep\n!b/**/keep");
        assert_eq!(
            ["a", "a/x", "b/x/y", "c"].map(|it| ignore.may_keep_beneath(it.as_bytes())),
            [true, true, true, false]
        );
    }
}
