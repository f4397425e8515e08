//! Runs the Kubernetes client over nodegraft's own HTTP client.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use kube::client::{Body, ConfigExt};
use model::cluster::Connection;
use model::{Problem, Result, Secret};
use net::{ApiRoute, ClusterProxy, Http, KubeconfigRoute, ProxyConfig};
use rustls::pki_types::{CertificateDer, ServerName};
use tower::{BoxError, ServiceBuilder};

use crate::kubeconfig;

/// Gives a bearer token for each request.
pub type TokenSource = Arc<dyn Fn() -> BoxFuture<'static, Result<Secret>> + Send + Sync>;

pub enum ClientAuth {
    Tokens(TokenSource),
    /// With its key, in PEM. Without one the client is unauthenticated.
    Certificate(Option<Secret>),
}

/// For the head of a reply. A watch's body may take as long as it likes.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(20);

async fn send(
    http: Http,
    request: http::Request<Body>,
) -> Result<http::Response<reqwest::Body>, BoxError> {
    let (parts, body) = request.into_parts();
    let body = body.collect_bytes().await?;
    let began = Instant::now();
    loop {
        let request = http.request(parts.method.clone(), &parts.uri.to_string());
        let request = request.headers(parts.headers.clone()).body(body.clone());
        let reply = tokio::time::timeout(RESPONSE_TIMEOUT, http.send(request)).await??;
        // A budget that forbids an eviction answers alike, and its caller wants to know.
        let is_eviction = parts.uri.path().ends_with("/eviction");
        match retry_after(&reply).filter(|&delay| began.elapsed() + delay < RESPONSE_TIMEOUT) {
            Some(delay) if !is_eviction => tokio::time::sleep(delay).await,
            _ => return Ok(reply.into()),
        }
    }
}

/// An API server that is busy, or whose cache is cold, says when to come back.
fn retry_after(reply: &reqwest::Response) -> Option<Duration> {
    if reply.status() != http::StatusCode::TOO_MANY_REQUESTS {
        return None;
    }
    let seconds: u8 =
        reply.headers().get(http::header::RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds.max(1).into()).mul_f64(1.0 + fastrand::f64() / 2.0))
}

fn open(
    endpoint: &str,
    ca: &str,
    route: Option<&ApiRoute>,
    client_cert: Option<&str>,
    proxy: &ProxyConfig,
) -> Result<(Http, String)> {
    let endpoint = match route {
        Some(ApiRoute::Through { name, .. }) => format!("https://{name}"),
        _ => endpoint.to_owned(),
    };
    Ok((Http::for_cluster(ca, route, client_cert, proxy)?, endpoint))
}

/// Succeeds if this very cluster's API server answers, whatever it says.
pub async fn reach(
    connection: &Connection,
    route: Option<&ApiRoute>,
    timeout: Duration,
    proxy: &ProxyConfig,
) -> Result<()> {
    let (http, endpoint) = open(&connection.endpoint, &connection.ca, route, None, proxy)?;
    http.send(http.get(&format!("{endpoint}/version")).timeout(timeout)).await.map(drop)
}

pub fn with_auth(
    endpoint: &str,
    ca: &str,
    route: Option<&ApiRoute>,
    auth: ClientAuth,
    proxy: &ProxyConfig,
) -> Result<kube::Client> {
    let (tokens, client_cert) = match auth {
        ClientAuth::Tokens(tokens) => (Some(tokens), None),
        ClientAuth::Certificate(client_cert) => (None, client_cert),
    };
    let (http, endpoint) =
        open(endpoint, ca, route, client_cert.as_ref().map(Secret::expose), proxy)?;
    let service = tower::service_fn(move |mut request: http::Request<Body>| {
        let http = http.clone();
        let endpoint = endpoint.clone();
        let tokens = tokens.clone();
        async move {
            *request.uri_mut() = format!("{endpoint}{}", request.uri()).parse()?;
            if let Some(tokens) = tokens {
                authorize(&mut request, &tokens().await?)?;
            }
            send(http, request).await
        }
    });
    Ok(kube::Client::new(service, "default"))
}

fn authorize(request: &mut http::Request<Body>, token: &Secret) -> Result<(), BoxError> {
    let mut header = http::HeaderValue::try_from(format!("Bearer {}", token.expose()))?;
    header.set_sensitive(true);
    request.headers_mut().insert(http::header::AUTHORIZATION, header);
    Ok(())
}

/// For a kubeconfig or a service account. The error is the cause alone.
pub fn from_settings(
    settings: &kube::Config,
    namespace: &str,
    proxy: &ProxyConfig,
) -> Result<kube::Client, String> {
    // kube builds its TLS settings on the default provider.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let mut settings = settings.clone();
    let token_file = take_token_file(&mut settings.auth_info)?;
    let tls = settings.rustls_client_config().map_err(|error| error.to_string())?;
    let route =
        KubeconfigRoute { proxy: proxy_of(&settings)?, server_name: server_name_of(&settings)? };
    let http = Http::for_kubeconfig(tls, route, proxy).map_err(|problem| problem.cause)?;
    let service = ServiceBuilder::new()
        .layer(settings.base_uri_layer())
        .option_layer(settings.auth_layer().map_err(|error| error.to_string())?)
        .layer(settings.extra_headers_layer().map_err(|error| error.to_string())?)
        .service_fn(move |mut request| {
            let http = http.clone();
            // The token may be replaced at any time.
            let token = token_file.as_deref().map(kubeconfig::read_token);
            async move {
                if let Some(token) = token {
                    authorize(&mut request, &token?)?;
                }
                send(http, request).await
            }
        });
    Ok(kube::Client::new(service, namespace))
}

/// The file of the token, if that is the credential. kube would send its bytes as they are, with any
/// byte-order mark or line break.
fn take_token_file(user: &mut kube::config::AuthInfo) -> Result<Option<String>, String> {
    if user.token.is_some() || user.password.is_some() || user.auth_provider.is_some() {
        return Ok(None);
    }
    let Some(path) = user.token_file.take() else { return Ok(None) };
    user.exec = None;
    kubeconfig::read_token(&path).map(|_| Some(path))
}

/// The kubeconfig's `proxy-url`. The error is the cause alone.
pub fn proxy_of(settings: &kube::Config) -> Result<Option<ClusterProxy>, String> {
    let Some(url) = &settings.proxy_url else { return Ok(None) };
    let cluster_ca = settings.root_cert.iter().flatten().cloned().map(CertificateDer::from);
    ClusterProxy::new(url, cluster_ca.collect()).map(Some)
}

fn server_name_of(settings: &kube::Config) -> Result<Option<ServerName<'static>>, String> {
    let Some(name) = &settings.tls_server_name else { return Ok(None) };
    let parsed = ServerName::try_from(name.clone());
    parsed.map(Some).map_err(|_| format!("tls-server-name {name:?} is no host name or IP address"))
}

/// Gets back the explanation of a request that never had an answer.
pub fn own_problem(error: kube::Error) -> Result<Problem, kube::Error> {
    match error {
        kube::Error::Service(error) => {
            error.downcast().map(|ours| *ours).map_err(kube::Error::Service)
        }
        other => Err(other),
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// The status that a caller gets from a server that is busy at first.
    async fn status_of(path: &str) -> u16 {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}{path}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            for status in ["429 Busy\r\nretry-after: 1", "200 OK"] {
                let (mut stream, _) = listener.accept().await.unwrap();
                assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
                let reply = format!("HTTP/1.1 {status}\r\nconnection: close\r\n\r\n");
                stream.write_all(reply.as_bytes()).await.unwrap();
            }
        });
        let request = http::Request::get(url).body(Body::empty()).unwrap();
        send(Http::local().unwrap(), request).await.unwrap().status().as_u16()
    }

    #[tokio::test]
    async fn a_busy_api_server_is_asked_again_but_not_for_an_eviction() {
        assert_eq!((status_of("/nodes").await, status_of("/pods/a/eviction").await), (200, 429));
    }
}
