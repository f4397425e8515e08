//! X.509 certificates.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use model::Digest;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Certificate {
    /// Empty if the subject has none.
    pub common_name: String,
    /// In decimal.
    pub serial: String,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// Of the whole SubjectPublicKeyInfo, as kubeadm pins a CA.
    pub spki_hash: Digest,
    /// The key's bits, without its algorithm.
    pub public_key: Vec<u8>,
    pub der: Vec<u8>,
}

impl Certificate {
    pub fn from_der(der: &[u8]) -> Option<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(der).ok()?;
        let common_name = parsed.subject().iter_common_name().find_map(|name| name.as_str().ok());
        // A certificate with no end has the year 9999's last second, which jiff cannot hold.
        let time = |seconds| Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX);
        Some(Self {
            common_name: common_name.unwrap_or_default().to_owned(),
            serial: parsed.serial.to_string(),
            not_before: time(parsed.validity().not_before.timestamp()),
            not_after: time(parsed.validity().not_after.timestamp()),
            spki_hash: Digest::of(parsed.public_key().raw),
            public_key: parsed.public_key().subject_public_key.data.to_vec(),
            der: der.to_vec(),
        })
    }

    /// The certificates in a PEM text. Damaged ones are skipped.
    pub fn all_in(pem: &str) -> Vec<Self> {
        der_chain(pem).iter().filter_map(|der| Self::from_der(der)).collect()
    }

    /// As [`Self::all_in`], but `None` if any is damaged.
    pub fn all_intact_in(pem: &str) -> Option<Vec<Self>> {
        CertificateDer::pem_slice_iter(pem.as_bytes())
            .map(|der| Self::from_der(&der.ok()?))
            .collect()
    }

    /// The first certificate in a PEM text, which in a chain is the leaf.
    pub fn first_in(pem: &str) -> Option<Self> {
        Self::from_der(der_chain(pem).first()?)
    }

    /// Encoded from the bytes that were parsed and hashed, so that it can hold nothing else.
    pub fn to_pem(&self) -> String {
        let lines: String =
            self.der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    }
}

/// Whether two PEM texts have a certificate each for the same key.
pub fn share_a_key(first: &str, second: &str) -> bool {
    let keys = |pem| Certificate::all_in(pem).into_iter().map(|one| one.spki_hash);
    keys(first).any(|key| keys(second).any(|other| other == key))
}

/// The certificates in a PEM text, as rustls takes them. Damaged sections are skipped.
pub fn der_chain(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect()
}
