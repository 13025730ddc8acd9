//! Decides between a brokered key and the agent's own login.

use super::env::Variables;
use super::spec::AuthState;
use super::{Environment, Sandbox, Spec};
use crate::error::hinted;
use crate::kit::{Auth, Credentials, Kit};
use crate::secret::{self, Service};
use anyhow::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// The agent is not run yet, so its credential can come later.
    Create,
    RunUnattended,
    RunOnTerminal,
}

#[derive(Clone, Copy, Default)]
struct Found {
    key: bool,
    token: bool,
}

/// `None` if the agent would have nothing to work with.
fn choose(asked: Option<Auth>, earlier: Option<AuthState>, found: Found, purpose: Purpose) -> Option<AuthState> {
    let chosen = asked.or(earlier.filter(|earlier| earlier.chosen).map(|earlier| earlier.mode));
    let mode = chosen.unwrap_or(if found.key { Auth::Key } else { Auth::Login });
    let can_log_in = mode == Auth::Login && purpose == Purpose::RunOnTerminal;
    let may_be_logged_in = can_log_in || earlier.is_some_and(|earlier| earlier.may_be_logged_in);
    let can_work = match mode {
        Auth::Key => found.key,
        Auth::Login => found.token || may_be_logged_in || chosen.is_some(),
    };
    (can_work || purpose == Purpose::Create).then_some(AuthState { mode, chosen: chosen.is_some(), may_be_logged_in })
}

/// The login tokens in this process's environment that the sandbox's agent can use.
pub fn exported_tokens(spec: &Spec) -> Result<Variables> {
    let credentials = Kit::find(&spec.agent)?.auth.filter(|_| spec.auth_mode() == Some(Auth::Login));
    Ok(credentials.as_ref().map(exported).unwrap_or_default())
}

fn exported(credentials: &Credentials) -> Variables {
    let value = |name: &String| Some((name.clone(), std::env::var(name).ok()?.trim().to_owned()));
    credentials.login.token_env.iter().filter_map(value).filter(|(_, token)| !token.is_empty()).collect()
}

impl Environment<'_> {
    /// Sets `spec.auth`, and moves login tokens out of `spec.env` so that they are not stored. Returns them.
    pub(super) fn settle_auth(
        &self,
        spec: &mut Spec,
        existing: Option<&Sandbox>,
        asked: Option<Auth>,
        purpose: Purpose,
    ) -> Result<Variables> {
        let credentials = Kit::find(&spec.agent)?.auth;
        for other in Service::all()?.iter().filter(|service| {
            spec.env.contains_key(&service.env) && credentials.as_ref().is_none_or(|own| own.service != service.name)
        }) {
            self.progress.notice(&format!(
                "{} goes into the guest as it is; to keep a key on the host, leave it out and use `sbx secret set {}`",
                other.env, other.name
            ));
        }
        let Some(credentials) = credentials else { return Ok(Variables::new()) };
        let service = Service::find(&credentials.service)?;
        let mut tokens = exported(&credentials);
        tokens.extend(credentials.login.token_env.iter().filter_map(|name| spec.env.remove_entry(name)));

        // A running supervisor still has the key that it was given.
        let mut key = spec.auth_mode() == Some(Auth::Key) && existing.is_some_and(Sandbox::is_running);
        for folder in existing.iter().map(|sandbox| &sandbox.folder).chain([&self.home.state]) {
            key |= secret::Store::open(folder)?.secrets.contains_key(&service.name);
        }
        key = key || (asked != Some(Auth::Login) && service.exported_key()?.is_some());
        let auth = choose(asked, spec.auth, Found { key, token: !tokens.is_empty() }, purpose).ok_or_else(|| {
            let hint = format!(
                "export {}=..., or store one with `sbx secret set {}`; with a subscription, run sbx on a terminal and log in",
                service.env, service.name
            );
            hinted(format!("no API key for {}", spec.agent), hint)
        })?;
        spec.auth = Some(auth);

        if !(auth.mode == Auth::Login && auth.chosen)
            && let Some(passed) = spec.env.remove(&service.env)
        {
            if std::env::var(&service.env).ok() != Some(passed) {
                let hint = format!("export it or use `sbx secret set {}`, so that it stays on the host", service.name);
                return Err(hinted(format!("{} would put the key inside the guest", service.env), hint));
            }
            self.progress.notice(&format!("{} stays on the host: the guest gets a placeholder", service.env));
        }
        if auth.mode == Auth::Key {
            return Ok(Variables::new());
        }
        let how = if tokens.is_empty() { format!("; to log in, {}", credentials.login.how) } else { String::new() };
        self.progress.notice(&format!("{} uses its own login, so the token lives in the guest{how}", spec.agent));
        Ok(tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Purpose::*;

    const KEY: Found = Found { key: true, token: true };
    const TOKEN: Found = Found { key: false, token: true };
    const NOTHING: Found = Found { key: false, token: false };

    fn mode(asked: Option<Auth>, earlier: Option<AuthState>, found: Found, purpose: Purpose) -> Option<Auth> {
        choose(asked, earlier, found, purpose).map(|auth| auth.mode)
    }

    #[test]
    fn a_key_comes_first_and_a_login_needs_a_token_or_a_terminal() {
        assert_eq!(mode(None, None, KEY, RunUnattended), Some(Auth::Key));
        assert_eq!(mode(None, None, TOKEN, RunUnattended), Some(Auth::Login));
        assert_eq!(mode(None, None, NOTHING, RunOnTerminal), Some(Auth::Login));
        assert_eq!(mode(None, None, NOTHING, RunUnattended), None);
        assert_eq!(mode(Some(Auth::Key), None, TOKEN, RunOnTerminal), None);
    }

    #[test]
    fn a_sandbox_remembers_a_choice_and_a_login() {
        assert_eq!(mode(None, choose(Some(Auth::Login), None, KEY, Create), KEY, RunUnattended), Some(Auth::Login));
        assert_eq!(mode(None, choose(None, None, NOTHING, RunOnTerminal), NOTHING, RunUnattended), Some(Auth::Login));
        assert_eq!(mode(None, choose(None, None, NOTHING, Create), NOTHING, RunUnattended), None);
        assert_eq!(mode(None, choose(None, None, NOTHING, Create), KEY, RunUnattended), Some(Auth::Key));
    }
}
