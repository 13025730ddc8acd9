//! Makes text from outside safe to print.

/// `text` with no character that a terminal would act on, line breaks and tabs aside.
pub fn printable(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .filter(|&c| c != '\r')
        .map(|c| if (c.is_control() && c != '\n' && c != '\t') || reorders(c) { '\u{fffd}' } else { c })
        .collect()
}

/// The same for JSON, where such characters are escaped rather than replaced, so that a program gets the true value.
pub fn harmless_json(json: String) -> String {
    if json.is_ascii() && !json.contains('\x7f') {
        return json;
    }
    let is_harmless =
        |c: char| !matches!(c, '\u{2028}' | '\u{2029}') && printable(c.encode_utf8(&mut [0; 4])).starts_with(c);
    json.chars().map(|c| if is_harmless(c) { c.into() } else { format!("\\u{:04x}", c as u32) }).collect()
}

/// One line for each item. They are escaped, so that one can neither hide nor pass for two.
pub fn lines<T: ToString>(label: &str, items: impl IntoIterator<Item = T>) -> Vec<String> {
    let escape = |c: char| if c == ' ' || "'\"".contains(c) { c.into() } else { c.escape_debug().to_string() };
    items
        .into_iter()
        .map(|item| format!("{label}{}", item.to_string().chars().map(escape).collect::<String>()))
        .collect()
}

/// The last `count` lines of some program's output, indented and printable.
pub fn tail(output: &[u8], count: usize) -> String {
    let text = printable(&String::from_utf8_lossy(output));
    let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    lines[lines.len().saturating_sub(count)..].iter().map(|line| format!("\n  | {line}")).collect()
}

/// The first few of `names`, and how many more there are. `None` if there are none.
pub fn some_of(names: impl IntoIterator<Item = String>, most: usize) -> Option<String> {
    let names = Vec::from_iter(names);
    let more = if names.len() > most { format!(" and {} more", names.len() - most) } else { String::new() };
    (!names.is_empty()).then(|| format!("{}{more}", names[..names.len().min(most)].join(", ")))
}

/// One word of a shell's command line, in quotes unless it is plain.
pub fn shell_word(word: impl ToString) -> String {
    let word = word.to_string();
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/@".contains(c));
    if is_plain { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// `1 file`, `2 files`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_a_word_back_unchanged() {
        for word in ["", "a.test:443", "*.test", "it's $(id) `id`\n\\", "~"] {
            let script = format!("printf '<%s>' {} .", shell_word(word));
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("<{word}><.>"));
        }
    }

    #[test]
    fn escapes_never_survive() {
        assert_eq!(printable("a\x1b]52;c;x\x07\u{9b}b\r\né"), "a\u{fffd}]52;c;x\u{fffd}\u{fffd}b\né");
    }
}
