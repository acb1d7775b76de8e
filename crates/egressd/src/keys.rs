//! What egressd needs to decrypt one sandbox's requests: its own authority, and the headers' values.
//! They are only ever in memory, and have no `Debug`.

use std::time::Duration;

use anyhow::Result;
use base::random;
use host::clock;
use model::policy::{DomainRule, HeaderValues};
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CidrSubnet, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose, NameConstraints,
    PKCS_ECDSA_P256_SHA256,
};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer, server::NoServerSessionStorage};
use serde::{Deserialize, Serialize};

const HOUR: Duration = Duration::from_secs(3600);
/// The key ends with its sandbox. This only has to outlast any sandbox.
const AUTHORITY_HOURS: u32 = 366 * 24;

#[derive(Clone, Serialize, Deserialize)]
pub struct Keys {
    sandbox: String,
    /// The authority's, in PEM. It stays when the names change, so that programs which trust it already go on.
    private_key: String,
    pub header_values: HeaderValues,
    /// For a self-test, the one authority that its servers are verified against.
    pub test_authority: Option<Vec<u8>>,
}

/// Valid from an hour ago, since a sandbox's clock may be behind.
fn parameters(common_name: Option<String>, hours: u32) -> CertificateParams {
    let now = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_millis(clock::unix_millis());
    let mut parameters = CertificateParams::default();
    (parameters.not_before, parameters.not_after) = (now - HOUR, now + hours * HOUR);
    parameters.serial_number = Some(random::bytes::<16>().to_vec().into());
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::OrganizationName, "holdfast");
    common_name.into_iter().for_each(|name| parameters.distinguished_name.push(DnType::CommonName, name));
    parameters
}

impl Keys {
    pub fn new(sandbox: &str) -> Result<Self> {
        let private_key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?.serialize_pem();
        Ok(Self {
            sandbox: sandbox.into(),
            private_key,
            header_values: HeaderValues::default(),
            test_authority: None,
        })
    }

    fn authority_parameters(&self) -> CertificateParams {
        let mut parameters = parameters(Some(format!("holdfast sandbox {}", self.sandbox)), AUTHORITY_HOURS);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        parameters
    }

    /// It can vouch for these names and those below them, and for no address.
    pub fn authority(&self, names: &[&DomainRule]) -> Result<Certificate> {
        let mut parameters = self.authority_parameters();
        let every_address = [CidrSubnet::V4([0; 4], [0; 4]), CidrSubnet::V6([0; 16], [0; 16])];
        parameters.name_constraints = Some(NameConstraints {
            permitted_subtrees: names
                .iter()
                .map(|name| GeneralSubtree::DnsName(name.base().into()))
                .collect(),
            excluded_subtrees: every_address.map(GeneralSubtree::IpAddress).into(),
        });
        Ok(parameters.self_signed(&KeyPair::from_pem(&self.private_key)?)?)
    }

    /// For one connection. A new certificate costs no more than its handshake, so none is kept.
    pub fn server_for(&self, name: &str) -> Result<ServerConfig> {
        let mut parameters = parameters(None, 24);
        parameters.subject_alt_names = vec![rcgen::SanType::DnsName(name.try_into()?)];
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.use_authority_key_identifier_extension = true;
        let issuer = Issuer::new(self.authority_parameters(), KeyPair::from_pem(&self.private_key)?);
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate = parameters.signed_by(&key, &issuer)?;
        let mut config = ServerConfig::builder_with_provider(host::crypto::provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![certificate.into()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            )?;
        (config.session_storage, config.send_tls13_tickets) =
            (std::sync::Arc::new(NoServerSessionStorage {}), 0);
        Ok(config)
    }
}
