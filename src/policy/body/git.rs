//! The commands at the start of a git push, and the report that refuses them.

use gix_glob::wildmatch;

#[derive(Debug, PartialEq)]
pub struct Commands {
    refs: Vec<String>,
    capabilities: Vec<String>,
    /// A server may act on them: GitLab merges.
    has_options: bool,
}

#[derive(Debug, PartialEq)]
pub enum Start {
    Whole(Commands),
    Unfinished,
    /// Or signed, since the refs of such a push are elsewhere.
    Malformed,
}

const FLUSH: &[u8] = b"0000";

fn is_id(word: &str) -> bool {
    matches!(word.len(), 40 | 64) && word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn packet(payload: &[u8]) -> Vec<u8> {
    [format!("{:04x}", payload.len() + 4).as_bytes(), payload].concat()
}

impl Commands {
    pub fn parse(mut bytes: &[u8]) -> Start {
        let mut commands = Self { refs: Vec::new(), capabilities: Vec::new(), has_options: false };
        while let Some((head, rest)) = bytes.split_first_chunk::<4>() {
            let length = match hex::decode(head).as_deref() {
                Ok([0, 0]) => {
                    commands.has_options = commands.can("push-options");
                    return Start::Whole(commands);
                }
                Ok(&[high, low]) if u16::from_be_bytes([high, low]) > 4 => {
                    usize::from(u16::from_be_bytes([high, low])) - 4
                }
                _ => return Start::Malformed,
            };
            let Some((line, rest)) = rest.split_at_checked(length) else { break };
            if str::from_utf8(line)
                .ok()
                .and_then(|line| commands.add(line.strip_suffix('\n').unwrap_or(line)))
                .is_none()
            {
                return Start::Malformed;
            }
            bytes = rest;
        }
        Start::Unfinished
    }

    fn add(&mut self, line: &str) -> Option<()> {
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        self.capabilities.extend(capabilities.split_whitespace().map(Into::into));
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["shallow", id] if is_id(id) => {}
            [old, new, name] if is_id(old) && is_id(new) && gix_validate::reference::name(name.into()).is_ok() => {
                self.refs.push(name.into())
            }
            _ => return None,
        }
        Some(())
    }

    fn can(&self, capability: &str) -> bool {
        self.capabilities.iter().any(|known| known.split('=').next() == Some(capability))
    }

    pub(super) fn stay_within(&self, branches: &[String]) -> bool {
        let is_granted = |name: &str| {
            branches.iter().any(|glob| wildmatch(glob.as_str().into(), name.into(), wildmatch::Mode::empty()))
        };
        !self.has_options && self.refs.iter().all(|name| name.strip_prefix("refs/heads/").is_some_and(is_granted))
    }

    /// Has git print `reason` beside each ref. It would show nothing of a 403's body.
    pub fn rejection(&self, reason: &str) -> Option<Vec<u8>> {
        let reason = if self.has_options { "Blocked by network policy: push options are not allowed" } else { reason };
        let lines = self.refs.iter().map(|name| format!("ng {name} {reason}\n"));
        let lines = Vec::from_iter(["unpack ok\n".to_owned()].into_iter().chain(lines));
        if !(self.can("report-status") || self.can("report-status-v2")) || lines.iter().any(|line| line.len() > 60_000)
        {
            return None;
        }
        let report = Vec::from_iter(lines.iter().flat_map(|line| packet(line.as_bytes())).chain(FLUSH.iter().copied()));
        let in_band =
            report.chunks(60_000).flat_map(|chunk| packet(&[&[1], chunk].concat())).chain(FLUSH.iter().copied());
        Some(if self.can("side-band-64k") { in_band.collect() } else { report.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn push(lines: &[&str]) -> Vec<u8> {
        let id = "a".repeat(40);
        lines.iter().flat_map(|line| packet(line.replace("ID", &id).as_bytes())).chain(*b"0000PACK").collect()
    }

    fn is_granted(bytes: &[u8]) -> bool {
        matches!(Commands::parse(bytes), Start::Whole(commands) if commands.stay_within(&["agent/*".into()]))
    }

    #[test]
    fn every_ref_of_a_push_counts() {
        assert!(is_granted(&push(&[
            "shallow ID\n",
            "ID ID refs/heads/agent/a\0 atomic",
            "ID ID refs/heads/agent/b\n"
        ])));
        // Before a large push, git asks with an empty one whether it may.
        assert!(is_granted(FLUSH));
        for second in [
            "ID ID refs/heads/main",
            "ID ID refs/tags/agent/a",
            "ID ID refs/heads/agent/../main",
            "ID ID refs/heads/agent/a\nID ID refs/heads/main",
            "ID ID refs/heads/agent/a\0push-options",
            "push-cert\0report-status",
            "",
        ] {
            assert!(!is_granted(&push(&["ID ID refs/heads/agent/a", second])), "{second}");
        }
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(1000))]
        #[test]
        fn a_push_that_is_cut_short_or_damaged_grants_nothing_new(at: prop::sample::Index, byte: u8) {
            let mut bytes = push(&["ID ID refs/heads/agent/a\0report-status", "ID ID refs/heads/main"]);
            let at = at.index(bytes.len() - 4);
            prop_assert_eq!(Commands::parse(&bytes[..at]), Start::Unfinished);
            bytes[at] = byte;
            prop_assert!(!is_granted(&bytes));
        }
    }
}
