//! Certificates and keys that rcgen makes.
#![allow(clippy::unwrap_used)]

use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1, ECDSA_P384_SHA256_ASN1, UnparsedPublicKey};
use jiff::Timestamp;
use model::ErrorKind;
use nodegraft_pki::{self as pki, Certificate, KeyError, SigningKey};
use rcgen::{CertificateParams, DnType, KeyPair};

/// A certificate and its key, in PEM.
fn self_signed(name: &str) -> (String, String) {
    let made = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    (made.cert.pem(), made.signing_key.serialize_pem())
}

#[test]
fn the_fields_are_read_and_the_pem_comes_back() {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, "system:node:a");
    parameters.serial_number = Some(258.into());
    parameters.not_before = rcgen::date_time_ymd(2020, 1, 2);
    parameters.not_after = rcgen::date_time_ymd(9999, 12, 31);
    let pem = parameters.self_signed(&KeyPair::generate().unwrap()).unwrap().pem();
    let certificate = Certificate::first_in(&pem).unwrap();
    assert_eq!(certificate.common_name, "system:node:a");
    assert_eq!(certificate.serial, "258");
    assert_eq!(certificate.not_before.to_string(), "2020-01-02T00:00:00Z");
    assert_eq!(certificate.not_after, Timestamp::MAX);
    assert_eq!(certificate.to_pem(), pem);
}

#[test]
fn no_certificate_hides_behind_anothers_hash() {
    let (real, _) = self_signed("real");
    let (forged, _) = self_signed("forged");
    let decoy = real.replace("END CERTIFICATE", "END X");
    let mixed = format!("{decoy}-----BEGIN FOO-----\n-----END FOO-----\n{forged}{real}");
    let pin = Certificate::first_in(&real).unwrap().spki_hash;
    let mut pinned = Certificate::all_in(&mixed);
    pinned.retain(|certificate| certificate.spki_hash == pin);
    assert_eq!(pinned.iter().map(Certificate::to_pem).collect::<String>(), real);
}

#[test]
fn a_damaged_certificate_is_skipped_unless_all_must_be_intact() {
    let (good, _) = self_signed("good");
    let mixed = format!("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n{good}");
    assert_eq!(Certificate::all_in(&mixed).len(), 1);
    assert_eq!(Certificate::all_intact_in(&mixed), None);
    assert_eq!(Certificate::all_intact_in(&good).unwrap().len(), 1);
}

#[test]
fn only_a_whole_key_of_the_certificate_counts() {
    let (certificate, key) = self_signed("first");
    let (_, other_key) = self_signed("second");
    assert!(pki::has_matching_key(&format!("{certificate}{key}")));
    assert!(!pki::has_matching_key(&format!("{certificate}{other_key}")));
    assert!(!pki::has_matching_key(&format!("{certificate}{}", &key[..key.len() / 2])));
}

#[test]
fn an_unusable_key_says_why() {
    let (certificate, key) = self_signed("a");
    let ed25519 = KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap().serialize_pem();
    for (pem, error) in [
        (certificate, KeyError::Missing),
        (key.replace("PRIVATE KEY", "ENCRYPTED PRIVATE KEY"), KeyError::Encrypted),
        (ed25519, KeyError::Unsupported),
    ] {
        assert_eq!(SigningKey::from_pem(&pem).err(), Some(error));
    }
}

#[test]
fn both_curves_sign_with_sha256() {
    for (algorithm, verification) in [
        (&rcgen::PKCS_ECDSA_P256_SHA256, &ECDSA_P256_SHA256_ASN1),
        (&rcgen::PKCS_ECDSA_P384_SHA384, &ECDSA_P384_SHA256_ASN1),
    ] {
        let pair = KeyPair::generate_for(algorithm).unwrap();
        let pem = CertificateParams::default().self_signed(&pair).unwrap().pem();
        let certificate = Certificate::first_in(&pem).unwrap();
        let key = SigningKey::from_pem(&pair.serialize_pem()).unwrap();
        assert!(key.matches(&certificate));
        let public_key = UnparsedPublicKey::new(verification, &certificate.public_key);
        public_key.verify(b"message", &key.sign(b"message").unwrap()).unwrap();
    }
}

#[test]
fn another_ca_is_told_apart_from_another_address() {
    let (server, _) = self_signed("192.0.2.1");
    let (other_ca, _) = self_signed("other");
    let verify = |ca, address: &str| {
        pki::verify_server(&server, ca, address.parse().unwrap())
            .map_err(|error| pki::error_kind(&error))
    };
    assert_eq!(verify(&server, "192.0.2.1"), Ok(()));
    assert_eq!(verify(&server, "192.0.2.2"), Err(ErrorKind::Other));
    assert_eq!(verify(&other_ca, "192.0.2.2"), Err(ErrorKind::UntrustedCertificate));
}
