//! Reads a request's body for the rules that ask about it, and answers a git push that they refuse.

use super::exchange::{self, Exchange};
use super::normalize;
use crate::body::{self, Body, typed};
use crate::refusal::{Failure, Subject};
use hyper::{Response, header};
use sbx_policy::git::{Commands, Start};
use sbx_policy::{Condition, Content};

/// The refs of one push may take this much: some ten thousand of them.
const MAX_COMMANDS: usize = 1 << 20;
const PUSH_RESULT: &str = "application/x-git-receive-pack-result";

impl Exchange<'_> {
    /// Those of `conditions` that the body meets.
    pub(crate) async fn examine(
        &mut self,
        mut conditions: Vec<Condition>,
        is_websocket: bool,
    ) -> Result<Vec<Condition>, Failure> {
        match conditions.iter().all(|condition| matches!(condition, Condition::PushesBeyond(_))) {
            _ if conditions.is_empty() => return Ok(conditions),
            true => self.read_commands().await?,
            false => self.read_body().await?,
        }
        let encodings = body::encodings(&self.head.headers);
        let plain =
            if encodings.is_empty() { None } else { body::plain(self.body.as_ref().to_vec(), &encodings).await };
        let mut ids = Vec::new();
        let is_only_json = normalize::is_only_json(&self.head) && encodings.is_empty();
        if (Content { bytes: Some(self.body.as_ref()), is_only_json, repository_id: None }).opens_pull() {
            for condition in &conditions {
                if let Condition::OpensPull(repository) = condition {
                    ids.push((condition.clone(), self.repository_id(repository).await));
                }
            }
        }
        // What is sent over a WebSocket cannot be read.
        let bytes =
            if encodings.is_empty() { Some(self.body.as_ref()) } else { plain.as_deref() }.filter(|_| !is_websocket);
        conditions.retain(|condition| {
            let repository_id = ids.iter().find(|(known, _)| known == condition).and_then(|(_, id)| id.as_deref());
            condition.is_met(&Content { bytes, is_only_json, repository_id })
        });
        Ok(conditions)
    }

    /// GraphQL names a repository by an id, so GitHub is asked for that of the granted one.
    async fn repository_id(&mut self, repository: &str) -> Option<String> {
        let (mut head, ()) = hyper::Request::get(format!("/repos/{repository}")).body(()).ok()?.into_parts();
        for name in ["host", "authorization", "user-agent", "x-github-next-global-id"] {
            head.headers.extend(
                self.head.headers.get(name).map(|value| (header::HeaderName::from_static(name), value.clone())),
            );
        }
        let json = body::collect(exchange::get(self.session, head).await.ok()?.into_body(), 1 << 20).await.ok()?;
        serde_json::from_slice::<serde_json::Value>(&json).ok()?.get("node_id")?.as_str().map(Into::into)
    }

    async fn read_commands(&mut self) -> Result<(), Failure> {
        let mut parsed = 0;
        // Parsing again only when the list could have ended keeps a trickle of bytes from costing much.
        let is_enough = |start: &[u8]| {
            let could_end = start[std::mem::replace(&mut parsed, start.len()).saturating_sub(3)..]
                .windows(4)
                .any(|four| four == b"0000");
            start.len() > MAX_COMMANDS || (could_end && Commands::parse(start) != Start::Unfinished)
        };
        self.body.read(&self.session.proxy.body_bytes, is_enough).await
    }

    /// Refuses git's push in git's own words.
    pub async fn refuse_push(&mut self, failure: &Failure) -> Option<Response<Body>> {
        let is_git = normalize::text(&self.head.headers, header::USER_AGENT).starts_with("git/");
        (is_git && matches!(failure, Failure::Denied(_)) && self.request.target.ends_with("/git-receive-pack"))
            .then_some(())?;
        self.read_commands().await.ok()?;
        // Before a large push, git tries an empty one. It shows the reason only if the real one is refused.
        if self.body.as_ref() == b"0000" {
            return Some(typed("", PUSH_RESULT));
        }
        let Start::Whole(commands) = Commands::parse(self.body.as_ref()) else { return None };
        let subject = Subject { destination: &self.session.destination, request: Some(&self.request) };
        let remedy = self.session.proxy.sandbox.as_deref().and_then(|sandbox| failure.remedy(subject, sandbox));
        let remedy = remedy.map(|command| format!("; the user can run `{command}`")).unwrap_or_default();
        let report = commands.rejection(&format!("Blocked by network policy: {}{remedy}", failure.reason()?))?;
        self.body.drain().await;
        Some(typed(report, PUSH_RESULT))
    }
}
