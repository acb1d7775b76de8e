//! Who a certificate says its holder is.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Result, anyhow};
use base::text::quoted;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use sha2::{Digest, Sha256};
use x509_parser::{extensions::GeneralName, time::ASN1Time};

pub fn node(cluster: &str, id: &str) -> String {
    format!("spiffe://{cluster}/node/{id}")
}

pub fn control_plane(cluster: &str) -> String {
    format!("spiffe://{cluster}/service/controld")
}

pub fn gateway(cluster: &str) -> String {
    format!("spiffe://{cluster}/service/gatewayd")
}

#[derive(Debug, Clone)]
pub struct Holder {
    /// Absent unless the certificate has exactly one URI.
    pub name: Option<String>,
    pub begins: SystemTime,
    pub expires: SystemTime,
    /// Of its public key. One of the whole certificate would not do, since a signature can be written in two ways.
    pub key_digest: String,
}

impl Holder {
    /// It verifies nothing.
    pub fn of(certificate: &[u8]) -> Result<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate)
            .map_err(|_| anyhow!("it is not an X.509 certificate"))?;
        let names = parsed.subject_alternative_name().ok().flatten();
        let mut uris =
            names.iter().flat_map(|names| &names.value.general_names).filter_map(|name| match name {
                GeneralName::URI(uri) => Some(uri.to_string()),
                _ => None,
            });
        let time = |at: ASN1Time| UNIX_EPOCH + Duration::from_secs(at.timestamp().try_into().unwrap_or(0));
        Ok(Self {
            name: uris.next().filter(|_| uris.next().is_none()),
            begins: time(parsed.validity().not_before),
            expires: time(parsed.validity().not_after),
            key_digest: hex::encode(Sha256::digest(parsed.public_key().raw)),
        })
    }

    pub fn time_left(&self) -> Duration {
        self.expires.duration_since(SystemTime::now()).unwrap_or_default()
    }

    pub fn must_be(&self, wanted: &str) -> Result<(), WrongName> {
        match &self.name {
            Some(name) if name == wanted => Ok(()),
            Some(name) => Err(WrongName(format!("is for {}, not for {wanted}", quoted(name)))),
            None => Err(WrongName(format!("must have one URI, {wanted}, and has none or several"))),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the certificate {0}")]
pub struct WrongName(String);

/// Accepts the one server that has `name` from one of `roots`.
#[derive(Debug)]
pub struct Verifier {
    pub roots: Arc<RootCertStore>,
    pub name: String,
    /// It must have the DNS name that was asked for, too.
    pub checks_host: bool,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        )?;
        self.checks_host.then(|| verify_server_name(&parsed, host)).transpose()?;
        let holder = Holder::of(certificate).map_err(|_| CertificateError::BadEncoding)?;
        holder.must_be(&self.name).map_err(|wrong| CertificateError::Other(OtherError(Arc::new(wrong))))?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
