//! Chooses a package's dependencies.

use crate::Index;
use anyhow::{Context, Result};
use rattler_conda_types::{GenericVirtualPackage, MatchSpec, ParseStrictness, RepoDataRecord};
use rattler_solve::{ChannelPriority, SolverImpl, SolverTask, resolvo};
use std::collections::HashSet;
use std::time::Duration;
use url::Url;

const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Query<'a> {
    /// As conda writes them, such as `nodejs ==22.3.0`.
    pub specs: &'a [String],
    /// Dependencies that the guest has by other means, such as a C compiler. `*` stands for any text.
    pub provided: &'a [String],
    /// The guest's.
    pub glibc: &'a str,
}

#[derive(Debug)]
pub struct Package {
    pub name: String,
    pub version: String,
    pub url: Url,
    pub size: u64,
    pub(crate) sha256: String,
    /// Its files are for whichever Python is installed with it.
    pub(crate) is_noarch_python: bool,
}

fn name_in(spec: &str) -> &str {
    spec.split(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c)).next().unwrap_or_default()
}

impl Index {
    /// Every record that the query could lead to.
    fn candidates(&self, query: &Query<'_>) -> Vec<RepoDataRecord> {
        let is_provided = |spec: &str| query.provided.iter().any(|glob| sbx_base::text::fits_glob(glob, name_in(spec)));
        let mut waiting = Vec::from_iter(query.specs.iter().map(|spec| name_in(spec).to_owned()));
        let mut seen = HashSet::<String>::from_iter(waiting.clone());
        let mut all = Vec::new();
        while let Some(name) = waiting.pop() {
            for mut record in self.records(&name) {
                record.package_record.depends.retain(|spec| !is_provided(spec));
                for name in record.package_record.depends.iter().map(|spec| name_in(spec)) {
                    if !seen.contains(name) {
                        seen.insert(name.into());
                        waiting.push(name.into());
                    }
                }
                all.push(record);
            }
        }
        all
    }

    /// The newest packages that fit together.
    pub fn solve(&self, query: &Query<'_>) -> Result<Vec<Package>> {
        let candidates = self.candidates(query);
        let system = |(name, version): (&str, &str)| {
            anyhow::Ok(GenericVirtualPackage {
                name: name.parse()?,
                version: version.parse()?,
                build_string: "0".parse()?,
            })
        };
        let systems = [("__unix", "0"), ("__linux", "6"), ("__glibc", query.glibc)];
        let specs = query.specs.iter().map(|spec| MatchSpec::from_str(spec, ParseStrictness::Lenient));
        let task = SolverTask {
            specs: specs.collect::<Result<_, _>>()?,
            virtual_packages: systems.into_iter().map(system).collect::<Result<_>>()?,
            channel_priority: ChannelPriority::Disabled,
            timeout: Some(TIMEOUT),
            ..SolverTask::from_iter([&candidates])
        };
        let package = |RepoDataRecord { package_record: record, url, .. }: RepoDataRecord| {
            anyhow::Ok(Package {
                name: record.name.as_normalized().into(),
                version: record.version.to_string(),
                size: record.size.with_context(|| format!("the index has no size for {url}"))?,
                sha256: record.sha256.map(hex::encode).unwrap_or_default(),
                is_noarch_python: record.noarch.is_python(),
                url,
            })
        };
        resolvo::Solver.solve(task)?.records.into_iter().map(package).collect()
    }
}
