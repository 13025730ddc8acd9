//! Asks the registries where their files are, for a client with a lock file, which goes straight there and asks no index.

use super::egress::Egress;
use super::request::{RegistryRequest, file_at};
use super::state::Gateway;
use crate::formats::url_path::Resource;
use crate::registries::seen_from_guest;
use crate::{Ecosystem, PackageName, PackageRules};
use hyper::HeaderMap;
use sbx_base::sync::lock;
use sbx_net::Destination;
use std::sync::Arc;
use std::time::Duration;
use url::Url;

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

impl Gateway {
    /// For a download that no rule allows. A registry may then have granted it.
    pub async fn discover_download(self: &Arc<Self>, egress: &Arc<dyn Egress>, url: &Url) {
        let is_crate = url.path().ends_with("/download") || url.path().ends_with(".crate");
        let ecosystem = if is_crate { Ecosystem::Cargo } else { Ecosystem::Pypi };
        let Some(Resource::File(package) | Resource::Metadata(package)) = file_at(ecosystem, url) else { return };
        self.ask_registries(egress, &package.name).await;
    }

    /// For a host that a rule allows whole, and that would be tunnelled. The registries are asked only if rules are at stake.
    pub async fn is_file_host(self: &Arc<Self>, egress: &Arc<dyn Egress>, destination: &Destination) -> bool {
        let settings = egress.settings();
        self.file_hosts_loaded.get_or_init(async || self.load_file_hosts(&settings)).await;
        if *settings.rules != PackageRules::default() || settings.has_org_policy {
            self.file_hosts_probed.get_or_init(|| self.probe(egress)).await;
        }
        lock(&self.file_hosts).iter().any(|(to, _)| to == destination)
    }

    async fn probe(self: &Arc<Self>, egress: &Arc<dyn Egress>) {
        for name in ["pypi:pip", "cargo:cargo"].into_iter().flat_map(str::parse::<PackageName>) {
            let is_known = lock(&self.file_hosts).iter().any(|(_, known)| *known == name.ecosystem);
            if !is_known && tokio::time::timeout(PROBE_TIMEOUT, self.ask_registries(egress, &name)).await.is_err() {
                tracing::warn!("the {} registry did not say in time where it keeps its files", name.ecosystem);
            }
        }
    }

    /// Has the registries that the guest may ask say where the files of `name` are, which grants those.
    async fn ask_registries(self: &Arc<Self>, egress: &Arc<dyn Egress>, name: &PackageName) {
        let ecosystem = name.ecosystem;
        let headers = HeaderMap::new();
        for root in egress.settings().registries.of(ecosystem.group()).iter().map(seen_from_guest) {
            let (Ok(url), Some(destination)) = (root.join("config.json"), Destination::of_url(&root)) else { continue };
            let request = RegistryRequest {
                gateway: self,
                egress,
                ecosystem,
                url,
                destination: &destination,
                root: Some(root.clone()),
                headers: &headers,
            };
            let failure = match ecosystem {
                Ecosystem::Cargo => request.serve_cargo_config().await.err(),
                _ => request.look_up(&root, name).await.err(),
            };
            if let Some(failure) = failure {
                failure.log_lookup(&root);
            }
        }
    }
}
