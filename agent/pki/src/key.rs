//! Private keys.

use std::fmt;

use aws_lc_rs::digest::SHA256;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_ASN1_SIGNING, ECDSA_P384_SHA384_ASN1_SIGNING, EcdsaKeyPair,
    EcdsaSignatureFormat, EcdsaSigningAlgorithm, KeyPair, RSA_PKCS1_SHA256, RsaKeyPair,
};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::CertifiedKey;

use crate::certificate::{Certificate, der_chain};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyError {
    Missing,
    Encrypted,
    Unsupported,
}

impl KeyError {
    pub fn fix(self) -> &'static str {
        match self {
            Self::Missing => "Give the key as PKCS#1, SEC1 or PKCS#8, in PEM.",
            Self::Encrypted => "Store it without a password: `openssl pkey -in KEY`.",
            Self::Unsupported => "Use RSA of 2048 bits or more, P-256 or P-384.",
        }
    }
}

impl fmt::Display for KeyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Missing => "it holds no PEM private key",
            Self::Encrypted => "the private key is encrypted",
            Self::Unsupported => "the private key is of a kind that cannot be used",
        })
    }
}

/// The first private key in a PEM text.
pub fn private_key(pem: &str) -> Result<PrivateKeyDer<'static>, KeyError> {
    // The word is in PKCS#8's label or in PKCS#1's header, and base64 has no space or comma.
    if pem.lines().any(|line| line.contains("ENCRYPTED") && line.contains([' ', ','])) {
        return Err(KeyError::Encrypted);
    }
    PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| KeyError::Missing)
}

/// Whether the text also holds the key of its first certificate.
pub fn has_matching_key(pem: &str) -> bool {
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    private_key(pem).is_ok_and(|key| CertifiedKey::from_der(der_chain(pem), key, &provider).is_ok())
}

/// A key that signs with SHA-256, whatever its curve.
pub enum SigningKey {
    Rsa(RsaKeyPair),
    Ecdsa(EcdsaKeyPair),
}

impl SigningKey {
    pub fn from_pem(pem: &str) -> Result<Self, KeyError> {
        let key = private_key(pem)?;
        let der = key.secret_der();
        if let Ok(pair) = RsaKeyPair::from_pkcs8(der).or_else(|_| RsaKeyPair::from_der(der)) {
            return Ok(Self::Rsa(pair));
        }
        ecdsa_with_sha256(der).map(Self::Ecdsa).ok_or(KeyError::Unsupported)
    }

    pub fn matches(&self, certificate: &Certificate) -> bool {
        let public_key = match self {
            Self::Rsa(pair) => pair.public_key().as_ref(),
            Self::Ecdsa(pair) => pair.public_key().as_ref(),
        };
        certificate.public_key == public_key
    }

    /// PKCS#1 v1.5, or ECDSA in ASN.1. `None` if the cryptography library refuses.
    pub fn sign(&self, message: &[u8]) -> Option<Vec<u8>> {
        let random = SystemRandom::new();
        match self {
            Self::Rsa(pair) => {
                let mut signature = vec![0; pair.public_modulus_len()];
                pair.sign(&RSA_PKCS1_SHA256, &random, message, &mut signature).ok()?;
                Some(signature)
            }
            Self::Ecdsa(pair) => Some(pair.sign(&random, message).ok()?.as_ref().to_vec()),
        }
    }
}

fn ecdsa_with_sha256(der: &[u8]) -> Option<EcdsaKeyPair> {
    let curves = [&ECDSA_P256_SHA256_ASN1_SIGNING, &ECDSA_P384_SHA384_ASN1_SIGNING];
    let pair =
        curves.iter().find_map(|curve| EcdsaKeyPair::from_private_key_der(curve, der).ok())?;
    let curve = pair.algorithm().curve();
    pair.with_algorithm(EcdsaSigningAlgorithm::get(curve, &SHA256, EcdsaSignatureFormat::ASN1)?)
        .ok()
}
