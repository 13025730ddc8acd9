//! Decides on the call of a tool, and holds it while the user is asked.

use crate::approval::{ApprovalRequest, Attempt, Outcome, tool_rule};
use crate::session::Session;
use sbx_mcp::{Message, ToolDecision};
use sbx_policy::{Effect, Request};
use std::time::Duration;

const APPROVAL_TIMEOUT: Duration = Duration::from_secs(600);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The error says why not.
pub async fn tool_call(session: &Session, server: &str, tool: &str, message: &Message) -> Result<(), &'static str> {
    let request = Request::new(&session.destination, "POST", &format!("/{server}/{tool}"));
    let wanted = ApprovalRequest::request(&request)
        .map(|wanted| ApprovalRequest { detail: Some(message.arguments()), ..wanted });
    let proxy = &session.proxy;
    let mut wait = None;
    let mut outcome = None;
    loop {
        let access = session.snapshot();
        let setting = access.mcp.get(server).map_or(ToolDecision::Deny, |it| it.server.tools.decide(tool));
        let wanted = match (setting, tool_rule(&access.policy, &request), &wanted) {
            (ToolDecision::Deny, ..) | (_, Some(Effect::Deny), _) | (ToolDecision::Ask, _, None) => {
                return Err("is denied");
            }
            (ToolDecision::Allow, ..) | (_, Some(Effect::Allow), _) => return Ok(()),
            (ToolDecision::Ask, None, Some(wanted)) => wanted,
        };
        match outcome {
            _ if proxy.approvals.take(wanted).is_some() => return Ok(()),
            Some(Outcome::Unanswered) => return Err("still waits in `sbx policy approval ls`"),
            Some(_) => return Err("was not approved"),
            None => {}
        }
        let Some(wait) = wait.get_or_insert_with(|| proxy.ask(wanted, Attempt::Unknown, Some(APPROVAL_TIMEOUT))) else {
            return Err("needs approval, and too many requests wait for that already");
        };
        // The server's own settings may change too, which ends no wait.
        outcome = tokio::time::timeout(POLL_INTERVAL, wait.end()).await.ok();
    }
}
