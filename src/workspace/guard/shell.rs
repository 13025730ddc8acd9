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

struct Parser<'a> {
    input: Peekable<Chars<'a>>,
    variables: HashMap<String, String>,
    commands: Vec<Vec<String>>,
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

impl Parser<'_> {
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
            name
        } else {
            self.until(|next| !next.is_ascii_alphanumeric() && next != '_')
        };
        self.variables.get(&name).cloned().unwrap_or(UNKNOWN.into())
    }

    fn word(&mut self, end: Option<char>, depth: usize) -> String {
        let (mut word, mut is_quoted) = (String::new(), false);
        let ends_word = |next: char| next.is_whitespace() || ";&|()<>".contains(next) || Some(next) == end;
        while let Some(next) = self.input.next_if(|next| is_quoted || !ends_word(*next)) {
            match next {
                '"' => is_quoted = !is_quoted,
                '\'' if !is_quoted => {
                    word += &self.until(|next| next == '\'');
                    self.input.next();
                }
                '\\' => word.extend(self.input.next().filter(|escaped| *escaped != '\n')),
                '$' => word += &self.expansion(depth),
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
        if let [keyword, name, _, first, ..] = &words[..]
            && keyword == "for"
        {
            self.variables.insert(name.clone(), first.clone());
            return;
        }
        let is_keyword =
            |word: &String| ["export", "local", "readonly", "declare", "then", "else", "do"].contains(&&**word);
        let mut skipped = words.iter().take_while(|word| is_keyword(word)).count();
        while let Some((name, value)) =
            words.get(skipped).and_then(|word| word.split_once('=')).filter(|(name, _)| is_name(name))
        {
            self.variables.insert(name.into(), value.into());
            skipped += 1;
        }
        words.drain(..skipped);
        self.commands.extend((!words.is_empty()).then_some(words));
    }

    /// Reads commands up to `end`.
    fn list(&mut self, end: Option<char>, depth: usize) {
        let (mut words, mut is_redirected, mut subshells) = (Vec::new(), false, 0usize);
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
                    '\n' | ';' | '&' | '|' | '(' | ')' => {
                        subshells = (subshells + usize::from(next == '(')).saturating_sub(usize::from(next == ')'));
                        self.finish(std::mem::take(&mut words));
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
    let mut parser = Parser { input: script.chars().peekable(), variables, commands: Vec::new() };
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

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]
        #[test]
        fn any_text_before_a_closed_line_leaves_that_line_whole(noise in r#"[a=$(){}<>|&;# \n]{0,30}"#) {
            let found = split(&format!("{noise}}}\n\n:;./last.sh"));
            prop_assert!(found.iter().any(|words| words.ends_with("./last.sh")), "{:?}", found);
        }
    }
}
