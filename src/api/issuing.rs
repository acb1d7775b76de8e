//! The certificates of the API's own authority.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose as Usage, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, SanType,
};
use rustls::{RootCertStore, pki_types::TrustAnchor};

/// The context names it, so the node may be reached at any address.
pub const SERVER_NAME: &str = "holdfast";
/// A confined client's certificate has this URI, so that losing its terms cannot widen its rights.
pub const CONFINED: &str = "holdfast:confined";
const AUTHORITY: &str = "holdfast API authority";
/// The same key signs confined certificates under this name. An agent that knows nothing of confinement does not
/// trust the name, so it refuses them, where it would have given them every right.
const CONFINING_AUTHORITY: &str = "holdfast API authority for confined clients";
const LONG_LIFE: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// For a client whose clock is behind.
const BACKDATING: Duration = Duration::from_secs(3600);

pub struct Issued {
    pub certificate: rcgen::Certificate,
    pub key: KeyPair,
}

fn parameters(name: &str, hosts: &[&str], life: Duration) -> Result<CertificateParams> {
    let mut parameters =
        CertificateParams::new(hosts.iter().map(|host| host.to_string()).collect::<Vec<_>>())?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    let now = rcgen::date_time_ymd(1970, 1, 1) + SystemTime::now().duration_since(UNIX_EPOCH)?;
    (parameters.not_before, parameters.not_after) = (now - BACKDATING, now + life);
    Ok(parameters)
}

/// All that a certificate takes from its issuer is the same each time, so this can be made anew.
fn issuer(name: &str) -> Result<CertificateParams> {
    let mut parameters = parameters(name, &[], LONG_LIFE)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(parameters)
}

fn issue(mut parameters: CertificateParams, usage: Usage, by: &str, ca_key: &KeyPair) -> Result<Issued> {
    let key = KeyPair::generate()?;
    (parameters.extended_key_usages, parameters.use_authority_key_identifier_extension) = (vec![usage], true);
    Ok(Issued { certificate: parameters.signed_by(&key, &Issuer::new(issuer(by)?, ca_key))?, key })
}

pub fn authority() -> Result<Issued> {
    let key = KeyPair::generate()?;
    Ok(Issued { certificate: issuer(AUTHORITY)?.self_signed(&key)?, key })
}

pub fn server(ca_key: &KeyPair) -> Result<Issued> {
    let parameters = parameters(SERVER_NAME, &[SERVER_NAME, "localhost", "127.0.0.1", "::1"], LONG_LIFE)?;
    issue(parameters, Usage::ServerAuth, AUTHORITY, ca_key)
}

pub fn client(life: Duration, is_confined: bool, ca_key: &KeyPair) -> Result<Issued> {
    let mut parameters = parameters("holdfast client", &[], life)?;
    if is_confined {
        parameters.subject_alt_names.push(SanType::URI(CONFINED.try_into()?));
    }
    issue(parameters, Usage::ClientAuth, if is_confined { CONFINING_AUTHORITY } else { AUTHORITY }, ca_key)
}

/// `authorities`, each also under the name that it signs confined certificates with.
pub fn with_confining_names(authorities: &RootCertStore) -> Result<RootCertStore> {
    let mut sample = RootCertStore::empty();
    sample.add(issuer(CONFINING_AUTHORITY)?.self_signed(&KeyPair::generate()?)?.der().clone())?;
    let subject = sample.roots.pop().context("a certificate has no subject")?.subject;
    let renamed = |anchor: &TrustAnchor<'static>| TrustAnchor { subject: subject.clone(), ..anchor.clone() };
    Ok(authorities.roots.iter().cloned().chain(authorities.roots.iter().map(renamed)).collect())
}
