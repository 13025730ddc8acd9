//! A request for a package's file, or for an index: it is authorized, and looked up in its listing, before it is downloaded.

use super::download::Expected;
use super::request::{NotServed, RegistryRequest};
use crate::Package;
use crate::formats::listing::Release;
use crate::formats::url_path::Resource;
use hyper::{Method, Response};
use sbx_base::time::Timestamp;
use sbx_net::body::Body;

impl RegistryRequest<'_> {
    /// `method` is GET or HEAD.
    pub async fn serve_file(&self, resource: &Resource, method: &Method) -> Result<Response<Body>, NotServed> {
        let mut expected = Expected { is_head: method == Method::HEAD, ..Expected::default() };
        match resource {
            Resource::File(package) | Resource::Metadata(package) => {
                let (package, release) = self.admit_release(package).await?;
                expected.is_audited = matches!(resource, Resource::File(_));
                expected.digest = if expected.is_audited { release.digest } else { release.metadata };
                expected.published = release.published;
                expected.package = Some(package);
            }
            Resource::Index(digest) => {
                self.note_suite();
                expected.digest = digest.clone();
            }
            Resource::Listing(_) | Resource::Manifest(_) | Resource::About(_) | Resource::ReleasePage(_) => {}
        }
        self.download(expected).await
    }

    /// Returns the package as its listing spells it, and what that says of it.
    async fn admit_release(&self, package: &Package) -> Result<(Package, Release), NotServed> {
        self.authorize(&package.name, Some(package)).await?;
        let release = self.listed_release(package).await?.unwrap_or_default();
        // A Debian file's name leaves out the epoch.
        let listed = Package::new(package.name.clone(), &release.version).unwrap_or(package.clone());
        // The user may have changed the rules while they were asked.
        let current = self.egress.refreshed();
        for spelling in [package, &listed] {
            current.admit(spelling, release.published, Timestamp::now()).map_err(NotServed::Withheld)?;
        }
        Ok((listed, release))
    }
}
