//! The stand-in's port. Any local process can dial it, so it has a token and a certificate of its own,
//! which last for one outage and which only root can read.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::StreamExt;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use model::{Problem, Result, Secret};
use reqwest::Body;
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::api::{Reply, SavedApi};
use super::late_pods::LatePods;

const MAX_BODY_BYTES: usize = 1 << 20;
const MAX_HEAD_BYTES: usize = 16 << 10;
/// kubelet has one for each Secret and ConfigMap that it watches.
const MAX_CONNECTIONS: usize = 4096;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Server {
    listener: TcpListener,
    tls: TlsAcceptor,
    authorization: Secret,
    late_pods: LatePods,
    pub kubeconfig: Secret,
}

fn cannot_start(error: impl ToString) -> Problem {
    Problem::new(
        "cannot serve the saved pods",
        error.to_string(),
        "Check that the loopback interface is up.",
    )
}

impl Server {
    pub async fn bind() -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(cannot_start)?;
        let address = listener.local_addr().map_err(cannot_start)?;
        // It is valid from 1975, since a machine may boot with no idea of the time.
        let identity =
            rcgen::generate_simple_self_signed([address.ip().to_string()]).map_err(cannot_start)?;
        let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|tls| {
                tls.with_no_client_auth().with_single_cert(vec![identity.cert.der().clone()], key)
            })
            .map_err(cannot_start)?;
        let token = uuid::Uuid::new_v4().simple().to_string();
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "saved", "cluster": {
                "server": format!("https://{address}"),
                "certificate-authority-data": BASE64_STANDARD.encode(identity.cert.pem()),
            }}],
            "users": [{"name": "kubelet", "user": {"token": token}}],
            "contexts": [{"name": "saved", "context": {"cluster": "saved", "user": "kubelet"}}],
            "current-context": "saved",
        });
        Ok(Self {
            listener,
            tls: Arc::new(tls).into(),
            authorization: Secret::new(format!("Bearer {token}")),
            late_pods: LatePods::default(),
            kubeconfig: Secret::new(kubeconfig.to_string()),
        })
    }

    /// Dropping it closes every connection.
    pub async fn serve(&self, api: &SavedApi<'_>) {
        let clients = futures::stream::repeat(()).then(|()| self.listener.accept());
        let serve = async |client| match client {
            Ok((stream, _)) => self.serve_client(api, stream).await,
            Err(_) => sleep(Duration::from_millis(100)).await,
        };
        tokio::join!(
            clients.for_each_concurrent(MAX_CONNECTIONS, serve),
            self.late_pods.follow(api)
        );
    }

    async fn serve_client(&self, api: &SavedApi<'_>, stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, self.tls.accept(stream)).await else {
            return;
        };
        let answer = async |request| Ok::<_, Infallible>(self.answer(api, request).await);
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).max_buf_size(MAX_HEAD_BYTES);
        let service = hyper::service::service_fn(&answer);
        let _ = http.serve_connection(TokioIo::new(stream), service).await;
    }

    async fn answer(&self, api: &SavedApi<'_>, request: Request<Incoming>) -> Response<Body> {
        let (head, body) = request.into_parts();
        let given = head.headers.get(header::AUTHORIZATION).map_or(&[][..], HeaderValue::as_bytes);
        let expected = self.authorization.expose().as_bytes();
        if aws_lc_rs::constant_time::verify_slices_are_equal(given, expected).is_err() {
            let mut refusal = response(StatusCode::UNAUTHORIZED, Body::default());
            refusal.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            return refusal;
        }
        if head.uri.path() == "/api/v1/pods" && !head.uri.to_string().contains("watch=") {
            // The list must go by the run of kubelet that asks for it.
            while !self.late_pods.look(api).await {
                sleep(Duration::from_millis(100)).await;
            }
        }
        let body = Limited::new(body, MAX_BODY_BYTES).collect().await;
        let body = body.ok().and_then(|body| serde_json::from_slice(&body.to_bytes()).ok());
        match api.answer(&head.method, &head.uri, body.unwrap_or_default()) {
            Reply::Json(code, object) => response(code, object.to_string().into()),
            Reply::LatePods => response(StatusCode::OK, Body::wrap_stream(self.late_pods.watch())),
            Reply::Silence => {
                let nothing = futures::stream::pending::<std::io::Result<Vec<u8>>>();
                response(StatusCode::OK, Body::wrap_stream(nothing))
            }
        }
    }
}

fn response(code: StatusCode, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = code;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
