//! The client certificate of a node that has joined with a bootstrap token. A spare copy stands in
//! if kubelet's is lost.

use std::path::Path;

use artifacts::files::{self, Staged};
use artifacts::store;
use jiff::Timestamp;
use model::{Problem, Result, Secret, paths};
use pki::Certificate;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde::{Deserialize, Serialize};

const SPARE: &str = "/var/lib/nodegraft/identity/client.json";
const FORMAT: u32 = 1;
/// kubelet wants a link at the usual path, which it turns to each later file.
const FOR_KUBELET: &str = "/var/lib/kubelet/pki/kubelet-client-nodegraft.pem";

/// The certificate, then its key.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ClientCert {
    pub private_pem: Secret,
}

/// A new key, and the CSR for it in PEM.
pub struct Csr {
    key: Secret,
    pub pem: String,
}

fn user(node_name: &str) -> String {
    format!("system:node:{node_name}")
}

impl Csr {
    pub fn new(node_name: &str) -> Result<Self> {
        let mut parameters = CertificateParams::default();
        parameters.distinguished_name = DistinguishedName::new();
        parameters.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        parameters.distinguished_name.push(DnType::CommonName, user(node_name));
        let made = KeyPair::generate().and_then(|key| {
            let pem = parameters.serialize_request(&key)?.pem()?;
            Ok(Self { key: Secret::new(key.serialize_pem()), pem })
        });
        made.map_err(|error| Problem::new("cannot make a key", error.to_string(), "Try again."))
    }

    pub fn into_client_cert(self, chain: &str) -> ClientCert {
        ClientCert {
            private_pem: Secret::new(format!("{}\n{}", chain.trim_end(), self.key.expose())),
        }
    }
}

impl ClientCert {
    fn spare() -> Option<Self> {
        store::load(Path::new(SPARE), FORMAT).ok().flatten()
    }

    fn kubelets() -> Option<Self> {
        let text = std::fs::read_to_string(paths::CLIENT_CERTIFICATE).ok()?;
        if pki::has_matching_key(&text) {
            Some(Self { private_pem: Secret::new(text) })
        } else {
            None
        }
    }

    /// kubelet's while that is good, else the spare, with its end. It may have expired.
    pub fn latest(node_name: &str) -> Option<(Self, Timestamp)> {
        let dated = |cert: Self| {
            let leaf = cert.leaf().filter(|leaf| leaf.common_name == user(node_name))?;
            Some((cert, leaf.not_after))
        };
        [Self::spare(), Self::kubelets()]
            .into_iter()
            .flatten()
            .filter_map(dated)
            .max_by_key(|(_, until)| *until > Timestamp::now())
    }

    fn leaf(&self) -> Option<Certificate> {
        Certificate::first_in(self.private_pem.expose())
    }

    /// The certificates without the key.
    pub fn chain(&self) -> String {
        Certificate::all_in(self.private_pem.expose()).iter().map(Certificate::to_pem).collect()
    }

    /// Whether it is past 70 % of its life, where kubelet too begins to rotate.
    pub fn needs_renewal(&self) -> bool {
        self.leaf().is_some_and(|leaf| {
            Timestamp::now()
                > leaf.not_before + leaf.not_after.duration_since(leaf.not_before).mul_f64(0.7)
        })
    }

    /// Makes both copies this one.
    pub fn put_in_force(&self) -> Result<()> {
        if Self::spare().as_ref() != Some(self) {
            files::make_directory(Path::new(paths::IDENTITY_DIR), 0o700)?;
            store::save(Path::new(SPARE), FORMAT, self)?;
        }
        if self.is_kubelets() {
            return Ok(());
        }
        let file = Path::new(FOR_KUBELET);
        files::write(file, 0o600, self.private_pem.expose().as_bytes())?;
        Staged::link(Path::new(paths::CLIENT_CERTIFICATE), FOR_KUBELET)?.commit()
    }

    pub fn is_kubelets(&self) -> bool {
        Self::kubelets().as_ref() == Some(self)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<super::ClientCert>("1/client.json");
    }
}
