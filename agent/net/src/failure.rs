//! Says at which layer a request failed, because each layer has its own fix.

use std::error::Error;
use std::io::{self, ErrorKind};

use model::Problem;
use reqwest::Url;
use rustls::CertificateError;

use crate::dns::{self, Unresolved};

/// Never quotes the URL's path or query, which may hold a signature. `proxy` is the address of
/// the one that the request went through.
pub fn explain(error: &reqwest::Error, url: &Url, proxy: Option<&str>) -> Problem {
    let host = url.host_str().unwrap_or_default();
    let port = url.port_or_known_default().unwrap_or_default();
    let causes = causes(error);
    let detail = causes.last().map_or_else(|| "the request failed".to_owned(), ToString::to_string);

    if let Some(Unresolved { name, cause }) = causes.iter().find_map(|cause| cause.downcast_ref()) {
        return unresolved(name, cause);
    }
    if let Some(tls) = causes.iter().find_map(|cause| cause.downcast_ref::<rustls::Error>()) {
        let (cause, fix) = tls_failure(tls);
        return Problem::new(format!("TLS handshake with {host} failed"), cause, fix)
            .with_kind(pki::error_kind(tls));
    }
    if error.is_redirect() {
        return Problem::new(
            format!("cannot follow {host}"),
            detail,
            "Check the server and any proxy.",
        );
    }
    let kind = causes.iter().rev().find_map(|cause| cause.downcast_ref()).map(io::Error::kind);
    // hyper-util does not export the type of this error.
    let in_tunnel = causes.iter().any(|cause| cause.to_string().starts_with("tunnel error"));
    if (in_tunnel || (error.is_connect() && error.is_timeout()))
        && let Some(proxy) = proxy
    {
        return tunnel_failed(proxy, &format!("{host}:{port}"), &detail);
    }
    if error.is_connect() {
        return connect_failed(
            host,
            port,
            if error.is_timeout() { Some(ErrorKind::TimedOut) } else { kind },
            &detail,
        );
    }
    connection_lost(host, if error.is_timeout() { "it stalled".into() } else { detail })
}

/// For a request that a kubeconfig routes. Failures up to the TCP connection are explained already.
pub fn explain_kubeconfig(error: &(dyn Error + 'static), requested: &http::Uri) -> Problem {
    let host = requested.host().unwrap_or_default();
    let mut causes = causes(error);
    causes.insert(0, error);
    if let Some(problem) = causes.iter().find_map(|cause| cause.downcast_ref::<Problem>()) {
        return problem.clone();
    }
    if let Some(tls) = causes.iter().find_map(|cause| cause.downcast_ref::<rustls::Error>()) {
        return Problem::new(
            format!("TLS handshake with {host} failed"),
            tls_failure(tls).0,
            "Check tls-server-name, certificate-authority and proxy-url in the kubeconfig.",
        );
    }
    connection_lost(host, causes.last().map(ToString::to_string).unwrap_or_default())
}

pub fn invalid_request(error: &reqwest::Error) -> Problem {
    Problem::new("cannot make a request", error.to_string(), "Check the URL.")
}

fn connection_lost(host: &str, cause: String) -> Problem {
    Problem::new(
        format!("the connection to {host} broke off"),
        cause,
        "Check the link and its MTU, then run the command again.",
    )
    .transient()
}

/// hyper-util tells a refusal from a demand for credentials only in `detail`, so a test pins both.
pub fn tunnel_failed(proxy: &str, target: &str, detail: &str) -> Problem {
    let what = format!("cannot reach {target} through the proxy {proxy}");
    match detail.trim_start_matches("tunnel error: ") {
        "proxy authorization required" => Problem::new(
            what,
            "the proxy wants credentials, or other ones (HTTP 407)",
            "Write them as http://user:password@proxy:port, in spec.proxy.https or HTTPS_PROXY.",
        ),
        "unsuccessful" => Problem::new(
            what,
            "the proxy forbids that host, or cannot reach it",
            "Allow it at the proxy. If this machine reaches it directly, add it to spec.proxy.noProxy.",
        )
        .transient(),
        cause => Problem::new(what, cause, "Check that the proxy runs, and that this machine reaches it.")
            .transient(),
    }
}

pub fn unresolved(name: &str, cause: &str) -> Problem {
    Problem::new(format!("DNS lookup of {name} failed"), cause, dns::advice(name))
}

pub fn connect_failed(host: &str, port: u16, kind: Option<ErrorKind>, detail: &str) -> Problem {
    let because = |cause: &str| {
        Problem::new(
            format!("cannot connect to {host} on port {port}"),
            cause,
            format!("Check the routes, and that firewalls and any proxy allow TCP {port} to it."),
        )
    };
    match kind {
        Some(ErrorKind::NetworkUnreachable | ErrorKind::HostUnreachable) => {
            because("there is no route to it (unreachable)")
        }
        Some(ErrorKind::ConnectionRefused) => because("the connection was refused").transient(),
        Some(ErrorKind::TimedOut) => {
            because("the connection timed out; a firewall or a missing route drops the packets")
        }
        _ => because(detail).transient(),
    }
}

/// The chain of causes below `error`. An I/O error hides the one that it wraps, so that is added.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> Vec<&'a (dyn Error + 'static)> {
    let next = |&cause: &&'a (dyn Error + 'static)| {
        let wrapped = cause.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
        wrapped.map(|inner| inner as &(dyn Error + 'static)).or_else(|| cause.source())
    };
    std::iter::successors(next(&error), next).collect()
}

fn tls_failure(error: &rustls::Error) -> (String, &'static str) {
    use CertificateError::{
        BadSignature, Expired, ExpiredContext, NotValidYet, NotValidYetContext, UnknownIssuer,
    };
    match error {
        rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature) => (
            "its certificate is not signed by a trusted CA".into(),
            "If a proxy inspects TLS, name its CA in spec.proxy.caFile. An API server must be exempt from \
             inspection; for one, also check spec.cluster.certificateAuthority.",
        ),
        rustls::Error::InvalidCertificate(
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. },
        ) => (
            format!("by this machine's clock its certificate is out of date ({error})"),
            "Check the clock with `date`, and switch NTP on: `timedatectl set-ntp true`.",
        ),
        _ => (error.to_string(), "Check that no proxy or captive portal answers in its place."),
    }
}
