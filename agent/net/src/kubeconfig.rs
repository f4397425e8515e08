//! Connections to an API server as a kubeconfig describes them: through a proxy of its own, or with
//! a TLS name that is not the URL's. reqwest cannot send one name to a proxy and another in TLS.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use http::Uri;
use hyper_rustls::{
    DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, MaybeHttpsStream,
    ResolveServerName,
};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use model::{Problem, Result};
use rustls::ClientConfig;
use rustls::pki_types::{CertificateDer, ServerName};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{ServiceExt, service_fn};

use crate::defaults::{CONNECT_TIMEOUT, USER_AGENT};
use crate::dial::{already_connected, dial};
use crate::proxy::ProxyConfig;
use crate::{failure, tls};

/// It has TLS of its own where it leads through an `https://` proxy.
type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;
type Connector = HttpsConnector<BoxCloneSyncService<Uri, Stream, Problem>>;

/// A kubeconfig's `proxy-url`. It is used whatever the environment's variables say.
#[derive(Clone)]
pub struct ClusterProxy {
    server: Intercept,
    /// kubectl checks an `https://` proxy against the cluster's CA, so that is trusted too.
    extra_cas: Vec<CertificateDer<'static>>,
}

impl ClusterProxy {
    /// The error is the cause alone, and never quotes the URL, which may hold a password.
    pub fn new(url: &Uri, extra_cas: Vec<CertificateDer<'static>>) -> Result<Self, String> {
        let is_known = matches!(url.scheme_str(), Some("http" | "https" | "socks5" | "socks5h"));
        let matcher = Matcher::builder().all(url.to_string()).build();
        match matcher.intercept(&Uri::from_static("https://any")) {
            Some(server) if is_known => Ok(Self { server, extra_cas }),
            _ => Err("proxy-url must begin with http://, https:// or socks5://".into()),
        }
    }

    async fn tunnel(&self, target: &str) -> Result<Stream> {
        let proxy = address(self.server.uri());
        let refused = |detail: &str| {
            failure::tunnel_failed(&proxy, target, detail).fixed_by(
                "Check proxy-url in the kubeconfig, with any user:password@ in it, and that the proxy allows the API server.",
            )
        };
        let uri: Uri =
            format!("https://{target}").parse().map_err(|_| refused("it is no address"))?;
        let stream = self.connect().await.map_err(|problem| {
            problem
                .during(format!("cannot reach the proxy {proxy}"))
                .fixed_by("Check proxy-url in the kubeconfig, and that the proxy runs.")
        })?;
        match tokio::time::timeout(CONNECT_TIMEOUT, self.handshake(stream, uri)).await {
            Ok(result) => result.map_err(|detail| refused(&detail)),
            Err(_) => Err(refused("it did not answer")),
        }
    }

    /// To the proxy itself.
    async fn connect(&self) -> Result<Stream> {
        let uri = self.server.uri();
        let tcp = dial(&address(uri)).await?;
        keep_alive(&tcp);
        let tcp = TokioIo::new(tcp);
        if uri.scheme_str() != Some("https") {
            return Ok(MaybeHttpsStream::Http(tcp));
        }
        let mut roots = tls::public_roots(&ProxyConfig::direct())?;
        roots.add_parsable_certificates(self.extra_cas.iter().cloned());
        let handshake = HttpsConnector::from((already_connected(tcp), tls::trusting(roots)))
            .oneshot(uri.clone());
        match tokio::time::timeout(CONNECT_TIMEOUT, handshake).await {
            Ok(result) => result.map_err(|error| failure::explain_kubeconfig(&*error, uri)),
            Err(error) => Err(failure::explain_kubeconfig(&error, uri)),
        }
    }

    /// Asks the proxy for `target`. The error is the cause alone.
    async fn handshake(&self, stream: Stream, target: Uri) -> Result<Stream, String> {
        let proxy = self.server.uri().clone();
        if matches!(proxy.scheme_str(), Some("socks5" | "socks5h")) {
            let mut socks = SocksV5::new(proxy, already_connected(stream));
            if let Some((user, password)) = self.server.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            return socks.oneshot(target).await.map_err(|error| error.to_string());
        }
        let mut tunnel = Tunnel::new(proxy, already_connected(stream));
        if let Some(credentials) = self.server.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        tunnel.oneshot(target).await.map_err(|error| error.to_string())
    }
}

/// A connection to `host:port`, which is direct unless a proxy is given.
pub async fn dial_via(
    proxy: Option<&ClusterProxy>,
    target: &str,
) -> Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>> {
    let stream = match proxy {
        Some(proxy) => proxy.tunnel(target).await?,
        None => MaybeHttpsStream::Http(TokioIo::new(dial(target).await?)),
    };
    Ok(TokioIo::new(stream))
}

/// `host:port`, with the scheme's port where the URL has none.
fn address(uri: &Uri) -> String {
    let usual_port = match uri.scheme_str() {
        Some("https") => 443,
        Some("socks5" | "socks5h") => 1080,
        _ => 80,
    };
    format!("{}:{}", uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(usual_port))
}

/// What a kubeconfig says about the route to its server.
#[derive(Clone, Default)]
pub struct KubeconfigRoute {
    /// Without one, the client's [`ProxyConfig`] applies.
    pub proxy: Option<ClusterProxy>,
    /// It is sent in the TLS handshake, and the certificate must have it.
    pub server_name: Option<ServerName<'static>>,
}

impl KubeconfigRoute {
    pub(crate) fn is_default(&self) -> bool {
        self.proxy.is_none() && self.server_name.is_none()
    }
}

#[derive(Debug, Clone)]
pub(crate) struct KubeconfigClient(Client<Connector, reqwest::Body>);

impl KubeconfigClient {
    pub fn new(tls: ClientConfig, route: KubeconfigRoute, fallback: ProxyConfig) -> Self {
        let server_name: Arc<dyn ResolveServerName + Send + Sync> = match route.server_name {
            Some(name) => Arc::new(FixedServerNameResolver::new(name)),
            None => Arc::new(DefaultServerNameResolver::default()),
        };
        let dialer = service_fn(move |server| open(route.proxy.clone(), fallback.clone(), server));
        let connector =
            HttpsConnector::new(BoxCloneSyncService::new(dialer), tls, false, server_name);
        Self(Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector))
    }

    pub async fn execute(&self, request: reqwest::Request) -> Result<reqwest::Response> {
        let mut request =
            http::Request::try_from(request).map_err(|error| failure::invalid_request(&error))?;
        let user_agent = http::HeaderValue::from_static(USER_AGENT);
        request.headers_mut().entry(http::header::USER_AGENT).or_insert(user_agent);
        let uri = request.uri().clone();
        match self.0.request(request).await {
            Ok(response) => Ok(response.map(reqwest::Body::wrap).into()),
            Err(error) => Err(failure::explain_kubeconfig(&error, &uri)),
        }
    }
}

fn open(
    proxy: Option<ClusterProxy>,
    fallback: ProxyConfig,
    server: Uri,
) -> BoxFuture<'static, Result<Stream>> {
    async move {
        let target = address(&server);
        let Some(proxy) = proxy else {
            let tcp = fallback.dial(&target).await?;
            keep_alive(&tcp);
            return Ok(MaybeHttpsStream::Http(TokioIo::new(tcp)));
        };
        proxy.tunnel(&target).await
    }
    .boxed()
}

/// A watch may be quiet for minutes, and must notice a dead connection meanwhile.
fn keep_alive(tcp: &TcpStream) {
    let interval = Duration::from_secs(15);
    let probes = TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(3);
    let _ = SockRef::from(tcp).set_tcp_keepalive(&probes);
}
