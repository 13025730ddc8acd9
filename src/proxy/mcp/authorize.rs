//! Decides on the call of a tool, and holds it while the user is asked.

use crate::approval::{ApprovalRequest, tool_rule};
use crate::session::Session;
use sbx_mcp::{Message, ToolDecision};
use sbx_policy::{Effect, Request};
use std::time::Duration;
use tokio::time::{Instant, sleep};

const APPROVAL_TIMEOUT: Duration = Duration::from_secs(600);

/// The error says why not.
pub async fn tool_call(session: &Session, server: &str, tool: &str, message: &Message) -> Result<(), &'static str> {
    let request = Request::new(&session.destination, "POST", &format!("/{server}/{tool}"));
    let wanted = ApprovalRequest::request(&request)
        .map(|wanted| ApprovalRequest { detail: Some(message.arguments()), ..wanted });
    let proxy = &session.proxy;
    let mut asked = None::<Instant>;
    loop {
        // An answer is in place before its question leaves the queue.
        let is_waiting = wanted.as_ref().is_some_and(|wanted| proxy.log.is_waiting(wanted));
        let access = session.snapshot();
        let setting = access.mcp.get(server).map_or(ToolDecision::Deny, |it| it.server.tools.decide(tool));
        let wanted = match (setting, tool_rule(&access.policy, &request), &wanted) {
            (ToolDecision::Deny, ..) | (_, Some(Effect::Deny), _) | (ToolDecision::Ask, _, None) => {
                return Err("is denied");
            }
            (ToolDecision::Allow, ..) | (_, Some(Effect::Allow), _) => return Ok(()),
            (ToolDecision::Ask, None, Some(wanted)) => wanted,
        };
        match asked {
            _ if proxy.approvals.take(wanted) => return Ok(()),
            Some(_) if !is_waiting => return Err("was not approved"),
            Some(at) if at.elapsed() > APPROVAL_TIMEOUT => return Err("still waits in `sbx policy approval ls`"),
            Some(_) => sleep(Duration::from_millis(200)).await,
            None => {
                proxy.ask_for_approval(wanted.clone());
                asked = Some(Instant::now());
            }
        }
    }
}
