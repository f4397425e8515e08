//! A node's keys, and what the hub gave it for them.

use std::sync::Arc;

use boringtun::x25519::{PublicKey, StaticSecret};
use jiff::Timestamp;
use mesh::frame::{ALLOCATION_URI, ALPN, KEY_URI};
use mesh::map::{Key, Member, Network};
use model::resource::{Snat, Tunnel};
use model::{Problem, Result, Secret};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, SanType};
use rustls::{ClientConfig, RootCertStore};
use serde::{Deserialize, Serialize};

pub const FORMAT: u32 = 1;

fn unusable(error: impl std::fmt::Display) -> Problem {
    Problem::new(
        "cannot use the overlay's keys",
        error.to_string(),
        "Run `nodegraft init` to enrol again.",
    )
}

/// A WireGuard private key, in hex.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PrivateKey(Secret);

impl PrivateKey {
    pub fn generate() -> Self {
        Self(Secret::new(hex::encode(crate::random::<32>())))
    }

    pub(crate) fn secret(&self) -> Result<StaticSecret> {
        let bytes: [u8; 32] =
            hex::FromHex::from_hex(self.0.expose()).map_err(|_| unusable("a key is damaged"))?;
        Ok(bytes.into())
    }

    pub fn public(&self) -> Result<Key> {
        Ok(Key(PublicKey::from(&self.secret()?).to_bytes()))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keys {
    pub wireguard: PrivateKey,
    /// In PEM.
    tls: Secret,
    /// The node's certificate and then the hub's CA, in PEM. Empty until the hub answers.
    pub certificates: String,
}

impl Keys {
    pub fn generate() -> Result<Self> {
        let tls = Secret::new(KeyPair::generate().map_err(unusable)?.serialize_pem());
        Ok(Self { wireguard: PrivateKey::generate(), tls, certificates: String::new() })
    }

    /// A CSR in PEM, whose signature also covers the WireGuard key and the allocation request.
    pub fn request(
        &self,
        node_name: &str,
        allocation: &model::pool::AllocationRequest,
    ) -> Result<String> {
        let mut request = CertificateParams::default();
        request.distinguished_name = DistinguishedName::new();
        request.distinguished_name.push(DnType::CommonName, node_name);
        let key = format!("{KEY_URI}{}", self.wireguard.public()?);
        let allocation = hex::encode(serde_json::to_vec(allocation).map_err(unusable)?);
        for uri in [key, format!("{ALLOCATION_URI}{allocation}")] {
            request.subject_alt_names.push(SanType::URI(uri.try_into().map_err(unusable)?));
        }
        let pair = KeyPair::from_pem(self.tls.expose()).map_err(unusable)?;
        request.serialize_request(&pair).and_then(|request| request.pem()).map_err(unusable)
    }

    /// Half way through the certificate's life.
    pub fn renewal(&self) -> Option<Timestamp> {
        let leaf = pki::Certificate::first_in(&self.certificates)?;
        Timestamp::from_second(leaf.not_before.as_second().midpoint(leaf.not_after.as_second()))
            .ok()
    }

    pub fn need_certificate(&self, now: Timestamp) -> bool {
        self.renewal().is_none_or(|due| now >= due)
    }

    pub(crate) fn tls(&self) -> Result<Arc<ClientConfig>> {
        let mut chain = pki::der_chain(&self.certificates);
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(chain.drain(chain.len().min(1)..));
        let key = pki::private_key(self.tls.expose()).map_err(|_| unusable("a key is damaged"))?;
        let mut config = ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_protocol_versions(&[&rustls::version::TLS13])
        .and_then(|builder| builder.with_root_certificates(roots).with_client_auth_cert(chain, key))
        .map_err(unusable)?;
        config.alpn_protocols = vec![ALPN.to_vec()];
        Ok(config.into())
    }
}

/// All that `nodegraft-overlay.service` is told. It holds no other credential of the node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolment {
    pub format: u32,
    pub hubs: Vec<String>,
    pub member: Member,
    pub network: Network,
    pub keys: Keys,
}

impl Enrolment {
    pub fn tunnel(&self) -> Tunnel {
        Tunnel {
            address: self.member.address,
            pod_cidr: self.member.pod_cidr,
            cidrs: self.network.cidrs.clone(),
            gateway_networks: self.network.gateway_networks.clone(),
            mtu: mesh::MTU,
            services: None,
            api_servers: Vec::new(),
            redirects: Vec::new(),
            snat: Snat::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<super::Enrolment>("1/overlay.json");
    }
}
