//! Tells the keys in a `.env` file from its harmless settings.

use url::Url;

/// The first line of a guest's copy.
pub const HEADING: &str =
    "# Written by sbx. Its keys are placeholders, and the real ones are added outside the sandbox.";

/// Parts of a name that say "secret", and parts that take that back.
const SECRET_WORDS: [&str; 17] = [
    "KEY",
    "KEYS",
    "TOKEN",
    "SECRET",
    "PASSWORD",
    "PASSWD",
    "PASSPHRASE",
    "PASS",
    "PWD",
    "PW",
    "PIN",
    "CREDENTIAL",
    "CREDENTIALS",
    "SALT",
    "PAT",
    "AUTH",
    "WEBHOOK",
];
const HARMLESS_ENDINGS: [&str; 14] = [
    "URL",
    "URI",
    "HOST",
    "DOMAIN",
    "PORT",
    "PATH",
    "FILE",
    "TTL",
    "TIMEOUT",
    "EXPIRY",
    "LENGTH",
    "ENABLED",
    "PROVIDER",
    "ALGORITHM",
];

#[derive(Debug, PartialEq)]
pub enum Sort {
    Harmless,
    Key,
    /// An address with a password in it, and the same with a placeholder for that.
    Login(String),
}

/// A long run that no word or path would be.
fn looks_random(text: &str) -> bool {
    let has = |run: &str, test: fn(&char) -> bool| run.chars().any(|c| test(&c));
    let is_mixed = |run: &str| has(run, char::is_ascii_digit) && has(run, char::is_ascii_alphabetic);
    let changes_case = |run: &str| {
        run.as_bytes().windows(2).filter(|pair| pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase()).count()
            > 3
    };
    let is_uuid = |run: &str| run.len() >= 32 && run.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    text.split(|c: char| !c.is_ascii_alphanumeric()).any(|run| run.len() >= 16 && (is_mixed(run) || changes_case(run)))
        || text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').any(is_uuid)
}

fn names_secret(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let words = Vec::from_iter(name.split(|c: char| !c.is_ascii_alphabetic()).filter(|word| !word.is_empty()));
    let says_so =
        |word: &&str| SECRET_WORDS.contains(word) || SECRET_WORDS[..9].iter().any(|ending| word.ends_with(ending));
    // The address of a webhook is all that it takes to use it.
    words.iter().any(says_so)
        && (words.contains(&"WEBHOOK") || !words.last().is_some_and(|last| HARMLESS_ENDINGS.contains(last)))
}

/// In doubt, it is a key.
pub fn sort(name: &str, value: &str, placeholder: &str) -> Sort {
    if ["", "true", "false", "0", "1", "yes", "no", "on", "off"].contains(&value.to_ascii_lowercase().as_str()) {
        return Sort::Harmless;
    }
    // Such as `Password=...` in a connection string, or `"token": ...` in JSON.
    let has_key = |text: &str| {
        let labels = text.split([';', '&', '?', ',', ' ', '{']).filter_map(|part| part.split_once(['=', ':']));
        labels.into_iter().any(|(label, _)| names_secret(label))
            || looks_random(text)
            || text.contains("PRIVATE KEY")
            || text.starts_with("Bearer ")
            || text.starts_with("Basic ")
    };
    match Url::parse(value).ok().filter(|url| url.password().is_some()) {
        Some(mut url) if !names_secret(name) => match url.set_password(None) {
            Ok(()) if !has_key(url.as_str()) && url.set_password(Some(placeholder)).is_ok() => Sort::Login(url.into()),
            _ => Sort::Key,
        },
        // An address that does not parse may still have a login.
        _ if names_secret(name)
            || has_key(value)
            || value.split_once('@').is_some_and(|(before, _)| before.contains(':')) =>
        {
            Sort::Key
        }
        _ => Sort::Harmless,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_known_by_their_names_or_their_looks() {
        let sorted = |line: &str| line.split_once('=').map(|(name, value)| sort(name, value, "ph")).unwrap();
        for line in [
            "PORT=3000",
            "NODE_ENV=development",
            "AUTH_ENABLED=true",
            "NEXTAUTH_URL=http://localhost:3000",
            "TOKEN_TTL=3600",
            "API_KEY=",
            "MODEL=claude-sonnet-4-5-20250929",
            "AUTHOR=me@example.com",
            "REDIS_URL=redis://localhost:6379/0",
        ] {
            assert_eq!(sorted(line), Sort::Harmless, "{line}");
        }
        for line in [
            "STRIPE_KEY=abc",
            "API_KEY2=abc",
            "DBPASS=abc",
            "HEADER=Bearer abc",
            "SLACK_WEBHOOK_URL=https://a.test/x",
            "dbpassword=1234",
            "THING=ghp_16C7e42F292c6912E7710c838347",
            "ID=123e4567-e89b-12d3-a456-426614174000",
            "HOOK_URL=https://a.test/services/T0/B0/aB3dE5fG7hI9jK1lM3nO",
            "DB=Server=a;Password=b",
            "DB=user:hush@tcp(db)/app",
            "URL=https://u:p@a.test/?token=hush",
        ] {
            assert_eq!(sorted(line), Sort::Key, "{line}");
        }
        assert_eq!(sorted("DATABASE_URL=postgres://app:hush@db/app"), Sort::Login("postgres://app:ph@db/app".into()));
    }
}
