//! Gets a secret's value when a request needs it, and remembers it for a while.

use crate::oauth::Post;
use crate::{CommandEnv, Grant, Refusal, Secret, Source, Value};
use sbx_base::error::causes;
use sbx_base::sync::lock;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

/// However a request fares, the guest cannot have the user's command run, or their keychain ask, more often.
const MIN_REFETCH_INTERVAL: Duration = Duration::from_secs(5);

/// Times are by the wall clock, which runs on while a laptop sleeps.
struct Cached {
    value: Result<Secret, String>,
    fetched: SystemTime,
    lifetime: Duration,
    was_rejected: bool,
}

impl Cached {
    fn is_good(&self) -> bool {
        self.fetched
            .elapsed()
            .is_ok_and(|age| age < self.lifetime && !(self.was_rejected && age > MIN_REFETCH_INTERVAL))
    }
}

/// The values that were fetched, by the id of their record.
#[derive(Default)]
pub struct SecretCache(Mutex<HashMap<String, Arc<Mutex<Option<Cached>>>>>);

impl Grant {
    /// The same for all that are known to stand for one login. A command may print another value for each sandbox.
    pub fn identity(&self) -> Option<String> {
        match &self.source {
            _ if self.has_expired() => None,
            Source::Value(secret) => Some(sbx_base::hash::sha256(secret.reveal().as_bytes())),
            Source::Stored { id, value, .. } if !matches!(**value, Value::Command { .. }) => Some(id.clone()),
            _ => None,
        }
    }

    pub fn unavailable(&self, reason: impl std::fmt::Display) -> Refusal {
        let remedy =
            if self.source.is_missing() { format!("sbx secret set {}", self.name) } else { "sbx secret ls".into() };

        Refusal::Unavailable { reason: format!("the secret {} {reason}", self.label()), remedy }
    }
}

impl SecretCache {
    fn slot(&self, id: &str) -> Arc<Mutex<Option<Cached>>> {
        lock(&self.0).entry(id.into()).or_default().clone()
    }

    /// What [`Self::get`] would return, if that is a value and needs no waiting.
    pub fn get_now(&self, grant: &Grant) -> Option<Secret> {
        match &grant.source {
            _ if grant.has_expired() || grant.budget.is_some() => None,
            Source::Missing => None,
            Source::Value(secret) => Some(secret.clone()),
            Source::Stored { id, .. } => {
                // It stays locked, so that `reject` never takes this for a fetch.
                let slots = lock(&self.0);
                let cached = slots.get(id)?.try_lock().ok()?;
                cached.as_ref().filter(|cached| cached.is_good())?.value.as_ref().ok().cloned()
            }
        }
    }

    /// For one request, which is counted against its budget.
    pub fn get(&self, grant: &Grant, env: &CommandEnv, post: Post<'_>) -> Result<Secret, Refusal> {
        if grant.has_expired() {
            return Err(grant.unavailable("has expired"));
        }
        let secret = self.fetch(grant, env, post).map_err(|cause| grant.unavailable(cause))?;
        let Some(budget) = &grant.budget else { return Ok(secret) };
        match budget.spend() {
            Ok(true) => Ok(secret),
            Ok(false) => {
                let requests = sbx_base::text::count(budget.requests as usize, "request");
                Err(grant.unavailable(format!("has had its {requests}")))
            }
            Err(error) => {
                tracing::warn!(secret = grant.label(), error = causes(&error), "cannot count a secret's requests");
                Err(grant.unavailable("has a budget that cannot be counted"))
            }
        }
    }

    fn fetch(&self, grant: &Grant, env: &CommandEnv, post: Post<'_>) -> Result<Secret, String> {
        let (id, value, name, folder) = match &grant.source {
            Source::Missing => return Err("is not set on the host".into()),
            Source::Value(secret) => return Ok(secret.clone()),
            Source::Stored { id, value, name, folder } => (id, &**value, name, folder),
        };
        let slot = self.slot(id);
        let mut cached = lock(&slot);
        if let Some(good) = cached.as_ref().filter(|cached| cached.is_good()) {
            return good.value.clone();
        }
        let rejected =
            cached.as_ref().filter(|cached| cached.was_rejected).and_then(|cached| cached.value.as_ref().ok());
        let fetched = match value {
            Value::Stored(stored) => stored.read().map(|secret| (secret, Duration::MAX)),
            Value::Command { line, refresh } => env.run(line).map(|secret| (secret, refresh.0)),
            Value::Oauth(_) => crate::oauth::access_token(folder, name, rejected, post),
        };
        if fetched.is_err() {
            // The error may quote a URL or a program's output. The refusal has it.
            tracing::warn!(secret = grant.label(), source = value.place(), "cannot fetch a secret");
        }
        let lifetime = fetched.as_ref().map_or(MIN_REFETCH_INTERVAL, |(_, lifetime)| *lifetime);
        let value = fetched.map(|(secret, _)| secret).map_err(|error| format!("cannot be had: {}", causes(&error)));
        *cached = Some(Cached { value: value.clone(), fetched: SystemTime::now(), lifetime, was_rejected: false });
        value
    }

    /// The server responded with 401 to `used`, so it is worth asking again.
    pub fn reject(&self, grant: &Grant, used: &Secret) {
        if let Source::Stored { id, .. } = &grant.source
            && let Some(slot) = lock(&self.0).get(id)
            && let Ok(Some(cached)) = slot.try_lock().as_deref_mut()
        {
            cached.was_rejected |= cached.value.as_ref() == Ok(used);
        }
    }
}
