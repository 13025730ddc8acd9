//! Splits a shell script into its simple commands, as far as that can be done without running it.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

/// Stands in a word for what only running the script would tell.
pub const UNKNOWN: char = '\0';
/// Of substitutions inside one another.
const MAX_DEPTH: usize = 16;
/// A variable can double at each line.
const MAX_WORD: usize = 4096;
/// Of one loop.
const MAX_VALUES: usize = 64;
/// Stands in a word for each value of the last loop in turn.
const EACH: char = '\u{1}';
/// A space in the value of a variable that is not quoted, where the word falls apart.
const SPLIT: char = '\u{2}';

struct Parser<'a> {
    input: Peekable<Chars<'a>>,
    variables: HashMap<String, String>,
    commands: Vec<Vec<String>>,
    /// The values of the last `for`.
    values: Vec<String>,
    /// The here-documents that begin on the next line: what ends each, and whether a shell reads it.
    documents: Vec<(String, bool)>,
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

impl<'a> Parser<'a> {
    fn new(script: &'a str, variables: HashMap<String, String>) -> Self {
        Self {
            input: script.chars().peekable(),
            variables,
            commands: Vec::new(),
            values: Vec::new(),
            documents: Vec::new(),
        }
    }

    fn word_within(&mut self, depth: usize) -> String {
        if depth > MAX_DEPTH { UNKNOWN.into() } else { self.word(None, depth) }
    }

    /// After a `<<`, in a command that has these words so far.
    fn announce_document(&mut self, words: &[String], depth: usize) {
        self.until(|next| !"- \t".contains(next));
        // Otherwise it is a here-string, or arithmetic.
        if self.input.peek().is_some_and(|next| next.is_ascii_alphabetic() || "_'\"\\".contains(*next)) {
            let is_run =
                words.iter().any(|word| ["sh", "bash", "zsh"].contains(&word.rsplit('/').next().unwrap_or_default()));
            let end = self.word(None, depth);
            self.documents.push((end, is_run));
        }
    }

    /// At the start of a line. One that never ends is taken for commands.
    fn skip_documents(&mut self, depth: usize) {
        for (end, is_run) in std::mem::take(&mut self.documents) {
            let mut rest = self.input.clone();
            let mut text = String::new();
            while rest.peek().is_some() {
                let line = String::from_iter(rest.by_ref().take_while(|next| *next != '\n'));
                if line.trim() == end {
                    self.input = rest;
                    let mut inner = Parser::new(if is_run { &text } else { "" }, self.variables.clone());
                    inner.list(None, depth + 1);
                    self.commands.extend(inner.commands);
                    break;
                }
                text += &(line + "\n");
            }
        }
    }

    fn until(&mut self, is_end: impl Fn(char) -> bool) -> String {
        std::iter::from_fn(|| self.input.next_if(|next| !is_end(*next))).collect()
    }

    /// After a `$`.
    fn expansion(&mut self, depth: usize) -> String {
        let name = if self.input.next_if_eq(&'(').is_some() {
            self.list(Some(')'), depth + 1);
            String::new()
        } else if self.input.next_if_eq(&'{').is_some() {
            let name = self.until(|next| next == '}');
            self.input.next();
            if let Some((name, default)) =
                name.split_once(['-', '=']).filter(|(name, _)| is_name(name.trim_end_matches(':')))
            {
                let default = Parser::new(default, self.variables.clone()).word_within(depth + 1);
                return self.variables.get(name.trim_end_matches(':')).cloned().unwrap_or(default);
            }
            name
        } else {
            self.until(|next| !next.is_ascii_alphanumeric() && next != '_')
        };
        self.variables.get(&name).cloned().unwrap_or(UNKNOWN.into())
    }

    fn word(&mut self, end: Option<char>, depth: usize) -> String {
        let mut word = String::new();
        let mut is_quoted = false;
        let ends_word = |next: char| next.is_whitespace() || ";&|()<>".contains(next) || Some(next) == end;
        while let Some(next) = self.input.next_if(|next| is_quoted || !ends_word(*next)) {
            match next {
                '"' => is_quoted = !is_quoted,
                '\'' if !is_quoted => {
                    word += &self.until(|next| next == '\'');
                    self.input.next();
                }
                '\\' => word.extend(self.input.next().filter(|escaped| *escaped != '\n')),
                '$' if is_quoted => word += &self.expansion(depth),
                '$' => word += &self.expansion(depth).replace(' ', &SPLIT.to_string()),
                '`' => {
                    self.list(Some('`'), depth + 1);
                    word.push(UNKNOWN);
                }
                _ => word.push(next),
            }
            if word.len() > MAX_WORD {
                word = UNKNOWN.into();
            }
        }
        word
    }

    /// Notes the variables that a command sets, and keeps the rest of it.
    fn finish(&mut self, mut words: Vec<String>) {
        let is_keyword =
            |word: &String| ["export", "local", "readonly", "declare", "then", "else", "do"].contains(&&**word);
        let mut skipped = words.iter().take_while(|word| is_keyword(word)).count();
        if let [keyword, name, _, values @ ..] = &words[skipped..]
            && keyword == "for"
        {
            self.values = values.iter().flat_map(|value| value.split(SPLIT)).take(MAX_VALUES).map(Into::into).collect();
            self.variables.insert(name.clone(), EACH.into());
            return;
        }
        while let Some((name, value)) =
            words.get(skipped).and_then(|word| word.split_once('=')).filter(|(name, _)| is_name(name))
        {
            self.variables.insert(name.into(), value.replace(SPLIT, " "));
            skipped += 1;
        }
        words.drain(..skipped);
        let words = Vec::from_iter(words.iter().flat_map(|word| word.split(SPLIT)).map(String::from));
        if words.iter().any(|word| word.contains(EACH)) {
            let with = |value: &String| words.iter().map(|word| word.replacen(EACH, value, 1)).collect();
            self.commands.extend(self.values.iter().map(with));
        } else if !words.is_empty() {
            self.commands.push(words);
        }
    }

    /// Reads commands up to `end`.
    fn list(&mut self, end: Option<char>, depth: usize) {
        let mut words = Vec::new();
        let mut is_redirected = false;
        let mut subshells = 0usize;
        while let Some(next) = self.input.peek().copied().filter(|_| depth <= MAX_DEPTH) {
            if next == '#' {
                self.until(|next| next == '\n');
            } else if !next.is_whitespace() && !";&|()<>".contains(next) && Some(next) != end {
                let word = self.word(end, depth);
                // What is redirected to a shell's input is run, and what is written to is not.
                if !std::mem::take(&mut is_redirected) && !word.is_empty() {
                    words.push(word);
                }
            } else {
                self.input.next();
                match next {
                    _ if Some(next) == end && (subshells == 0 || next == '`') => break,
                    '>' => is_redirected = true,
                    '&' if is_redirected => {}
                    '<' if self.input.next_if_eq(&'<').is_some() => self.announce_document(&words, depth),
                    '\n' | ';' | '&' | '|' | '(' | ')' => {
                        subshells = (subshells + usize::from(next == '(')).saturating_sub(usize::from(next == ')'));
                        self.finish(std::mem::take(&mut words));
                        if next == '\n' {
                            self.skip_documents(depth);
                        }
                    }
                    _ => {}
                }
            }
        }
        self.finish(words);
    }
}

/// Each command's words, without their quotes, and with the variables that the script itself sets.
pub fn commands(script: &str, variables: HashMap<String, String>) -> Vec<Vec<String>> {
    let script = script.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut parser = Parser::new(&script, variables);
    parser.list(None, 0);
    parser.commands
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn split(script: &str) -> Vec<String> {
        commands(script, HashMap::new()).iter().map(|words| words.join("|").replace(UNKNOWN, "?")).collect()
    }

    #[test]
    fn quotes_comments_variables_and_substitutions() {
        let script = "\u{feff}# don't\r\nD=\"$(dirname \"$0\")\"; X=1 \"$D/a b\" 'c#' >log &&\\\n  d `e f`\nfor h in x/*; do $h; done";
        assert_eq!(split(script), ["dirname|?", "?/a b|c#", "e|f", "d|?", "x/*", "done"]);
    }

    #[test]
    fn loops_defaults_commands_in_variables_and_here_documents() {
        assert_eq!(split("for f in a b; do sh \"s/$f\"; done"), ["sh|s/a", "sh|s/b", "done"]);
        assert_eq!(split("\"${X:-$D/d.sh}\"; C='sh h.sh'; $C"), ["?/d.sh", "sh|h.sh"]);
        assert_eq!(
            split("cat <<-'E'\nDon't ./x\n\tE\n./c; bash <<E\n./d\nE\n./e"),
            ["cat", "./c", "bash", "./d", "./e"]
        );
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(2000))]
        #[test]
        fn any_text_before_a_closed_line_leaves_that_line_whole(noise in r#"[a=$(){}<>|&;#:\- \n]{0,30}"#) {
            let found = split(&format!("{noise}}}\n\n:;./last.sh"));
            prop_assert!(found.iter().any(|words| words.ends_with("./last.sh")), "{:?}", found);
        }
    }
}
