//! Turns a `.env` file into stored secrets, and a copy for guests that has none of them.

use super::dotenv::{self, HEADING, Sort};
use super::{Custom, Record, Secret, Service, Shelf, Store};
use crate::policy::Pattern;
use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::path::Path;

/// What became of a variable.
#[derive(Debug, PartialEq)]
pub enum Fate {
    Copied,
    Brokered(Vec<Pattern>),
    /// The guest gets a placeholder that nothing is swapped for.
    Withheld,
}

fn custom_for(name: &str, hosts: Option<&Vec<Pattern>>) -> Result<Custom> {
    let service = Service::all().iter().find(|service| service.key_variables().any(|known| known == name));
    let mut custom = Custom::new(name, hosts.or(service.map(|service| &service.hosts)).cloned().unwrap_or_default())?;
    if let Some(service) = service {
        (custom.headers, custom.query) = (service.headers.clone(), service.query.clone());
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

    /// Replaces an earlier import of `file`, whose placeholders and hosts carry over. `hosts` are by variable.
    pub fn import(
        &mut self,
        file: &Path,
        variables: &[(String, String)],
        hosts: &BTreeMap<String, Vec<Pattern>>,
        shelf: &Shelf,
    ) -> Result<Vec<Fate>> {
        let (earlier, mut copy, mut fates) = (self.take_imported(file), format!("{HEADING}\n"), Vec::new());
        let moved = Vec::from_iter(Service::all().iter().filter(|service| {
            variables.iter().any(|(name, value)| service.is_route_variable(name) && !value.is_empty())
        }));
        for (name, value) in variables {
            let (old, named) = (earlier.get(name), hosts.get(name));
            let mut custom =
                Custom { file: Some(file.into()), ..custom_for(name, named.or(old.map(|old| &old.hosts)))? };
            custom.placeholder = old.map_or(custom.placeholder, |old| old.placeholder.clone());
            // The key of a gateway is not for the service's usual host.
            if let Some(service) =
                moved.iter().find(|service| named.is_none() && service.key_variables().any(|known| known == name))
            {
                let exported = service.exported(&|wanted| {
                    variables.iter().rfind(|(name, _)| name == wanted).map(|(_, value)| value.clone())
                })?;
                custom.hosts = service.hosts_on(&exported.route);
            }
            let (shown, fate) = match dotenv::sort(name, value, &custom.placeholder) {
                Sort::Harmless if (named.is_none() && old.is_none()) || value.is_empty() => {
                    (value.clone(), Fate::Copied)
                }
                Sort::Login(address) => (address, Fate::Withheld),
                _ if custom.hosts.is_empty() => (custom.placeholder, Fate::Withheld),
                _ => {
                    let (stored_as, secret) = (
                        format!("{name}@{}", file.display()),
                        Secret::new(value).with_context(|| format!("cannot use {name}"))?,
                    );
                    let outcome = (custom.placeholder.clone(), Fate::Brokered(custom.hosts.clone()));
                    self.secrets.insert(
                        stored_as.clone(),
                        Record { custom: Some(custom), ..Record::new(shelf.put(&stored_as, secret)?)? },
                    );
                    outcome
                }
            };
            copy += &dotenv::line(name, &shown);
            fates.push(fate);
        }
        self.stand_ins.insert(file.into(), copy);
        Ok(fates)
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
        .map(|(name, value)| (name.to_owned(), value.to_owned()));
        let (mut store, file, shelf) = (Store::default(), Path::new("/p/.env"), Shelf::choose(false));
        let to = |host: &str| vec![host.parse().unwrap()];
        let fates = store.import(file, &variables, &[("MINE".into(), to("mine.test"))].into(), &shelf).unwrap();
        let brokered = ["gateway.test:443", "api.stripe.com", "mine.test"].map(|host| Fate::Brokered(to(host)));
        assert_eq!(
            fates,
            Vec::from_iter(
                [Fate::Copied, Fate::Copied].into_iter().chain(brokered).chain([Fate::Withheld, Fate::Withheld])
            )
        );
        let copy = store.stand_ins[file].clone();
        assert!(copy.contains("\nPORT=3000\n") && copy.contains("@db.test/app") && !copy.contains("hush"), "{copy}");

        assert_eq!(store.import(file, &variables, &BTreeMap::new(), &shelf).unwrap(), fates);
        assert!(store.stand_ins[file].lines().take(6).eq(copy.lines().take(6)));
        assert!(store.remove_import(file) && store.secrets.is_empty());
    }
}
