//! The one HTTP client. Every request goes through it, so names resolve the same way everywhere and
//! DNS, routing and TLS failures are told apart in one place.

mod dial;
mod dns;
mod failure;
pub mod proxy;
mod route;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use model::{Problem, Result};
use reqwest::redirect::Policy;
use reqwest::{Client, ClientBuilder, Method, Request, RequestBuilder, Response, StatusCode};
use rustls::client::WantsClientCert;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ConfigBuilder, RootCertStore};

pub use self::dial::{ApiRoute, dial, dial_from, resolve, resolve_with_port};
pub use self::failure::{explain, tls_kind};
use self::route::RoutedClient;
pub use self::route::{ClusterProxy, Route, dial_via};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const USER_AGENT: &str = concat!("nodegraft/", env!("CARGO_PKG_VERSION"));

#[derive(Debug, Clone)]
pub struct Http {
    client: Client,
    /// Where this is set, `client` only builds requests, and the one in here sends them.
    public: Option<Arc<OnceLock<Result<Client>>>>,
    /// The same, for a kubeconfig that states a [`Route`].
    routed: Option<Arc<RoutedClient>>,
}

impl Http {
    /// Trusts the machine's certificate authorities, or Mozilla's where it has none, and the proxy's.
    /// They are hundreds of files, so they are read at the first request.
    pub fn public() -> Result<Self> {
        Ok(Self { public: Some(Arc::default()), ..Self::local()? })
    }

    /// As [`Self::public`], but a reply may take any time to begin.
    pub fn for_uploads() -> Result<Self> {
        Self::build(Self::public_roots()?, |builder| builder.redirect(Policy::none()))
    }

    fn public_roots() -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if roots.is_empty() {
            roots.add_parsable_certificates(
                webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().cloned(),
            );
        }
        roots.add_parsable_certificates(proxy::authorities()?);
        Ok(roots)
    }

    fn public_client() -> Result<Client> {
        let redirects = Policy::custom(|attempt| {
            let was_secure = attempt.previous().iter().any(|url| url.scheme() == "https");
            match attempt.previous().len() {
                _ if was_secure && attempt.url().scheme() != "https" => {
                    attempt.error("it redirects to plain HTTP")
                }
                ..10 => attempt.follow(),
                _ => attempt.error("it redirects in a loop"),
            }
        });
        Self::build(Self::public_roots()?, |builder| {
            builder.redirect(redirects).read_timeout(STALL_TIMEOUT)
        })
        .map(|http| http.client)
    }

    /// Trusts only the cluster's authority. Reads have no time limit, as a watch may be quiet.
    /// `login` is a client certificate and its key, in PEM.
    pub fn for_cluster(ca: &str, detour: Option<&ApiRoute>, login: Option<&str>) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca.as_bytes()).flatten());
        if roots.is_empty() {
            return Err(Problem::new(
                "cannot use the cluster's certificate authority",
                "it holds no valid certificate",
                "Remove spec.cluster.certificateAuthority, or copy it from `aws eks describe-cluster`.",
            ));
        }
        let pair = login.map(str::as_bytes).and_then(|pem| {
            let chain = CertificateDer::pem_slice_iter(pem).flatten().collect();
            let key = PrivateKeyDer::from_pem_slice(pem).ok()?;
            Self::trusting(roots.clone()).with_client_auth_cert(chain, key).ok()
        });
        Self::assemble(
            pair.unwrap_or_else(|| Self::trusting(roots).with_no_client_auth()),
            |builder| {
                let builder = builder.redirect(Policy::none());
                match detour {
                    None => builder,
                    Some(ApiRoute::From(source)) => builder.no_proxy().local_address(*source),
                    Some(ApiRoute::Through { name, servers }) => {
                        builder.no_proxy().resolve_to_addrs(name, servers)
                    }
                }
            },
        )
    }

    /// For plain HTTP to this machine or its own link, which no proxy can reach.
    pub fn local() -> Result<Self> {
        Self::build(RootCertStore::empty(), |builder| {
            builder.no_proxy().redirect(Policy::none()).timeout(Duration::from_secs(15))
        })
    }

    fn build(
        roots: RootCertStore,
        adjust: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Result<Self> {
        Self::assemble(Self::trusting(roots).with_no_client_auth(), adjust)
    }

    fn trusting(roots: RootCertStore) -> ConfigBuilder<rustls::ClientConfig, WantsClientCert> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .expect("the provider supports the default versions")
            .with_root_certificates(roots)
    }

    /// Takes any server's word. It is for fetching an authority that is then held against its hash,
    /// and must be sent no secret.
    pub fn unverified() -> Result<Self> {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let builder = Client::builder().tls_danger_accept_invalid_certs(true);
        Self::finish(builder, |builder| builder.redirect(Policy::none()).timeout(STALL_TIMEOUT))
    }

    /// For an API server whose trust and client certificate come from a kubeconfig.
    pub fn with_tls(tls: rustls::ClientConfig, route: Route) -> Result<Self> {
        if route.is_default() {
            return Self::assemble(tls, |builder| builder.redirect(Policy::none()));
        }
        Ok(Self { routed: Some(Arc::new(RoutedClient::new(tls, route))), ..Self::local()? })
    }

    fn assemble(
        tls: rustls::ClientConfig,
        adjust: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Result<Self> {
        Self::finish(Client::builder().tls_backend_preconfigured(tls), adjust)
    }

    fn finish(
        builder: ClientBuilder,
        adjust: impl FnOnce(ClientBuilder) -> ClientBuilder,
    ) -> Result<Self> {
        let builder = builder
            .dns_resolver(Arc::new(dns::Resolver))
            .proxy(proxy::for_requests())
            .connect_timeout(CONNECT_TIMEOUT)
            .user_agent(USER_AGENT);
        adjust(builder).build().map(|client| Self { client, public: None, routed: None }).map_err(
            |error| {
                Problem::new(
                    "cannot set up HTTP",
                    error.to_string(),
                    "Check HTTPS_PROXY and NO_PROXY.",
                )
            },
        )
    }

    pub fn get(&self, url: &str) -> RequestBuilder {
        self.client.get(url)
    }

    pub fn request(&self, method: Method, url: &str) -> RequestBuilder {
        self.client.request(method, url)
    }

    /// Gives the response whatever its status.
    pub async fn execute(&self, request: Request) -> Result<Response> {
        if let Some(routed) = &self.routed {
            return routed.execute(request).await;
        }
        let url = request.url().clone();
        let client = match &self.public {
            Some(public) => public.get_or_init(Self::public_client).clone()?,
            None => self.client.clone(),
        };
        client.execute(request).await.map_err(|error| explain(&error, &url))
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let request = request.build().map_err(|error| {
            Problem::new("cannot make a request", error.to_string(), "Check the URL.")
        })?;
        self.execute(request).await
    }

    /// Fetches something small into memory, and tries again after a passing failure.
    pub async fn fetch(&self, request: impl Fn() -> RequestBuilder, limit: usize) -> Result<Bytes> {
        retrying(|| async { body(successful(self.send(request()).await?)?, limit).await }).await
    }
}

/// After a redirect, the query may hold a signature.
fn without_query(url: &reqwest::Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

pub fn successful(response: Response) -> Result<Response> {
    let (status, url) = (response.status(), response.url());
    if status.is_success() {
        return Ok(response);
    }
    let what = format!("cannot fetch {}", without_query(url));
    let cause = format!("the server answered HTTP {status}");
    Err(if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
        Problem::new(what, cause, "Try again in a few minutes.").transient()
    } else {
        Problem::new(what, cause, "Check that the file exists and that no proxy blocks it.")
    })
}

pub async fn body(mut response: Response, limit: usize) -> Result<Bytes> {
    let url = response.url().clone();
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| explain(&error, &url))? {
        if bytes.len() + chunk.len() > limit {
            return Err(Problem::new(
                format!("cannot read {}", without_query(&url)),
                format!("it is larger than {limit} bytes"),
                "Check that no proxy or captive portal answers in its place.",
            ));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes.into())
}

/// Makes up to four attempts while the failure is one that may pass.
pub async fn retrying<T, F>(mut attempt: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    for pause in [100, 400, 1600] {
        match attempt().await {
            Err(problem) if problem.is_transient() => {
                tracing::debug!("trying again: {}", problem.one_line());
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
            result => return result,
        }
    }
    attempt().await
}
