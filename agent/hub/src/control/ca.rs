//! The overlay's CA, which the replicas share in one Secret.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use mesh::frame::{ALPN, SERVER_NAME};
use mesh::map::Member;
use model::{Digest, Problem, Result, Secret};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, SanType,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use serde::{Deserialize, Serialize};

/// The name of the Secret.
pub const SECRET: &str = "nodegraft-overlay-ca";
const DAY: Duration = Duration::from_secs(86_400);

/// In PEM.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaKeys {
    pub certificate: String,
    pub key: Secret,
}

pub struct OverlayCa {
    issuer: Issuer<'static, KeyPair>,
    pem: String,
    lifetime: Mutex<Duration>,
    /// The server's settings, and when they are made anew.
    server: Mutex<Option<(Arc<ServerConfig>, SystemTime)>>,
}

/// The name and the key's digest in a certificate that we issued.
pub fn subject_of(certificate: &[u8]) -> Option<(String, Digest)> {
    let certificate = pki::Certificate::from_der(certificate)?;
    Some((certificate.common_name, Digest::of(&certificate.public_key)))
}

fn unusable(error: impl std::fmt::Display) -> Problem {
    let fix = format!(
        "Restore the Secret nodegraft-system/{SECRET}, or delete it: a hub that has a copy puts that back, and otherwise every node enrols again."
    );
    Problem::new("cannot use the overlay's CA", error.to_string(), fix)
}

/// It is good from a little earlier, for clocks that differ.
fn parameters(name: &str, backdating: Duration, lifetime: Duration) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.not_before = (SystemTime::now() - backdating).into();
    parameters.not_after = (SystemTime::now() + lifetime).into();
    parameters.serial_number = Some(overlay::random::<16>().to_vec().into());
    parameters
}

impl OverlayCa {
    pub fn new(keys: &CaKeys, lifetime: Duration) -> Result<Self> {
        let pem = keys.certificate.clone();
        let key = KeyPair::from_pem(keys.key.expose()).map_err(unusable)?;
        let issuer = Issuer::from_ca_cert_pem(&pem, key).map_err(unusable)?;
        Ok(Self { issuer, pem, lifetime: lifetime.into(), server: Mutex::default() })
    }

    fn lifetime(&self) -> Duration {
        *overlay::lock(&self.lifetime)
    }

    /// For the certificates that are yet to be issued.
    pub fn set_lifetime(&self, lifetime: Duration) {
        *overlay::lock(&self.lifetime) = lifetime;
        overlay::lock(&self.server).take();
    }

    /// The node's certificate and the CA's, in PEM. It is good for a client only.
    pub fn sign_node(&self, node: &Member, public_key: &rcgen::PublicKey) -> Result<String> {
        let lifetime = self.lifetime();
        let mut parameters = parameters(&node.name, DAY.min(lifetime / 10), lifetime);
        parameters.subject_alt_names = vec![SanType::IpAddress(node.address.into())];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        Ok(parameters.signed_by(public_key, &self.issuer).map_err(unusable)?.pem() + &self.pem)
    }

    /// The server's key exists only in this process, and changes at half its certificate's life.
    pub fn server_config(&self) -> Result<Arc<ServerConfig>> {
        let mut cached = overlay::lock(&self.server);
        let now = SystemTime::now();
        if let Some((config, renew_at)) = &*cached
            && now < *renew_at
        {
            return Ok(config.clone());
        }
        let config = self.new_server_config()?;
        *cached = Some((config.clone(), now + self.lifetime() / 2));
        Ok(config)
    }

    fn new_server_config(&self) -> Result<Arc<ServerConfig>> {
        let mut parameters = parameters(SERVER_NAME, DAY, self.lifetime());
        parameters.subject_alt_names =
            vec![SanType::DnsName(SERVER_NAME.try_into().map_err(unusable)?)];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate().map_err(unusable)?;
        let certificate = parameters.signed_by(&key, &self.issuer).map_err(unusable)?;
        let roots = pki::root_store(&self.pem);
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
            .build()
            .map_err(unusable)?;
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .and_then(|builder| {
                builder
                    .with_client_cert_verifier(clients)
                    .with_single_cert(vec![certificate.into()], key)
            })
            .map_err(unusable)?;
        config.alpn_protocols = vec![ALPN.to_vec()];
        config.send_tls13_tickets = 0;
        Ok(config.into())
    }
}

impl CaKeys {
    pub fn generate() -> Result<Self> {
        let mut parameters = parameters("nodegraft overlay", DAY, 30 * 365 * DAY);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate().map_err(unusable)?;
        let certificate = parameters.self_signed(&key).map_err(unusable)?.pem();
        Ok(Self { certificate, key: Secret::new(key.serialize_pem()) })
    }
}
