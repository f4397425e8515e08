//! What a node asks for in its CSR. The subject and every other extension are ignored.

use mesh::frame::{ALLOCATION_URI, KEY_URI};
use mesh::map::Key;
use model::Digest;
use model::pool::{self, AllocationRequest};
use rcgen::{CertificateSigningRequestParams, PublicKeyData, SanType};

pub struct EnrolmentRequest {
    pub wireguard_key: Key,
    pub allocation: AllocationRequest,
    pub public_key: rcgen::PublicKey,
}

impl EnrolmentRequest {
    /// Checks the request's signature too.
    pub fn parse(pem: &[u8]) -> Option<Self> {
        let request = CertificateSigningRequestParams::from_pem(str::from_utf8(pem).ok()?).ok()?;
        let uri_after = |prefix| {
            request.params.subject_alt_names.iter().find_map(|name| match name {
                SanType::URI(uri) => uri.as_str().strip_prefix(prefix),
                _ => None,
            })
        };
        let wireguard_key = Key::try_from(uri_after(KEY_URI)?.to_owned()).ok()?;
        let allocation: AllocationRequest = match uri_after(ALLOCATION_URI) {
            Some(text) => serde_json::from_slice(&hex::decode(text).ok()?).ok()?,
            None => AllocationRequest::default(),
        };
        if allocation.pool_name().is_some_and(|name| !pool::is_name(name)) {
            return None;
        }
        Some(Self { wireguard_key, allocation, public_key: request.public_key })
    }

    pub fn tls_key(&self) -> Digest {
        Digest::of(self.public_key.der_bytes())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_request_of_another_release_is_read_whole() {
        let pem = &test_support::formats::documents("2/enrolment-csr.json")[0];
        let request = super::EnrolmentRequest::parse(pem.as_str().unwrap().as_bytes()).unwrap();
        assert!(request.wireguard_key.to_string().starts_with("2863483f24fce0b4"));
        let capacity = serde_json::json!({"cpuMillis": 2000, "memoryBytes": 25_273_536_512_u64});
        assert_eq!(
            serde_json::json!(request.allocation),
            serde_json::json!({"zone": "shop-b68504", "capacity": capacity, "pool": null})
        );
    }
}
