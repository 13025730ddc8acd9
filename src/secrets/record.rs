//! One stored secret.

use crate::stored::StoredSecret;
use crate::{Binding, Budget, Grant, Scheme, Source, Value};
use anyhow::Result;
use sbx_base::time::Timestamp;
use sbx_net::{Method, PathGlob, Pattern};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// New each time that it is set, so nothing that was cached or counted for the old value carries over.
    pub id: String,
    pub value: Value,
    /// Absent for a built-in service.
    pub custom: Option<Custom>,
    pub methods: Vec<Method>,
    pub paths: Vec<PathGlob>,
    pub expires: Option<Timestamp>,
    pub max_requests: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Custom {
    pub env: String,
    pub placeholder: String,
    pub hosts: Vec<Pattern>,
    /// False if they follow from its name.
    pub were_hosts_given: bool,
    pub scheme: Option<Scheme>,
    pub query: Option<String>,
    /// More headers in which its hosts take a key.
    pub headers: Vec<String>,
    /// The file that it was imported from. Only sandboxes of that file's folder get it, and only in that file.
    pub file: Option<PathBuf>,
}

impl Custom {
    pub fn new(env: &str, hosts: Vec<Pattern>) -> Result<Self> {
        let placeholder = format!("sbx-cs-{}", sbx_base::random::hex::<12>()?);
        Ok(Self {
            env: env.into(),
            placeholder,
            hosts,
            were_hosts_given: true,
            scheme: None,
            query: None,
            headers: Vec::new(),
            file: None,
        })
    }

    pub fn grant(&self, name: &str, source: Source) -> Grant {
        let own_header = self
            .scheme
            .iter()
            .filter_map(|scheme| if let Scheme::Header(name, _) = scheme { Some(name.to_string()) } else { None });
        Grant {
            variables: Vec::from_iter(self.file.is_none().then(|| self.env.clone())),
            bindings: vec![Binding { add: self.scheme.clone(), ..Binding::to(self.hosts.clone()) }],
            headers: own_header.chain(self.headers.clone()).map(|name| name.replace('_', "-")).collect(),
            query: self.query.clone(),
            ..Grant::new(name, self.placeholder.clone(), source)
        }
    }
}

impl Record {
    pub fn new(value: Value) -> Result<Self> {
        let id = sbx_base::random::hex::<8>()?;
        Ok(Self { id, value, custom: None, methods: Vec::new(), paths: Vec::new(), expires: None, max_requests: None })
    }

    /// Gives `make` the source, and adds this record's limits to its grant. It is stored under `name` in `folder`.
    pub fn grant(&self, name: &str, folder: &Path, make: impl FnOnce(Source) -> Grant) -> Grant {
        let mut grant = make(match &self.value {
            Value::Stored(StoredSecret::File(secret)) => Source::Value(secret.clone()),
            value => Source::Stored {
                id: self.id.clone(),
                value: value.clone().into(),
                name: name.into(),
                folder: folder.into(),
            },
        });
        for binding in &mut grant.bindings {
            binding.methods = self.methods.clone();
            if !self.paths.is_empty() {
                binding.paths = self.paths.clone();
            }
        }
        Grant { expires: self.expires, budget: self.budget(folder), ..grant }
    }

    pub fn budget(&self, folder: &Path) -> Option<Budget> {
        self.max_requests.map(|requests| Budget::new(folder, &self.id, requests))
    }
}
