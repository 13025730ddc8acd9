//! The package gateway: requests to npm, PyPI, cargo and apt are decided by package, served from the cache, and audited.
//!
//! The proxy calls [`Gateway::serve`] for each request that the network policy allows, and lends it an [`Egress`].

mod apt_index;
mod apt_lists;
mod authorize;
mod discover;
mod download;
mod egress;
mod expected_digest;
mod fetch;
mod file;
mod file_hosts;
mod listing;
mod pypi_json;
mod refusal;
mod release_index;
mod request;
mod state;

pub use egress::{Approval, Egress, Failure, Fetched, Settings};
pub use state::{Gateway, IsLocked};

use crate::formats::url_path::{self, Resource};
use crate::formats::{pypi, pypi_api};
use crate::registries::seen_from_guest;
use crate::{Ecosystem, Group, Registries};
use hyper::http::request::Parts;
use hyper::{Method, Response, header};
use request::{NotServed, RegistryRequest, canonical, file_at, segments};
use sbx_base::sync::lock;
use sbx_net::body::{Body, header_text};
use sbx_net::{Destination, RequestPath};
use std::sync::Arc;
use url::Url;

/// What a URL means to the gateway.
struct Recognised {
    ecosystem: Ecosystem,
    root: Option<Url>,
    /// Absent for a page of a registry's that the gateway does not know.
    resource: Option<Resource>,
}

/// Whether the gateway must read the requests to it.
pub fn is_registry(registries: &Registries, destination: &Destination) -> bool {
    let mut roots = Group::all().filter(|group| Ecosystem::of(*group).is_some()).flat_map(|group| registries.of(group));
    roots.any(|root| destination.is_of_host_url(&root))
}

/// Whether it is what a client asks a registry in order to install. Any other page might print the login that it gets.
pub fn is_for_package(registries: &Registries, destination: &Destination, path: &str) -> bool {
    registries.serving(destination, path).is_some_and(|(group, root)| {
        let path = RequestPath::new(path);
        let below = path.below(root.path()).unwrap_or_default();
        url_path::is_for_package(group, &Vec::from_iter(below.iter().map(String::as_str)))
    })
}

fn recognise_at_pypi_api(registries: &Registries, destination: &Destination, url: &Url) -> Option<Recognised> {
    let mut indexes = registries.pypi.iter().chain(&registries.pypi_extra);
    indexes.find_map(|index| {
        let api = pypi_api::root(index).filter(|api| destination.is_of_host_url(api))?;
        let path = segments(url, api.path());
        let resource = url_path::within_pypi_api(&Vec::from_iter(path.iter().map(String::as_str)))?;
        Some(Recognised { ecosystem: Ecosystem::Pypi, root: Some(seen_from_guest(index)), resource: Some(resource) })
    })
}

impl Gateway {
    /// `None` if the request, which the network policy allows, is to be sent as it is.
    pub async fn serve(
        self: &Arc<Self>,
        egress: &Arc<dyn Egress>,
        destination: &Destination,
        url: Url,
        head: &Parts,
    ) -> Result<Option<Response<Body>>, Failure> {
        let Some(Recognised { ecosystem, root, resource }) =
            self.recognise(egress.settings().registries, destination, &url)
        else {
            return Ok(None);
        };
        let request =
            RegistryRequest { gateway: self, egress, ecosystem, url, destination, root, headers: &head.headers };
        let is_online = !request.rules().is_offline();
        let is_get = head.method == Method::GET;
        let takes_only_json =
            ecosystem == Ecosystem::Pypi && pypi::takes_only_json(header_text(&head.headers, header::ACCEPT));
        let served = match &resource {
            _ if is_online && !is_get => return Ok(None),
            None if is_online => return Ok(None),
            Some(Resource::About(name)) if is_online => match request.authorize(name, None).await {
                Ok(()) => return Ok(None),
                Err(error) => Err(error),
            },
            Some(Resource::Manifest(name)) if is_get => request.serve_manifest(name).await,
            Some(Resource::ReleasePage(package)) if is_get => request.serve_release_page(package).await,
            Some(Resource::Listing(name)) if is_get && takes_only_json => request.serve_json_listing(name).await,
            Some(Resource::Listing(name)) if is_get => request.serve_listing(name).await,
            Some(Resource::Index(_)) if is_get && ecosystem == Ecosystem::Cargo => request.serve_cargo_config().await,
            Some(file @ (Resource::File(_) | Resource::Metadata(_) | Resource::Index(_)))
                if is_get || head.method == Method::HEAD =>
            {
                request.serve_file(file, &head.method).await
            }
            _ => Err(NotServed::Offline),
        };
        served.or_else(|error| request.refuse(resource.as_ref(), error)).map(Some)
    }

    fn recognise(&self, registries: &Registries, destination: &Destination, url: &Url) -> Option<Recognised> {
        if let Some(known) =
            self.recognise_opaque_file(url).or_else(|| recognise_at_pypi_api(registries, destination, url))
        {
            return Some(known);
        }
        let at_registry = registries.serving(destination, url.path()).and_then(|(group, root)| {
            let ecosystem = Ecosystem::of(group)?;
            let path = segments(url, root.path());
            let resource = url_path::within(ecosystem, &Vec::from_iter(path.iter().map(String::as_str)));
            Some(Recognised { ecosystem, root: Some(seen_from_guest(&root)), resource })
        });
        match at_registry {
            Some(Recognised { resource: Some(_), .. }) => at_registry,
            _ => self.recognise_at_file_host(destination, url).or(at_registry),
        }
    }

    fn recognise_opaque_file(&self, url: &Url) -> Option<Recognised> {
        let url = canonical(url);
        let described = url.strip_suffix(".metadata");
        let (package, root) = lock(&self.opaque_files).get(described.unwrap_or(&url)).cloned()?;
        let ecosystem = package.name.ecosystem;
        let resource = if described.is_some() { Resource::Metadata(package) } else { Resource::File(package) };
        Some(Recognised { ecosystem, root: Some(root), resource: Some(resource) })
    }

    fn recognise_at_file_host(&self, destination: &Destination, url: &Url) -> Option<Recognised> {
        let hosts = lock(&self.file_hosts);
        hosts.iter().filter(|(host, _)| host == destination).find_map(|&(_, ecosystem)| {
            Some(Recognised { ecosystem, root: None, resource: Some(file_at(ecosystem, url)?) })
        })
    }
}
