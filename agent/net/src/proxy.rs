//! Which proxy a connection goes through. It is a value that callers hand on: nothing in this crate
//! reads a file or the environment to find one.

use std::fmt;
use std::sync::Arc;

use http::Uri;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use ipnet::Ipv4Net;
use model::cluster::Connection;
use model::proxy::Proxy;
use model::{Result, Secret};
use reqwest::Url;
use tokio::net::TcpStream;
use tower::ServiceExt;

use crate::defaults::CONNECT_TIMEOUT;
use crate::dial::{already_connected, dial};
use crate::failure;

/// Cheap to clone.
#[derive(Clone)]
pub struct ProxyConfig(Arc<Rules>);

struct Rules {
    settings: Proxy,
    https: Option<Server>,
    http: Option<Server>,
    ca_pem: Result<Option<String>>,
}

struct Server {
    /// With any credentials.
    url: Url,
    /// Knows the exemptions.
    matcher: Matcher,
}

impl Server {
    fn parse(url: &Secret, no_proxy: &str) -> Option<Self> {
        // The matcher would apply it to names, and not to addresses.
        if no_proxy == "*" {
            return None;
        }
        let matcher = Matcher::builder().all(url.expose()).no(no_proxy).build();
        Some(Self { url: url.expose().parse().ok()?, matcher })
    }

    /// `host:port`, which is safe to show.
    fn address(&self) -> String {
        let host = self.url.host_str().unwrap_or_default();
        format!("{host}:{}", self.url.port_or_known_default().unwrap_or(80))
    }
}

impl ProxyConfig {
    /// No proxy at all.
    pub fn direct() -> Self {
        Self::new(Proxy::default(), Ok(None))
    }

    /// `ca_pem` is the text of `caFile`. A failure to read it shows only once a client needs it, so
    /// that it stops no work that has no use for it.
    pub fn new(settings: Proxy, ca_pem: Result<Option<String>>) -> Self {
        let no_proxy = settings.exemptions();
        let server = |url: &Option<Secret>| Server::parse(url.as_ref()?, &no_proxy);
        let https = server(&settings.https);
        let http = server(&settings.http);
        Self(Arc::new(Rules { settings, https, http, ca_pem }))
    }

    /// Also exempts the networks of the cluster and the overlay.
    #[must_use]
    pub fn bypassing(&self, cluster: &Connection, overlay_cidrs: &[Ipv4Net]) -> Self {
        Self::new(self.0.settings.bypassing(cluster, overlay_cidrs), self.0.ca_pem.clone())
    }

    pub fn settings(&self) -> &Proxy {
        &self.0.settings
    }

    /// The CAs to trust beside the machine's.
    pub fn ca_pem(&self) -> Result<Option<&str>> {
        self.0.ca_pem.as_ref().map(Option::as_deref).map_err(Clone::clone)
    }

    fn choose(&self, target: &Uri) -> Option<(&Server, Intercept)> {
        let server =
            if target.scheme_str() == Some("https") { &self.0.https } else { &self.0.http };
        let server = server.as_ref()?;
        Some((server, server.matcher.intercept(target)?))
    }

    /// The `host:port` of the proxy for a URL, which is safe to show.
    pub fn address_for(&self, url: &str) -> Option<String> {
        let (server, _) = self.choose(&url.parse().ok()?)?;
        Some(server.address())
    }

    pub(crate) fn for_reqwest(&self) -> reqwest::Proxy {
        let config = self.clone();
        reqwest::Proxy::custom(move |target| {
            let (server, _) = config.choose(&target.as_str().parse().ok()?)?;
            Some(server.url.clone())
        })
    }

    /// A connection to `host:port` for TLS, through the proxy unless that host is exempt.
    pub async fn dial(&self, target: &str) -> Result<TcpStream> {
        let Ok(uri) = format!("https://{target}").parse::<Uri>() else { return dial(target).await };
        let Some((server, intercept)) = self.choose(&uri) else { return dial(target).await };
        let proxy = server.address();
        let stream = dial(&proxy)
            .await
            .map_err(|problem| problem.during(format!("cannot reach the proxy {proxy}")))?;
        let connector = already_connected(TokioIo::new(stream));
        let mut tunnel = Tunnel::new(intercept.uri().clone(), connector);
        if let Some(credentials) = intercept.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        match tokio::time::timeout(CONNECT_TIMEOUT, tunnel.oneshot(uri)).await {
            Ok(Ok(stream)) => Ok(stream.into_inner()),
            Ok(Err(error)) => Err(failure::tunnel_failed(&proxy, target, &error.to_string())),
            Err(_) => Err(failure::tunnel_failed(&proxy, target, "it did not answer")),
        }
    }
}

/// Leaves out the credentials.
impl fmt::Debug for ProxyConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProxyConfig")
            .field("https", &self.0.https.as_ref().map(Server::address))
            .field("http", &self.0.http.as_ref().map(Server::address))
            .finish_non_exhaustive()
    }
}
