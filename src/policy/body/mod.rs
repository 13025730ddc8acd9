//! What a rule can ask about a request's body. What cannot be read counts against the request.

pub mod git;
mod graphql;

use graphql::Operation;
use serde::{Deserialize, Serialize, Serializer};
use std::fmt;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Condition {
    GraphqlQuery,
    LfsDownload,
    /// The proxy sends it on reduced to its names and versions.
    NpmAudit,
    /// GitHub's mutation that opens a pull request, in this repository.
    OpensPull(String),
    /// For a deny: a push that changes any ref but these branches.
    PushesBeyond(Vec<String>),
}

#[derive(Default)]
pub struct Content<'a> {
    /// Decoded. Of a push, the start is enough.
    pub bytes: Option<&'a [u8]>,
    /// It is declared as JSON and the URL has no query, so a server has no other place to take parameters from.
    pub is_only_json: bool,
    /// What GitHub calls the repository of [`Condition::OpensPull`].
    pub repository_id: Option<&'a str>,
}

impl Content<'_> {
    fn json(&self) -> Option<&[u8]> {
        // Parsing takes many times the size, and a real one is small.
        self.bytes.filter(|bytes| self.is_only_json && bytes.len() <= 1 << 20)
    }

    /// Whether it is worth asking for [`Self::repository_id`].
    pub fn opens_pull(&self) -> bool {
        matches!(self.json().and_then(Operation::parse), Some(Operation::OpenPull { .. }))
    }
}

fn is_lfs_download(json: &[u8]) -> bool {
    // An unknown key could be `Operation`, which some servers read as the same.
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Batch {
        operation: String,
        #[serde(rename = "objects")]
        _objects: Option<serde::de::IgnoredAny>,
        #[serde(rename = "transfers")]
        _transfers: Option<serde::de::IgnoredAny>,
        #[serde(rename = "ref")]
        _reference: Option<serde::de::IgnoredAny>,
        #[serde(rename = "hash_algo")]
        _hash: Option<serde::de::IgnoredAny>,
    }
    serde_json::from_slice::<Batch>(json).is_ok_and(|batch| batch.operation == "download")
}

impl Condition {
    pub fn is_met(&self, content: &Content<'_>) -> bool {
        match self {
            Self::GraphqlQuery => content.json().and_then(Operation::parse) == Some(Operation::Query),
            Self::LfsDownload => content.json().is_some_and(is_lfs_download),
            Self::NpmAudit => content.bytes.and_then(sbx_packages::npm_audit::reduce).is_some(),
            Self::OpensPull(_) => matches!(
                content.json().and_then(Operation::parse),
                Some(Operation::OpenPull { repository_id }) if content.repository_id == Some(&repository_id)
            ),
            Self::PushesBeyond(branches) => match content.bytes.map(git::Commands::parse) {
                Some(git::Start::Whole(commands)) => !commands.stay_within(branches),
                _ => true,
            },
        }
    }

    pub(crate) fn branches(&mut self) -> Option<&mut Vec<String>> {
        if let Self::PushesBeyond(branches) = self { Some(branches) } else { None }
    }

    pub(crate) fn describe<S: Serializer>(condition: &Option<Self>, output: S) -> Result<S::Ok, S::Error> {
        condition.as_ref().map(Self::to_string).serialize(output)
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::GraphqlQuery => f.write_str("a GraphQL query"),
            Self::LfsDownload => f.write_str("a Git LFS download"),
            Self::NpmAudit => f.write_str("an audit of npm packages' names and versions"),
            Self::OpensPull(repository) => write!(f, "opening a pull request in {repository}"),
            Self::PushesBeyond(branches) => write!(f, "a push to anything but {}", branches.join(", ")),
        }
    }
}
