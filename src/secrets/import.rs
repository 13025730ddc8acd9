//! Turns a `.env` file into stored secrets, and a copy for guests that has none of them.

use crate::{Custom, Record, Secret, SecretBackend, Service, Store};
use anyhow::{Context, Result};
use sbx_net::Pattern;
use sbx_secret_scan::variable::{self, Sensitivity};
use std::collections::BTreeMap;
use std::path::Path;

/// The first line of a guest's copy.
pub const HEADING: &str =
    "# Written by sbx. Its keys are placeholders, and the real ones are added outside the sandbox.";

/// What became of an environment variable.
#[derive(Debug, PartialEq)]
pub enum ImportResult {
    Copied,
    Brokered(Vec<Pattern>),
    /// The guest gets a placeholder that nothing is swapped for.
    Withheld,
}

/// One assignment in the file.
pub struct Variable {
    pub name: String,
    pub value: String,
    /// The value with its quotes, which decide what a reader expands.
    pub written: String,
    /// The user has said that the guest may have it.
    pub is_shown: bool,
}

/// `given` are the hosts that the user named. Otherwise a service's key goes where the file says that service is.
fn custom_for(name: &str, given: Option<&Vec<Pattern>>, all: &[Variable]) -> Result<Custom> {
    let mut custom =
        Custom { were_hosts_given: given.is_some(), ..Custom::new(name, given.cloned().unwrap_or_default())? };
    if let Some(service) = Service::all().iter().find(|service| service.key_variables().any(|known| known == name)) {
        (custom.headers, custom.query) = (service.headers.clone(), service.query.clone());
        if given.is_none() {
            let route = |wanted: &str| {
                all.iter().rfind(|it| it.name == wanted && service.is_route_variable(wanted)).map(|it| it.value.clone())
            };
            custom.hosts = service.hosts_on(&service.exported(&route)?.route);
        }
    }
    Ok(custom)
}

impl Store {
    fn take_imported(&mut self, file: &Path) -> BTreeMap<String, Custom> {
        let taken = self.secrets.extract_if(.., |_, record| {
            record.custom.as_ref().is_some_and(|custom| custom.file.as_deref() == Some(file))
        });
        taken.filter_map(|(_, record)| record.custom).map(|custom| (custom.env.clone(), custom)).collect()
    }

    /// False if it was never imported.
    pub fn remove_import(&mut self, file: &Path) -> bool {
        self.take_imported(file);
        self.stand_ins.remove(file).is_some()
    }

    /// Replaces an earlier import of `file`, whose placeholders and given hosts carry over. `hosts` are by variable.
    pub fn import(
        &mut self,
        file: &Path,
        variables: &[Variable],
        hosts: &BTreeMap<String, Vec<Pattern>>,
        backend: &SecretBackend,
    ) -> Result<Vec<ImportResult>> {
        let earlier = self.take_imported(file);
        let mut copy = format!("{HEADING}\n");
        let mut results = Vec::new();
        let mut keys = BTreeMap::new();
        for Variable { name, value, written, is_shown } in variables {
            let old = earlier.get(name);
            let given = hosts.get(name).or(old.filter(|old| old.were_hosts_given).map(|old| &old.hosts));
            let mut custom = Custom { file: Some(file.into()), ..custom_for(name, given, variables)? };
            custom.placeholder = old.map_or(custom.placeholder, |old| old.placeholder.clone());
            let (shown, result) = match variable::classify(name, value, &custom.placeholder) {
                _ if *is_shown => (written.clone(), ImportResult::Copied),
                Sensitivity::Harmless if given.is_none() || value.is_empty() => (written.clone(), ImportResult::Copied),
                Sensitivity::Login(url) => (format!("\"{url}\""), ImportResult::Withheld),
                _ if custom.hosts.is_empty() => (custom.placeholder, ImportResult::Withheld),
                _ => {
                    let outcome = (custom.placeholder.clone(), ImportResult::Brokered(custom.hosts.clone()));
                    keys.insert(
                        format!("{name}@{}", file.display()),
                        (Secret::new(value).with_context(|| format!("cannot use {name}"))?, custom),
                    );
                    outcome
                }
            };
            if result == ImportResult::Withheld {
                copy +=
                    &format!("# Not so for {name}: nothing replaces its placeholder. Ask the user if you need it.\n");
            }
            copy += &format!("{name}={shown}\n");
            results.push(result);
        }
        // Only now, so that a bad value leaves no other behind in the keychain.
        for (name, (secret, custom)) in keys {
            let record = Record { custom: Some(custom), ..Record::new(backend.put(&name, secret)?)? };
            self.secrets.insert(name, record);
        }
        self.stand_ins.insert(file.into(), copy);
        Ok(results)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copy_has_no_key_and_each_key_goes_to_its_own_hosts() {
        let variables = [
            ("PORT", "3000"),
            ("OPENAI_BASE_URL", "https://gateway.test/v1"),
            ("OPENAI_API_KEY", "hush-1"),
            ("STRIPE_SECRET_KEY", "hush-2"),
            ("MINE", "hush-3"),
            ("JWT_SECRET", "hush-4"),
            ("DATABASE_URL", "postgres://me:hush-5@db.test/app"),
        ]
        .map(|(name, value)| Variable {
            name: name.into(),
            value: value.into(),
            written: value.into(),
            is_shown: false,
        });
        let mut store = Store::default();
        let file = Path::new("/p/.env");
        let backend = SecretBackend::choose(false);
        let to = |host: &str| vec![host.parse().unwrap()];
        let results = store.import(file, &variables, &[("MINE".into(), to("mine.test"))].into(), &backend).unwrap();
        let brokered = ["gateway.test:443", "api.stripe.com", "mine.test"].map(|host| ImportResult::Brokered(to(host)));
        assert_eq!(
            results,
            Vec::from_iter(
                [ImportResult::Copied, ImportResult::Copied]
                    .into_iter()
                    .chain(brokered)
                    .chain([ImportResult::Withheld, ImportResult::Withheld])
            )
        );
        let copy = store.stand_ins[file].clone();
        assert!(copy.contains("\nPORT=3000\n") && copy.contains("@db.test/app") && !copy.contains("hush"), "{copy}");

        assert!(copy.contains("# Not so for JWT_SECRET") && !copy.contains("# Not so for MINE"), "{copy}");

        assert_eq!(store.import(file, &variables, &BTreeMap::new(), &backend).unwrap(), results);
        assert!(store.stand_ins[file].lines().take(6).eq(copy.lines().take(6)));
        let without_gateway = store.import(file, &variables[2..], &BTreeMap::new(), &backend).unwrap();
        assert_eq!(
            (&without_gateway[0], &without_gateway[2]),
            (&ImportResult::Brokered(to("api.openai.com")), &results[4])
        );
        assert!(store.remove_import(file) && store.secrets.is_empty());
    }
}
