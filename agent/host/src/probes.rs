//! Questions about the machine that no pass has to ask.

use std::net::IpAddr;
use std::path::Path;

use jiff::Timestamp;
use model::{ErrorKind, Problem, Result};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};

use crate::files;
use crate::process::Command;

/// What a command prints, or why it printed nothing.
pub async fn transcript(program: &str, arguments: &[&str]) -> String {
    match Command::new(program, arguments).output().await {
        Ok(output) => output.stdout + &output.stderr,
        Err(problem) => problem.one_line(),
    }
}

/// Whether the kernel counts its clock as kept in step, by whichever program.
pub async fn clock_is_synchronized() -> bool {
    let said = Command::new("timedatectl", ["show", "--property=NTPSynchronized"]).answer().await;
    said.is_some_and(|said| said.trim().ends_with("=yes"))
}

/// The soft limit of this process with that name in `/proc/self/limits`. `None` is no limit.
pub fn limit(name: &str) -> Option<u64> {
    let table = std::fs::read_to_string("/proc/self/limits").ok()?;
    table.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

/// When the first of the certificates in a PEM file expires.
pub fn first_expiry(path: &Path) -> Option<Timestamp> {
    let all = crate::certificates::read(&model::text::decode(&std::fs::read(path).ok()?));
    all.into_iter().map(|one| one.until).min()
}

/// Whether the file holds a certificate that none of these authorities has signed.
pub fn is_of_another_authority(path: &Path, ca: &str) -> bool {
    // The chain is judged before the name is.
    let verdict = verify_server(path, ca, std::net::Ipv4Addr::UNSPECIFIED.into(), "");
    verdict.is_err_and(|problem| problem.kind == ErrorKind::UntrustedCertificate)
}

/// Checks a server's certificate as the API server would when it dials `address`.
pub fn verify_server(path: &Path, ca: &str, address: IpAddr, fix: &str) -> Result<()> {
    let refuse =
        |cause: String| Problem::new(format!("cannot trust {}", path.display()), cause, fix);
    let pem = files::read(path)?.ok_or_else(|| refuse("it does not exist".into()))?;
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&pem).flatten().collect();
    let (leaf, rest) =
        chain.split_first().ok_or_else(|| refuse("it holds no certificate".into()))?;
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca.as_bytes()).flatten());
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build();
    let verifier = verifier.map_err(|error| refuse(error.to_string()))?;
    let verdict = verifier.verify_server_cert(leaf, rest, &address.into(), &[], UnixTime::now());
    verdict
        .map(drop)
        .map_err(|error| refuse(error.to_string()).with_kind(crate::net::tls_kind(&error)))
}
