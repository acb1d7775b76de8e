//! Certificates and keys in files.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// At least one.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(&read(path)?).map_while(Result::ok).collect();
    ensure!(!found.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(found)
}

pub fn key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let found = PrivateKeyDer::from_pem_slice(&read(path)?).ok();
    found.with_context(|| format!("{} holds no PEM private key", path.display()))
}

/// Those that this machine's own programs trust, and any in `extra`.
pub fn system_authorities(extra: Option<&Path>) -> Result<Vec<CertificateDer<'static>>> {
    let extra = extra.map(certificates).transpose()?.unwrap_or_default();
    Ok([rustls_native_certs::load_native_certs().certs, extra].concat())
}

pub fn encode(certificates: &[CertificateDer<'_>]) -> String {
    let each = |der: &CertificateDer<'_>| pem::Pem::new("CERTIFICATE", der.to_vec());
    let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_many_config(&certificates.iter().map(each).collect::<Vec<_>>(), style)
}

pub fn authorities(path: &Path) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(path)? {
        roots.add(certificate).with_context(|| format!("{} holds a broken certificate", path.display()))?;
    }
    Ok(Arc::new(roots))
}
