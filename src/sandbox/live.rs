//! A running sandbox's settings, read again whenever one of their files has changed.

use super::access::{self, Keys};
use super::{Sandbox, Spec};
use crate::home::Home;
use crate::proxy::Access;
use crate::registry::Registries;
use crate::secret;
use anyhow::Result;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Clone)]
pub struct Settings {
    pub spec: Arc<Spec>,
    pub access: Arc<Access>,
}

/// Enough of each file's status to tell that it was replaced or edited.
type Stamps = [Option<(u64, u64, i64, i64)>; 5];

struct Sources {
    home: Home,
    sandbox: Sandbox,
    registries: Registries,
}

struct State {
    keys: Keys,
    stamps: Stamps,
    settings: Settings,
}

pub struct Live {
    sources: Sources,
    state: Mutex<State>,
}

impl Sources {
    fn stamps(&self) -> Stamps {
        let Self { home, sandbox, .. } = self;
        let secrets = secret::Store::path;
        [home.policy(), secrets(&home.state), sandbox.spec_path(), sandbox.policy_path(), secrets(&sandbox.folder)]
            .map(|path| path.metadata().ok().map(|found| (found.ino(), found.len(), found.ctime(), found.ctime_nsec())))
    }

    fn read(&self, keys: &Keys) -> Result<Settings> {
        let spec = self.sandbox.spec()?;
        let access = Access {
            policy: access::policy(&self.home, Some((&self.sandbox, &spec)), &self.registries)?,
            broker: access::broker(&self.home, &self.sandbox, &spec, keys)?,
            redirects: spec.add_host.clone(),
            registries: self.registries.clone(),
        };
        Ok(Settings { spec: spec.into(), access: access.into() })
    }
}

impl Live {
    pub fn new(home: Home, sandbox: Sandbox, registries: Registries, keys: Keys) -> Result<Self> {
        let sources = Sources { home, sandbox, registries };
        let state = State { stamps: sources.stamps(), settings: sources.read(&keys)?, keys };
        Ok(Self { sources, state: Mutex::new(state) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A file that is broken, perhaps because it is half saved, leaves the last good settings in force.
    pub fn current(&self) -> Settings {
        let (mut state, stamps) = (self.state(), self.sources.stamps());
        if std::mem::replace(&mut state.stamps, stamps) != stamps
            && let Ok(settings) = self.sources.read(&state.keys)
        {
            state.settings = settings;
        }
        state.settings.clone()
    }

    /// Like `current`, but it takes more keys, and reports a broken file.
    pub fn refresh(&self, keys: Keys) -> Result<Settings> {
        let mut state = self.state();
        state.keys.extend(keys);
        state.settings = self.sources.read(&state.keys)?;
        Ok(state.settings.clone())
    }
}
