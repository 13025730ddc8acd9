//! Approval requests: the refused connections that wait for the user's decision.

use super::connection::call;
use crate::access;
use crate::access::project_rules::{ProjectRoot, takes_project_allows};
use crate::context::Context;
use crate::model::sandbox::Sandbox;
use crate::model::unreachable::Unreachable;
use crate::rpc::Call;
use anyhow::Result;
use aws_lc_rs::digest::{SHA256, digest};
use sbx_audit::Decision;
use sbx_base::error::hinted;
use sbx_base::runtime::block_on;
use sbx_base::time::Timestamp;
use sbx_base::versioned_file::Format;
use sbx_policy::{Effect, Target};
use sbx_proxy::{Answered, Extent, FirstRequest, Summary, Waiting};

pub struct Approval {
    /// It follows from what is wanted, so a guest cannot have an answer land on something else.
    pub id: String,
    pub sandbox: Sandbox,
    pub waiting: Waiting,
    /// The project that [`Choice::Project`] is about. An untrusted sandbox, an API caller's and a URL's clone have none.
    pub project: Option<ProjectRoot>,
}

/// How much a yes allows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// `GET`, `HEAD` and git's fetch. A later write asks again.
    Reading,
    /// All that is asked for: the whole host, or else that one method and path, package or tool.
    Everything,
    /// The group that covers the request.
    Group,
    /// The method and path of the request that is shown.
    Request,
}

impl Approval {
    /// Whether a request is being held for the answer right now.
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_held
    }

    /// `None` for a package, a tool, and a client whose requests cannot be read.
    pub fn request(&self) -> Option<&FirstRequest> {
        self.waiting.attempt.request()
    }

    pub fn is_reading(&self) -> bool {
        self.request().is_some_and(|request| request.is_reading)
    }

    /// The group that would cover it, such as `@docs`.
    pub fn group(&self) -> Option<&Target> {
        self.request()?.group.as_ref()
    }

    /// Those that there is a choice between, with the narrowest first.
    pub fn scopes(&self) -> Vec<Scope> {
        let reading = (self.waiting.wanted.is_for_host() && self.request().is_some()).then_some(Scope::Reading);
        reading.into_iter().chain([Scope::Everything]).chain(self.group().map(|_| Scope::Group)).collect()
    }

    /// The narrowest that lets its request through.
    pub fn needed_scope(&self) -> Scope {
        if self.is_reading() && self.waiting.wanted.is_for_host() { Scope::Reading } else { Scope::Everything }
    }

    fn extent(&self, scope: Scope) -> Result<Extent> {
        let wanted = &self.waiting.wanted;
        match (scope, self.group()) {
            (Scope::Request, _) if let Some(request) = self.request().filter(|_| wanted.is_for_host()) => {
                request.extent().ok_or_else(|| hinted("its path is too long to show", "allow the host, or deny it"))
            }
            (Scope::Everything | Scope::Request, _) => Ok(Extent::AsAsked),
            (Scope::Reading, _) if self.scopes().contains(&scope) => Ok(Extent::ReadOnly),
            (Scope::Reading, _) if self.is_reading() || wanted.package.is_some() => Ok(Extent::AsAsked),
            (Scope::Reading, _) => Err(hinted(
                format!("what wants {wanted} is not known to be only reading"),
                "allow it without --read-only, or deny it",
            )),
            (Scope::Group, Some(group)) => Ok(Extent::Group(group.clone())),
            (Scope::Group, None) => Err(hinted(format!("no group covers {wanted}"), "allow it without --group")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Choice {
    /// Allow the connections that wait for it, or else the next one
    #[value(alias = "allow-once")]
    Once,
    /// Allow it for this sandbox
    #[value(alias = "allow")]
    Sandbox,
    /// Allow it for every sandbox of this project
    Project,
    /// Allow it for all sandboxes, for good
    #[value(alias = "global")]
    Always,
    /// Deny it for this sandbox, so that it does not ask again
    Deny,
    /// Take it off the list
    Dismiss,
}

/// The newest first; one that is wanted again keeps its place. Of a running sandbox, they may be a second old.
pub fn approvals(ctx: &Context<'_>, sandbox: &Sandbox) -> Result<Vec<Approval>> {
    let waiting = Summary::load(&sandbox.log_path())?.unwrap_or_default().waiting;
    if waiting.is_empty() {
        return Ok(Vec::new());
    }
    let (policy, _) = access::policy_of(ctx, sandbox)?;
    let spec = sandbox.spec()?;
    let project = ProjectRoot::of(&spec).filter(|_| takes_project_allows(&spec));
    let is_running = sandbox.is_running();
    let approval = |mut waiting: Waiting| {
        waiting.is_held &= is_running;
        let id = hex::encode(&digest(&SHA256, format!("{} {}", sandbox.name, waiting.wanted).as_bytes()).as_ref()[..8]);
        Approval { id, sandbox: sandbox.clone(), waiting, project: project.clone() }
    };
    Ok(waiting.into_iter().rev().filter(|waiting| waiting.is_open(&policy)).map(approval).collect())
}

/// `scope` counts only for a yes.
pub fn answer_approval(ctx: &Context<'_>, approval: &Approval, choice: Choice, scope: Scope) -> Result<()> {
    let sandbox = &approval.sandbox;
    let wanted = &approval.waiting.wanted;
    if choice == Choice::Once && !sandbox.is_running() {
        return Err(hinted(format!("{} is not running", sandbox.name), format!("sbx start {}", sandbox.name)));
    }
    let (decision, effect, extent) = match choice {
        Choice::Deny => (Decision::Deny, Effect::Deny, Extent::AsAsked),
        Choice::Dismiss => (Decision::Note, Effect::Deny, Extent::AsAsked),
        _ => (Decision::Allow, Effect::Allow, approval.extent(scope)?),
    };
    let no_project =
        || hinted(format!("no project's rules can allow anything for {}", sandbox.name), "answer `sandbox`");
    let file = match choice {
        Choice::Sandbox | Choice::Deny => Some(sandbox.policy_path()),
        Choice::Project => Some(approval.project.as_ref().ok_or_else(no_project)?.policy_path(&ctx.home)),
        Choice::Always => Some(ctx.home.policy()),
        Choice::Once | Choice::Dismiss => None,
    };
    let rule = (extent != Extent::AsAsked).then(|| wanted.entry(effect, &extent).to_string());
    let event = wanted.event("answer").decided(decision).with("answer", format!("{choice:?}").to_lowercase());
    // The record comes first, so that an interrupted command leaves no rule that the log cannot explain.
    ctx.store.note(&sandbox.name, event.with("rule", rule));
    if let Some(file) = file {
        wanted.rules(effect, &extent).merge_into(&file)?;
    }
    while sandbox.is_running() {
        let allow_once = choice == Choice::Once;
        let resolve = Call::ResolveApproval { wanted: wanted.clone(), allow_once, extent: extent.clone() };
        match block_on(call(sandbox, resolve)) {
            Err(error) if error.is::<Unreachable>() => std::thread::sleep(sbx_host::process::POLL),
            response => return response?.0.map(drop),
        }
    }
    let mut log = Summary::load(&sandbox.log_path())?.unwrap_or_default();
    log.waiting.retain(|row| row.wanted != *wanted);
    log.answered.push(Answered { subject: wanted.subject(), at: Timestamp::now() });
    log.save(&sandbox.log_path())
}
