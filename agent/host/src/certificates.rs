//! Certificate files.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use artifacts::files;
use jiff::Timestamp;
use model::{ErrorKind, Problem, Result, text};
use pki::Certificate;

/// When the first of the certificates in a PEM file expires.
pub fn first_expiry(path: &Path) -> Option<Timestamp> {
    let all = Certificate::all_in(&text::decode(&std::fs::read(path).ok()?));
    all.iter().map(|certificate| certificate.not_after).min()
}

/// Whether the file holds a certificate that none of these CAs has signed.
pub fn is_from_another_ca(path: &Path, ca: &str) -> bool {
    // The chain is checked before the name is.
    verify_server(path, ca, Ipv4Addr::UNSPECIFIED.into(), "")
        .is_err_and(|problem| problem.kind == ErrorKind::UntrustedCertificate)
}

/// Checks a server's certificate as the API server would when it dials `address`.
pub fn verify_server(path: &Path, ca: &str, address: IpAddr, fix: &str) -> Result<()> {
    let refuse = |cause: &str| Problem::new(format!("cannot trust {}", path.display()), cause, fix);
    let bytes = files::read(path)?.ok_or_else(|| refuse("it does not exist"))?;
    let pem = text::decode(&bytes);
    if pki::der_chain(&pem).is_empty() {
        return Err(refuse("it holds no certificate"));
    }
    pki::verify_server(&pem, ca, address)
        .map_err(|error| refuse(&error.to_string()).with_kind(pki::error_kind(&error)))
}
