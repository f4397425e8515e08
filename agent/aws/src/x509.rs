//! The certificate, chain and private key that a node presents to IAM Roles Anywhere.

use jiff::Timestamp;
use model::{Problem, text};
use pki::{Certificate, SigningKey};

use crate::signing::crypto_failure;

const MAX_CHAIN: usize = 5;

/// Which of the two files is at fault, why, and the fix.
#[derive(Debug)]
pub struct SignerError {
    pub file: PemFile,
    pub cause: String,
    pub fix: &'static str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PemFile {
    Certificate,
    Key,
}

pub struct Signer {
    key: SigningKey,
    pub leaf: Certificate,
    pub(crate) chain: Vec<Certificate>,
}

fn bad_certificate(cause: String, fix: &'static str) -> SignerError {
    SignerError { file: PemFile::Certificate, cause, fix }
}

fn bad_key(cause: String, fix: &'static str) -> SignerError {
    SignerError { file: PemFile::Key, cause, fix }
}

impl Signer {
    /// The leaf is the certificate that belongs to the key, and the others are its chain.
    pub fn new(certificates: &[u8], key: &[u8], now: Timestamp) -> Result<Self, SignerError> {
        let mut chain = Certificate::all_intact_in(&text::decode(certificates)).unwrap_or_default();
        if chain.is_empty() {
            let cause = "it holds no valid PEM certificate".into();
            return Err(bad_certificate(cause, "Give the node's certificate in PEM."));
        }
        let key = SigningKey::from_pem(&text::decode(key))
            .map_err(|error| bad_key(error.to_string(), error.fix()))?;
        let Some(leaf) = chain.iter().find(|certificate| key.matches(certificate)).cloned() else {
            return Err(bad_key(
                "the private key does not match the certificate".into(),
                "Install the key that this certificate was issued for, or a new pair.",
            ));
        };
        check_validity(&leaf, now)?;
        chain.retain(|certificate| *certificate != leaf);
        if chain.len() > MAX_CHAIN {
            return Err(bad_certificate(
                format!("its chain has {} certificates, and AWS takes {MAX_CHAIN}", chain.len()),
                "Keep only the node's certificate and its intermediates.",
            ));
        }
        Ok(Self { key, leaf, chain })
    }

    pub(crate) fn algorithm(&self) -> &'static str {
        match self.key {
            SigningKey::Rsa(_) => "AWS4-X509-RSA-SHA256",
            SigningKey::Ecdsa(_) => "AWS4-X509-ECDSA-SHA256",
        }
    }

    /// Gives the signature in hex.
    pub(crate) fn sign(&self, message: &[u8]) -> Result<String, Problem> {
        self.key.sign(message).map(hex::encode).ok_or_else(|| crypto_failure(()))
    }
}

fn check_validity(leaf: &Certificate, now: Timestamp) -> Result<(), SignerError> {
    let Certificate { not_before, not_after, .. } = *leaf;
    let today = now.strftime("%Y-%m-%dT%H:%M:%SZ");
    if now > not_after {
        let cause = format!("the certificate expired at {not_after}, and it is now {today}");
        return Err(bad_certificate(cause, "Install a new certificate from your CA."));
    }
    if now < not_before {
        let cause =
            format!("the certificate is not valid until {not_before}, and it is now {today}");
        return Err(bad_certificate(cause, "Check this machine's clock, or wait until then."));
    }
    Ok(())
}
