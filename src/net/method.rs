//! The HTTP methods that a rule can name.

use sbx_base::error::hinted;
use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Method(&'static str);

impl Method {
    const ALL: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
    pub const GET: Self = Self("GET");
    pub const POST: Self = Self("POST");
    pub const PUT: Self = Self("PUT");
    pub const DOWNLOAD: [Self; 2] = [Self::GET, Self("HEAD")];

    pub fn is(self, method: &str) -> bool {
        self.0.eq_ignore_ascii_case(method)
    }
}

impl FromStr for Method {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let known = Self::ALL.map(Self).into_iter().find(|method| method.is(text.trim()));
        known.ok_or_else(|| hinted(format!("`{}` is not a method", text.escape_debug()), Self::ALL.join(", ")))
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

sbx_base::serde_as_text!(Method);
