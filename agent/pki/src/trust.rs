//! CAs, and what they have signed.

use std::net::IpAddr;

use model::ErrorKind;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::UnixTime;
use rustls::{CertificateError, Error, RootCertStore};

use crate::certificate::der_chain;

/// The usable CAs in a PEM text.
pub fn root_store(pem: &str) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(der_chain(pem));
    roots
}

/// Checks a server's chain as a client would that trusts `ca` and dials `address`. Both are PEM.
pub fn verify_server(chain: &str, ca: &str, address: IpAddr) -> Result<(), Error> {
    let chain = der_chain(chain);
    let (leaf, intermediates) = chain.split_first().ok_or(Error::NoCertificatesPresented)?;
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let verifier = WebPkiServerVerifier::builder_with_provider(root_store(ca).into(), provider)
        .build()
        .map_err(|error| Error::General(error.to_string()))?;
    verifier.verify_server_cert(leaf, intermediates, &address.into(), &[], UnixTime::now())?;
    Ok(())
}

pub fn error_kind(error: &Error) -> ErrorKind {
    use CertificateError::{BadSignature, UnknownIssuer};
    match error {
        Error::InvalidCertificate(UnknownIssuer | BadSignature) => ErrorKind::UntrustedCertificate,
        _ => ErrorKind::Other,
    }
}
