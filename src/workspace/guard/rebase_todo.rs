//! Reads the list of what a paused rebase or cherry-pick is still to do.

use gix::ObjectId;
use gix::bstr::ByteSlice;

const PICKING: [&str; 11] = ["pick", "p", "reword", "r", "edit", "e", "squash", "s", "fixup", "f", "revert"];
const INERT: [&str; 9] = ["break", "b", "drop", "d", "label", "l", "update-ref", "u", "noop"];

enum Line<'a> {
    Inert,
    Pick(ObjectId),
    /// It picks whatever has this name.
    Vague(&'a [u8]),
    /// It runs a program, or goes to a label.
    Other,
}

/// `names` are the folded ones of a file in a git folder.
pub fn is_list(names: &[String]) -> bool {
    names == ["rebase-merge", "git-rebase-todo"] || names == ["sequencer", "todo"]
}

fn lines(list: &[u8]) -> impl Iterator<Item = (&[u8], Line<'_>)> {
    list.split_inclusive(|byte| b"\r\n".contains(byte)).map(|line| {
        let mut words = line.fields_with(|letter| matches!(letter, ' ' | '\t' | '\r' | '\n'));
        let is_among = |command: &[u8], commands: &[&str]| commands.iter().any(|it| it.as_bytes() == command);
        let kind = match words.next().filter(|command| !command.starts_with(b"#") && !is_among(command, &INERT)) {
            None => Line::Inert,
            Some(command) if is_among(command, &PICKING) => {
                let commit = words.find(|word| !is_among(word, &["-C", "-c"]));
                commit.map_or(Line::Other, |name| ObjectId::from_hex(name).map_or(Line::Vague(name), Line::Pick))
            }
            Some(_) => Line::Other,
        };
        (line, kind)
    })
}

pub fn picks(list: &[u8]) -> impl Iterator<Item = ObjectId> {
    lines(list).filter_map(|(_, kind)| if let Line::Pick(id) = kind { Some(id) } else { None })
}

/// With the whole id that `find` has for each short one.
pub fn expanded(list: &[u8], find: impl Fn(&str) -> Option<ObjectId>) -> Vec<u8> {
    let expand = |(line, kind): (&[u8], Line<'_>)| {
        let Line::Vague(start) = kind else { return line.to_vec() };
        start.to_str().ok().and_then(&find).map_or(line.to_vec(), |id| line.replacen(start, id.to_string(), 1))
    };
    lines(list).flat_map(expand).collect()
}

/// Whether each line that `new` gains does nothing, or is among its [`picks`].
pub fn adds_only_picks(old: &[u8], new: &[u8]) -> bool {
    let known = std::collections::HashSet::<_>::from_iter(lines(old).map(|(line, _)| line));
    lines(new).all(|(line, kind)| matches!(kind, Line::Inert | Line::Pick(_)) || known.contains(line))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pick_by_a_whole_id_can_be_checked() {
        let id = "a".repeat(40);
        let plain = format!("# exec\n\npick {id} one\n  fixup -C {id}\r\nlabel x\n");
        assert_eq!((adds_only_picks(b"", plain.as_bytes()), picks(plain.as_bytes()).count()), (true, 2));
        for line in
            ["exec make", "#\rx make", "pick aaaaaaa", "pick topic", "reset topic", &format!("merge -C {id} topic")]
        {
            let list = format!("{plain}{line}\n");
            assert!(!adds_only_picks(plain.as_bytes(), list.as_bytes()), "{line}");
            assert!(adds_only_picks(list.as_bytes(), format!("{line}\n").as_bytes()), "{line}");
        }
    }
}
