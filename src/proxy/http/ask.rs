//! Puts a request that no rule allows to the user, and holds it until their answer.

use super::exchange::Exchange;
use crate::approval::{ApprovalRequest, Attempt, Outcome};
use crate::failure::{Failure, Subject};
use sbx_policy::{Denial, Permit};

/// Decides again after each answer. Nothing is looked up or sent meanwhile.
pub async fn ask(exchange: &mut Exchange<'_>) -> Result<Permit, Denial> {
    let session = exchange.session;
    let mut asked = Vec::<ApprovalRequest>::new();
    let mut is_declined = false;
    if let Some(wanted) = ApprovalRequest::request(&exchange.request) {
        session.take_approval(&wanted);
    }
    loop {
        exchange.access = session.snapshot();
        let denial = match session.proxy.decide_request(&exchange.access, &exchange.request) {
            Ok(permit) => return Ok(permit),
            Err(denial) => denial,
        };
        let subject = Subject { destination: &session.destination, request: Some(&exchange.request) };
        let failure = Failure::Denied(denial.clone());
        let wanted = failure.approvable(subject).filter(|wanted| !is_declined && !asked.contains(wanted));
        let Some(wanted) = wanted.filter(|_| !session.proxy.is_noise(subject)) else { return Err(denial) };
        exchange.was_asked_about = true;
        let attempt = Attempt::of(&exchange.request);
        let Some(wait) = session.ask(&exchange.access, &wanted, attempt.clone()) else { return Err(denial) };

        let abandoned = OnAbandon(Some(|| session.proxy.record_refusal(subject, &failure)));
        let outcome = wait.end().await;
        abandoned.cancel();
        match outcome {
            Outcome::AllowedOnce(extent) => session.approve_once(&wanted, &extent),
            Outcome::Answered => session.take_approval(&wanted),
            Outcome::Unanswered => {}
        }
        // If it waited behind another request, a yes to reading that one says nothing of this one.
        is_declined = *wait.shown() == attempt;
        asked.push(wanted);
    }
}

/// Runs if the client gives up, which drops the request's future.
struct OnAbandon<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> OnAbandon<F> {
    fn cancel(mut self) {
        self.0 = None;
    }
}

impl<F: FnOnce()> Drop for OnAbandon<F> {
    fn drop(&mut self) {
        if let Some(action) = self.0.take() {
            action();
        }
    }
}
