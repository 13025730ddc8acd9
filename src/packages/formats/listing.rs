//! What a registry says of one package, whatever the format.

use crate::{Digest, PackageName};
use sbx_base::time::Timestamp;
use serde::{Deserialize, Serialize};

/// One file of one version, as its registry lists it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Release {
    pub version: String,
    /// It may be relative. Cargo lists none.
    pub url: String,
    pub digest: Option<Digest>,
    /// That of PyPI's `FILE.metadata`.
    pub metadata: Option<Digest>,
    pub published: Option<Timestamp>,
}

#[derive(Debug, Default)]
pub struct Listing {
    pub releases: Vec<Release>,
    /// What any of them depends on, where the listing says.
    pub needs: Vec<PackageName>,
}

/// A listing as it is sent.
pub struct Page {
    pub content_type: String,
    pub text: Vec<u8>,
}
