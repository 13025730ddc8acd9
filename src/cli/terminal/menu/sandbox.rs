//! What the menu asks of the sandbox. Each of these blocks, so it runs on a thread of its own.

use super::{Port, Question};
use anyhow::{Context as _, Result};
use sbx_base::progress::Silent;
use sbx_sandbox::{Approval, Choice, Context, Sandbox, Scope, client, driver};

fn context() -> Result<Context<'static>> {
    Context::load(crate::env(), &Silent)
}

/// Those that wait come first.
pub fn questions(sandbox: &Sandbox) -> Result<Vec<Question>> {
    let question = |approval: &Approval| Question {
        id: approval.id.clone(),
        wanted: approval.waiting.wanted.to_string(),
        request: approval.request().filter(|_| approval.waiting.wanted.is_for_host()).map(ToString::to_string),
        is_waiting: approval.is_waiting(),
        scopes: approval.scopes(),
        needed: approval.needed_scope(),
        group: approval.group().map(ToString::to_string),
        has_project: approval.project.is_some(),
    };
    let mut all = Vec::from_iter(client::approvals(&context()?, sandbox)?.iter().map(question));
    all.sort_by_key(|question| !question.is_waiting);
    Ok(all)
}

/// Returns what to tell the user.
pub fn answer(sandbox: &Sandbox, id: &str, choice: Choice, scope: Scope) -> Result<String> {
    let ctx = &context()?;
    let approval = client::approvals(ctx, sandbox)?.into_iter().find(|approval| approval.id == id);
    let approval = approval.context("that has been answered already")?;
    client::answer_approval(ctx, &approval, choice, scope)?;
    // The list is read from a file, which is otherwise up to a second old.
    client::status(sandbox);
    let what = match (scope, approval.group()) {
        (Scope::Group, Some(group)) => group.to_string(),
        (Scope::Reading, _) => format!("reading from {}", approval.waiting.wanted),
        (Scope::Request, _)
            if let Some(request) = approval.request().filter(|_| approval.waiting.wanted.is_for_host()) =>
        {
            format!("{request} at {}", approval.waiting.wanted)
        }
        _ => approval.waiting.wanted.to_string(),
    };
    let retry = if approval.is_waiting() { "" } else { "; the agent must try again" };
    Ok(match choice {
        Choice::Once => format!("allowed {what} once{retry}"),
        Choice::Sandbox => format!("allowed {what} for this sandbox{retry}"),
        Choice::Project => format!("allowed {what} for this project{retry}"),
        Choice::Always => format!("allowed {what} for all sandboxes{retry}"),
        Choice::Deny => format!("denied {}", approval.waiting.wanted),
        Choice::Dismiss => format!("dismissed {}", approval.waiting.wanted),
    })
}

pub fn ports(sandbox: &Sandbox) -> Result<Vec<Port>> {
    let published = driver::published_ports(sandbox)?;
    let port =
        |guest| Port { guest, published: published.iter().map(|(_, bound)| *bound).find(|it| it.guest == guest) };
    Ok(Vec::from_iter(client::listening_ports(sandbox)?.into_iter().map(port)))
}

/// On the same port of the host if that is free. Returns what to tell the user.
pub fn publish(sandbox: &Sandbox, guest: u16) -> Result<String> {
    driver::publish_same_port(&context()?, sandbox, guest)?;
    let bound = driver::published_ports(sandbox)?.into_iter().map(|(_, bound)| bound).find(|it| it.guest == guest);
    Ok(format!("port {guest} is at http://{}", bound.context("the port was not published")?.host))
}
