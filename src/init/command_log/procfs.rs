//! Reads what `/proc` says of a process. None of it touches a share.

use super::tree::Stat;
use std::fs::File;
use std::io::Read;

/// Of a command line. Even as JSON, with an escape for each byte, it fits into a report.
const MAX_ARGUMENTS: usize = 8 << 10;
const MAX_FOLDER: usize = 1024;

pub fn stat(pid: u32) -> Option<Stat> {
    let mut bytes = [0; 512];
    let length = File::open(format!("/proc/{pid}/stat")).ok()?.read(&mut bytes).ok()?;
    parse_stat(&String::from_utf8_lossy(&bytes[..length]))
}

fn parse_stat(text: &str) -> Option<Stat> {
    let (name, rest) = text.split_once('(')?.1.rsplit_once(") ")?;
    let field = |number: usize| rest.split(' ').nth(number - 3);
    Some(Stat {
        name: name.into(),
        parent: field(4)?.parse().ok()?,
        session: field(6)?.parse().ok()?,
        started: field(22)?.parse().ok()?,
    })
}

/// There are none if it has ended.
pub fn arguments(pid: u32) -> Vec<String> {
    let mut bytes = vec![0; MAX_ARGUMENTS];
    let length = File::open(format!("/proc/{pid}/cmdline")).and_then(|mut file| file.read(&mut bytes)).unwrap_or(0);
    split_arguments(&bytes[..length])
}

fn split_arguments(bytes: &[u8]) -> Vec<String> {
    let mut text = String::from_utf8_lossy(bytes).into_owned();
    if bytes.len() == MAX_ARGUMENTS {
        // The host would not recognise half of a key.
        text.truncate(text.rfind(['\0', ' ', '\n']).map_or(0, |at| at + 1));
        text += "...";
    }
    text.split_terminator('\0').map(Into::into).collect()
}

pub fn folder(pid: u32) -> Option<String> {
    let path = std::fs::read_link(format!("/proc/{pid}/cwd")).ok()?;
    Some(path.to_string_lossy().into_owned()).filter(|path| path.len() <= MAX_FOLDER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_the_other_fields() {
        let stat = parse_stat("7 (a) R 9 (b) S 5 7 6 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 1234 0 0\n").unwrap();
        assert_eq!((&*stat.name, stat.parent, stat.session, stat.started), ("a) R 9 (b", 5, 6, 1234));
    }

    #[test]
    fn a_long_line_is_cut_between_words() {
        assert_eq!(split_arguments(b"echo\0\0a b\0"), ["echo", "", "a b"]);
        let long = [&b"echo\0a "[..], &[b'k'; MAX_ARGUMENTS]].concat();
        assert_eq!(split_arguments(&long[..MAX_ARGUMENTS]), ["echo", "a ..."]);
    }
}
