//! What TLS starts from: the certificate authorities that the host trusts, and the cryptography.

use anyhow::Result;
use rustls::pki_types::CertificateDer;
use rustls_native_certs::load_certs_from_paths;
use sbx_base::env::Env;
use sbx_base::error::hinted;
use std::path::{Path, PathBuf};

const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// `SSL_CERT_FILE` and `SSL_CERT_DIR`, and the system's own unless both are set, as in OpenSSL.
pub fn load(env: &Env) -> Result<Vec<CertificateDer<'static>>> {
    let variable = |name| env.non_empty(name);
    let file = variable("SSL_CERT_FILE").map(PathBuf::from);
    let folders = variable("SSL_CERT_DIR");
    let mut roots = Vec::new();
    if let Some(file) = &file {
        roots = load_certs_from_paths(Some(file), None).certs;
        if roots.is_empty() {
            let message = format!("SSL_CERT_FILE names {}, where no certificate can be read", file.display());
            return Err(hinted(message, "point it at a PEM file, or unset it"));
        }
    }
    for folder in folders.iter().flat_map(std::env::split_paths) {
        roots.extend(load_certs_from_paths(None, Some(&folder)).certs);
    }
    if cfg!(target_os = "macos") && file.is_none() && folders.is_none() {
        // The keychains, with what the user or an administrator has trusted or distrusted. The bundle has neither.
        roots = rustls_native_certs::load_native_certs().certs;
        if !roots.is_empty() {
            return Ok(in_order(roots));
        }
    }
    if file.is_none() || folders.is_none() {
        let bundle = SYSTEM_BUNDLES.iter().map(Path::new).find(|path| path.exists());
        roots.extend(load_certs_from_paths(bundle, None).certs);
    }
    Ok(in_order(roots))
}

fn in_order(mut roots: Vec<CertificateDer<'static>>) -> Vec<CertificateDer<'static>> {
    roots.sort_unstable_by(|a, b| a.as_ref().cmp(b.as_ref()));
    roots.dedup();
    roots
}

pub fn provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

pub fn to_pem(certificate: &CertificateDer<'_>) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new("CERTIFICATE", certificate.as_ref()), config)
}
