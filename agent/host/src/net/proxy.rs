//! The proxy that this process uses: that of the configuration at hand, else the one that the join
//! has saved, else the environment's.

use std::io::Write;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use http::Uri;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use model::proxy::{DECODED_CA, Proxy};
use model::{Problem, Result, paths};
use reqwest::Url;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tempfile::NamedTempFile;
use tokio::net::TcpStream;
use tower::ServiceExt;

use super::route::already_connected;
use super::{CONNECT_TIMEOUT, failure};
use crate::cache::Cache;
use crate::files::{self, Explain};
use crate::store;

/// The outer `None` stands until a configuration is adopted.
static ADOPTED: Mutex<Option<Option<Proxy>>> = Mutex::new(None);

/// From now on a configuration's `proxy` counts, and not the saved one.
pub fn adopt(proxy: Option<Proxy>) {
    *ADOPTED.lock().unwrap_or_else(PoisonError::into_inner) = Some(proxy);
}

/// Goes back to the saved one.
pub fn abandon() {
    *ADOPTED.lock().unwrap_or_else(PoisonError::into_inner) = None;
}

pub fn of_environment() -> Option<Proxy> {
    Proxy::from_variables(|name| std::env::var(name).ok())
}

pub fn current() -> Proxy {
    let adopted = ADOPTED.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let saved = || store::load(Path::new(paths::PROXY), Proxy::FORMAT).ok().flatten();
    adopted.unwrap_or_else(saved).or_else(of_environment).unwrap_or_default()
}

/// The proxy for `target`: its whole URL, and its address and login apart.
fn choose(target: &str) -> Option<(Url, Intercept)> {
    let (proxy, target) = (current(), target.parse::<Uri>().ok()?);
    let url = if target.scheme_str() == Some("https") { &proxy.https } else { &proxy.http };
    let (url, exempt) = (url.as_ref()?.expose(), proxy.exemptions());
    let matcher = Matcher::builder().all(url).no(&exempt).build();
    url.parse().ok().zip(matcher.intercept(&target).filter(|_| exempt != "*"))
}

pub(super) fn for_requests() -> reqwest::Proxy {
    reqwest::Proxy::custom(|target| Some(choose(target.as_str())?.0))
}

/// The `host:port` of the proxy for `target`, which is safe to show.
pub fn serving(target: &str) -> Option<String> {
    choose(target).map(|(url, _)| address(&url))
}

fn address(url: &Url) -> String {
    format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(80))
}

/// A connection to `host:port` for TLS, through the proxy unless that host is exempt.
pub async fn dial(target: &str) -> Result<TcpStream> {
    let url = format!("https://{target}");
    let Some(((proxy, intercept), uri)) = choose(&url).zip(url.parse::<Uri>().ok()) else {
        return super::dial(target).await;
    };
    let proxy = address(&proxy);
    let dialled = super::dial(&proxy).await;
    let stream =
        dialled.map_err(|problem| problem.during(format!("cannot reach the proxy {proxy}")))?;
    let mut tunnel = Tunnel::new(intercept.uri().clone(), already_connected(TokioIo::new(stream)));
    if let Some(login) = intercept.basic_auth() {
        tunnel = tunnel.with_auth(login.clone());
    }
    match tokio::time::timeout(CONNECT_TIMEOUT, tunnel.oneshot(uri)).await {
        Ok(Ok(stream)) => Ok(stream.into_inner()),
        Ok(Err(error)) => Err(failure::not_passed_on(&proxy, target, &error.to_string())),
        Err(_) => Err(failure::not_passed_on(&proxy, target, "it did not answer")),
    }
}

fn private_pem() -> Result<Option<(String, Vec<u8>)>> {
    let Some(path) = current().ca_file else { return Ok(None) };
    let pem = std::fs::read(&path).or_explain("read spec.proxy.caFile", Path::new(&path));
    let pem = pem.map(|bytes| model::text::decode(&bytes).into_owned().into_bytes());
    if !pem.as_deref().is_ok_and(has_certificate)
        && let Some(kept) = kept_pem(&path)
    {
        return Ok(Some((path, kept)));
    }
    Ok(Some((path, pem?)))
}

fn has_certificate(pem: &[u8]) -> bool {
    CertificateDer::pem_slice_iter(pem).flatten().next().is_some()
}

fn kept_pem(path: &str) -> Option<Vec<u8>> {
    std::fs::read(Cache::new(paths::CACHE).find_named(path)?).ok()
}

/// A node must not lose its credentials because somebody has moved `caFile`.
pub fn keep_authorities() -> Result<()> {
    match private_pem() {
        Ok(Some((path, pem)))
            if has_certificate(&pem) && kept_pem(&path).as_ref() != Some(&pem) =>
        {
            Cache::new(paths::CACHE).keep_named(&path, &pem).map(drop)
        }
        _ => Ok(()),
    }
}

/// The text of `caFile`, where a program without our decoder could not read the file itself. While
/// the file is away, a copy that was made of it stays.
pub fn decoded_ca(proxy: Option<&Proxy>) -> Option<String> {
    let Ok(bytes) = std::fs::read(proxy?.ca_file.as_ref()?) else {
        return std::fs::read_to_string(DECODED_CA).ok();
    };
    let text = model::text::decode(&bytes);
    (text.as_bytes() != bytes).then(|| text.into_owned())
}

/// The authorities in `caFile`.
pub(super) fn authorities() -> Result<Vec<CertificateDer<'static>>> {
    let Some((path, pem)) = private_pem()? else { return Ok(Vec::new()) };
    let found: Vec<_> = CertificateDer::pem_slice_iter(&pem).flatten().collect();
    if found.is_empty() {
        return Err(Problem::new(
            format!("cannot use spec.proxy.caFile {path}"),
            "it holds no certificate in PEM",
            "Convert it with `openssl x509 -inform der`.",
        ));
    }
    Ok(found)
}

/// Those and the machine's in one file, for a program that takes only one. Anyone may read it.
pub(crate) fn trust_file() -> Result<Option<NamedTempFile>> {
    const OWN: [&str; 3] = [
        "/etc/ssl/certs/ca-certificates.crt",
        "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
        "/etc/pki/tls/certs/ca-bundle.crt",
    ];
    let Some((_, private)) = private_pem()? else { return Ok(None) };
    let own = OWN.iter().find_map(|path| std::fs::read(path).ok()).unwrap_or_default();
    let folder = std::env::temp_dir();
    let mut file = NamedTempFile::new().or_explain("write in", &folder)?;
    file.write_all(&[own, private].join(&b'\n')).or_explain("write in", &folder)?;
    files::set_mode(file.path(), 0o644).map(|()| Some(file))
}
