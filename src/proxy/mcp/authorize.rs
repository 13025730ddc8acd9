//! Decides on the call of a tool, and holds it while the user is asked.

use crate::ApprovalRequest;
use crate::session::Session;
use sbx_mcp::{Message, ToolDecision};
use sbx_net::RequestPath;
use sbx_policy::{Effect, Policy, Request, Rule};
use std::time::Duration;
use tokio::time::{Instant, sleep};

const PATIENCE: Duration = Duration::from_secs(600);

/// The user's lasting answer is a rule for `/SERVER/TOOL` at the gateway. A wider allow, or a kit's, is none.
pub fn ruling(policy: &Policy, request: &Request) -> Option<Effect> {
    let path = RequestPath::new(&request.target);
    let about =
        policy.rules().iter().filter(|rule| rule.hosts.matches(&request.destination) && rule.condition.is_none());
    let covering = Vec::from_iter(about.filter(|rule| rule.covers(&request.method, &path)));
    if covering.iter().any(|rule| rule.effect == Effect::Deny) {
        return Some(Effect::Deny);
    }
    let is_answer = |rule: &&Rule| {
        let is_for_tool = rule.hosts.exact().is_some() && path.exactly().is_some_and(|it| rule.paths.contains(&it));
        is_for_tool && [Rule::GLOBAL, Rule::OWN].contains(&rule.origin.as_str())
    };
    covering.iter().any(is_answer).then_some(Effect::Allow)
}

/// The error says why not.
pub async fn get(session: &Session, server: &str, tool: &str, message: &Message) -> Result<(), &'static str> {
    let request = Request::new(&session.destination, "POST", &format!("/{server}/{tool}"));
    let wanted = ApprovalRequest::request(&request)
        .map(|wanted| ApprovalRequest { detail: Some(message.arguments()), ..wanted });
    let (proxy, mut asked) = (&session.proxy, None::<Instant>);
    loop {
        // An answer is in place before its question leaves the queue.
        let is_waiting = wanted.as_ref().is_some_and(|wanted| proxy.log.is_waiting(wanted));
        let access = session.access();
        let leave = access.mcp.get(server).map_or(ToolDecision::Deny, |gate| gate.server.tools.leave(tool));
        let wanted = match (leave, ruling(&access.policy, &request), &wanted) {
            (ToolDecision::Deny, ..) | (_, Some(Effect::Deny), _) | (ToolDecision::Ask, _, None) => {
                return Err("is denied");
            }
            (ToolDecision::Allow, ..) | (_, Some(Effect::Allow), _) => return Ok(()),
            (ToolDecision::Ask, None, Some(wanted)) => wanted,
        };
        match asked {
            _ if proxy.take_pass(wanted) => return Ok(()),
            Some(_) if !is_waiting => return Err("was not approved"),
            Some(at) if at.elapsed() > PATIENCE => return Err("still waits in `sbx policy approval ls`"),
            Some(_) => sleep(Duration::from_millis(200)).await,
            None => {
                proxy.ask(wanted.clone());
                asked = Some(Instant::now());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sbx_policy::Entry;

    #[test]
    fn only_the_users_rule_for_that_tool_answers_yes() {
        let request = Request::new(&"mcp.sbx.internal:80".parse().unwrap(), "POST", "/notes/send");
        let by = |origin, effect, hosts: &str, paths: &[&str]| {
            let paths = paths.iter().map(|path| path.parse().unwrap()).collect();
            let entry = Entry { paths, ..Entry::new(effect, hosts.parse().unwrap()) };
            ruling(&Policy::new(entry.rules(origin, &|_| Vec::new())), &request)
        };
        let of = |effect, hosts: &str, paths: &[&str]| by(Rule::OWN, effect, hosts, paths);
        assert_eq!(by("the kit a", Effect::Allow, "mcp.sbx.internal:80", &["/notes/send"]), None);
        assert_eq!(of(Effect::Allow, "mcp.sbx.internal:80", &["/notes/send"]), Some(Effect::Allow));
        assert_eq!(of(Effect::Allow, "mcp.sbx.internal:80", &["/notes/other", "/**"]), None);
        assert_eq!([of(Effect::Allow, "mcp.sbx.internal", &[]), of(Effect::Allow, "**", &["/**"])], [None; 2]);
        assert_eq!(of(Effect::Deny, "**", &[]), Some(Effect::Deny));
    }
}
