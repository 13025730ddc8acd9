//! Approval requests: the refused connections that wait for the user's decision.

use super::connection::call;
use crate::access;
use crate::context::Context;
use crate::model::sandbox::Sandbox;
use crate::model::unreachable::Unreachable;
use crate::rpc::Call;
use anyhow::Result;
use aws_lc_rs::digest::{SHA256, digest};
use sbx_audit::Decision;
use sbx_base::error::hinted;
use sbx_base::runtime::block_on;
use sbx_base::versioned_file::Format;
use sbx_policy::Effect;
use sbx_proxy::{Summary, Waiting};

pub struct Approval {
    /// It follows from what is wanted, so a guest cannot have an answer land on something else.
    pub id: String,
    pub sandbox: Sandbox,
    pub waiting: Waiting,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Choice {
    /// Allow the next connection that wants it
    #[value(alias = "allow-once")]
    Once,
    /// Allow it for this sandbox
    #[value(alias = "allow")]
    Sandbox,
    /// Allow it for all sandboxes, for good
    #[value(alias = "global")]
    Always,
    /// Deny it for this sandbox, so that it does not ask again
    Deny,
    /// Take it off the list
    Dismiss,
}

/// The newest first. Of a running sandbox, they may be a second old.
pub fn approvals(ctx: &Context<'_>, sandbox: &Sandbox) -> Result<Vec<Approval>> {
    let waiting = Summary::load(&sandbox.log_path())?.unwrap_or_default().waiting;
    if waiting.is_empty() {
        return Ok(Vec::new());
    }
    let (policy, _) = access::policy_of(ctx, sandbox)?;
    let approval = |waiting: Waiting| {
        let id = hex::encode(&digest(&SHA256, format!("{} {}", sandbox.name, waiting.wanted).as_bytes()).as_ref()[..8]);
        Approval { id, sandbox: sandbox.clone(), waiting }
    };
    Ok(waiting.into_iter().rev().filter(|waiting| waiting.wanted.is_open(&policy)).map(approval).collect())
}

pub fn answer_approval(ctx: &Context<'_>, approval: &Approval, choice: Choice) -> Result<()> {
    let sandbox = &approval.sandbox;
    let wanted = approval.waiting.wanted.clone();
    if choice == Choice::Once && !sandbox.is_running() {
        return Err(hinted(format!("{} is not running", sandbox.name), format!("sbx start {}", sandbox.name)));
    }
    let decision = match choice {
        Choice::Deny => Decision::Deny,
        Choice::Dismiss => Decision::Note,
        _ => Decision::Allow,
    };
    let event = wanted.event("answer").decided(decision).with("answer", format!("{choice:?}").to_lowercase());
    // The record comes first, so that an interrupted command leaves no rule that the log cannot explain.
    ctx.store.note(&sandbox.name, event);
    match choice {
        Choice::Sandbox => wanted.rules(Effect::Allow).merge_into(&sandbox.policy_path())?,
        Choice::Always => wanted.rules(Effect::Allow).merge_into(&ctx.home.policy())?,
        Choice::Deny => wanted.rules(Effect::Deny).merge_into(&sandbox.policy_path())?,
        Choice::Once | Choice::Dismiss => {}
    }
    while sandbox.is_running() {
        match block_on(call(
            sandbox,
            Call::ResolveApproval { wanted: wanted.clone(), allow_once: choice == Choice::Once },
        )) {
            Err(error) if error.is::<Unreachable>() => std::thread::sleep(sbx_host::process::POLL),
            response => return response?.0.map(drop),
        }
    }
    let mut log = Summary::load(&sandbox.log_path())?.unwrap_or_default();
    log.waiting.retain(|row| row.wanted != wanted);
    log.save(&sandbox.log_path())
}
