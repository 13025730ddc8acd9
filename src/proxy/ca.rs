//! A sandbox's own certificate authority. Its key never leaves the host, and only that guest trusts it.

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use sbx_base::sync::lock;
use sbx_base::versioned_file::Format;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use time::{Duration, OffsetDateTime};

const MAX_CACHED: usize = 256;

pub struct CertAuthority {
    pem: String,
    issuer: Issuer<'static, KeyPair>,
    leaf_key: KeyPair,
    issued: Mutex<HashMap<String, Arc<ServerConfig>>>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    certificate: String,
    key: String,
}

impl Format for Stored {
    const VERSION: u32 = 1;
}

/// Backdated, because a guest's clock may be behind.
fn parameters(common_name: &str, names: Vec<String>, days: i64) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name = rcgen::DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.not_before = OffsetDateTime::now_utc() - Duration::days(2);
    parameters.not_after = OffsetDateTime::now_utc() + Duration::days(days);
    // Clients refuse two certificates with one serial number, and rcgen derives it from the key.
    parameters.serial_number = Some(sbx_base::random::bytes::<16>()?.to_vec().into());
    Ok(parameters)
}

fn authority_parameters() -> Result<CertificateParams> {
    let mut parameters = parameters("sbx sandbox CA", Vec::new(), 20 * 365)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(parameters)
}

impl Stored {
    fn generate() -> Result<Self> {
        let key = KeyPair::generate()?;
        Ok(Self { certificate: authority_parameters()?.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    fn into_authority(self) -> Result<CertAuthority> {
        let issuer = Issuer::new(authority_parameters()?, KeyPair::from_pem(&self.key)?);
        Ok(CertAuthority { pem: self.certificate, issuer, leaf_key: KeyPair::generate()?, issued: Mutex::default() })
    }
}

impl CertAuthority {
    /// One that is forgotten with this process.
    pub fn temporary() -> Result<Self> {
        Stored::generate()?.into_authority()
    }

    /// The one kept at `path`, made if there is none.
    pub fn open(path: &Path) -> Result<Self> {
        if let Some(stored) = Stored::load(path)? {
            return stored.into_authority();
        }
        let stored = Stored::generate()?;
        stored.save(path)?;
        stored.into_authority()
    }

    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// TLS settings for speaking to the guest as `name`.
    pub(crate) fn server(&self, name: &str) -> Result<Arc<ServerConfig>> {
        let mut issued = lock(&self.issued);
        if let Some(config) = issued.get(name) {
            return Ok(config.clone());
        }
        let mut leaf = parameters("sbx", vec![name.into()], 365)?;
        leaf.is_ca = IsCa::ExplicitNoCa;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 refuses a leaf without it.
        leaf.use_authority_key_identifier_extension = true;
        let chain = vec![leaf.signed_by(&self.leaf_key, &self.issuer)?.der().clone()];
        let key = PrivatePkcs8KeyDer::from(self.leaf_key.serialize_der());
        // These bytes never leave the machine, so the quickest cipher that the client offers will do.
        let mut provider = Arc::unwrap_or_clone(sbx_net::ca_certs::provider());
        provider.cipher_suites.sort_by_key(|suite| suite.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
        let mut config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key.into())?;
        config.ignore_client_order = true;
        config.alpn_protocols = ["h2", "http/1.1", "http/1.0"].map(Into::into).into();
        if issued.len() >= MAX_CACHED {
            issued.clear();
        }
        Ok(issued.entry(name.into()).or_insert(Arc::new(config)).clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_of_an_authority_still_signs() {
        let fixtures = sbx_testing::Fixtures::new();
        let path = fixtures.path("home/sandboxes/demo/ca.json");
        let certificate = Stored::load(&path).unwrap().unwrap().certificate;
        let authority = CertAuthority::open(&path).unwrap();
        assert_eq!(authority.pem(), certificate);
        assert!(authority.server("a.test").is_ok());
    }
}
