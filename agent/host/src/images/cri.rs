//! The Container Runtime Interface: the connection, health and images.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hyper_util::rt::TokioIo;
use model::{Problem, Result, paths};
use tokio::net::UnixStream;
use tonic::metadata::MetadataValue;
use tonic::transport::Endpoint;
use tonic::{Code, Status};

use super::RegistryCredentials;

/// Field numbers are those of Kubernetes' `runtime.v1` API.
#[derive(Clone, PartialEq, prost::Message)]
struct ImageSpec {
    #[prost(string, tag = "1")]
    image: String,
}

#[derive(Clone, PartialEq, prost::Message)]
struct AuthConfig {
    #[prost(string, tag = "1")]
    username: String,
    #[prost(string, tag = "2")]
    password: String,
}

/// `ImageStatusRequest` when it has no `auth`, and `PullImageRequest`.
#[derive(Clone, PartialEq, prost::Message)]
struct ImageRequest {
    #[prost(message, optional, tag = "1")]
    image: Option<ImageSpec>,
    #[prost(message, optional, tag = "2")]
    auth: Option<AuthConfig>,
}

/// Field 1 is the image's record in `ImageStatusResponse`, and its name in `PullImageResponse`.
#[derive(Clone, PartialEq, prost::Message)]
struct ImageResponse {
    #[prost(bytes = "vec", optional, tag = "1")]
    image: Option<Vec<u8>>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct VerboseRequest {
    #[prost(message, required, tag = "1")]
    image: ImageSpec,
    #[prost(bool, tag = "2")]
    verbose: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
struct VerboseResponse {
    /// Its first field is the image's ID.
    #[prost(message, optional, tag = "1")]
    image: Option<ImageSpec>,
    #[prost(btree_map = "string, string", tag = "2")]
    info: BTreeMap<String, String>,
}

pub struct ImageDetails {
    pub name: String,
    pub id: String,
    /// The name of its snapshot.
    pub chain_id: String,
    pub command: Vec<String>,
    pub env: Vec<String>,
}

/// Where CRI keeps its images and containers.
pub(super) const KUBERNETES_NAMESPACE: &str = "k8s.io";

const STATUS: &str = "/runtime.v1.ImageService/ImageStatus";
const PULL: &str = "/runtime.v1.ImageService/PullImage";

pub(super) async fn exchange<Request, Reply>(
    method: &'static str,
    request: Request,
    timeout: Duration,
) -> Result<Reply, Status>
where
    Request: prost::Message + 'static,
    Reply: prost::Message + Default + 'static,
{
    exchange_in(KUBERNETES_NAMESPACE, method, request, timeout).await
}

/// containerd's own API is on the same socket, and needs the `namespace`.
pub(super) async fn exchange_in<Request, Reply>(
    namespace: &'static str,
    method: &'static str,
    request: Request,
    timeout: Duration,
) -> Result<Reply, Status>
where
    Request: prost::Message + 'static,
    Reply: prost::Message + Default + 'static,
{
    let dial = tower::service_fn(|_| async {
        UnixStream::connect(paths::CONTAINERD_SOCKET).await.map(TokioIo::new)
    });
    let channel = Endpoint::from_static("http://containerd").connect_with_connector_lazy(dial);
    let mut client = tonic::client::Grpc::new(channel).max_decoding_message_size(16 << 20);
    let call = async {
        client.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
        let path = http::uri::PathAndQuery::from_static(method);
        let codec = tonic_prost::ProstCodec::default();
        let mut request = tonic::Request::new(request);
        request
            .metadata_mut()
            .insert("containerd-namespace", MetadataValue::from_static(namespace));
        Ok(client.unary(request, path, codec).await?.into_inner())
    };
    let timed_out = || Status::deadline_exceeded(format!("no answer in {} s", timeout.as_secs()));
    tokio::time::timeout(timeout, call).await.unwrap_or_else(|_| Err(timed_out()))
}

async fn call(
    method: &'static str,
    name: &str,
    credentials: Option<&RegistryCredentials>,
) -> Result<bool, Status> {
    let request = ImageRequest {
        image: Some(ImageSpec { image: name.to_owned() }),
        auth: credentials.map(|credentials| AuthConfig {
            username: credentials.username.clone(),
            password: credentials.password.expose().to_owned(),
        }),
    };
    let timeout = Duration::from_secs(if method == PULL { 300 } else { 5 });
    Ok(exchange::<_, ImageResponse>(method, request, timeout).await?.image.is_some())
}

/// Asks for the runtime's status, as kubelet does. The error is what came instead of an answer.
pub async fn health() -> Result<(), String> {
    let answer = exchange("/runtime.v1.RuntimeService/Status", (), Duration::from_secs(5)).await;
    match answer {
        Ok(()) => Ok(()),
        Err(status) if status.code() == Code::Unimplemented => Err(why_absent().await),
        Err(status) => Err(status.message().to_owned()),
    }
}

/// containerd runs on without a plugin that has failed, and says why only in its log.
async fn why_absent() -> String {
    let log = crate::units::log_of(paths::CONTAINERD_UNIT).await.unwrap_or_default();
    let is_about_cri =
        |line: &&str| line.contains("failed to load plugin") && line.contains(".cri");
    match log.lines().find(is_about_cri) {
        Some(line) => format!("its CRI plugin did not load: {}", model::text::last_lines(line, 1)),
        None => "its CRI plugin is disabled or did not load".into(),
    }
}

pub async fn has(name: &str) -> bool {
    call(STATUS, name, None).await.unwrap_or(false)
}

/// `None` if containerd does not answer, or lacks the image.
pub async fn details(name: &str) -> Option<ImageDetails> {
    let request = VerboseRequest { image: ImageSpec { image: name.into() }, verbose: true };
    let reply: VerboseResponse = exchange(STATUS, request, Duration::from_secs(5)).await.ok()?;
    let info: serde_json::Value = serde_json::from_str(reply.info.get("info")?).ok()?;
    let list = |key: &str| -> Vec<String> {
        serde_json::from_value(info["imageSpec"]["config"][key].clone()).unwrap_or_default()
    };
    Some(ImageDetails {
        name: name.into(),
        id: reply.image?.image,
        chain_id: info["chainID"].as_str()?.into(),
        command: [list("Entrypoint"), list("Cmd")].concat(),
        env: list("Env"),
    })
}

pub async fn pull(name: &str, credentials: Option<&RegistryCredentials>) -> Result<()> {
    call(PULL, name, credentials).await.map(drop).map_err(|status| {
        let fix = "Check the image's name, and that this machine can reach its registry.";
        Problem::new(format!("containerd cannot pull {name}"), status.message(), fix)
    })
}

/// containerd tells systemd that it is ready even when its CRI plugin did not load.
pub async fn wait_until_serving() -> Result<()> {
    poll_until("pause", |_| true).await
}

/// CRI hears of an imported image a moment after the import.
pub async fn wait_for(name: &str) -> Result<()> {
    poll_until(name, |present| present).await
}

/// CRI announces neither its readiness nor new images, so this asks at growing intervals.
async fn poll_until(name: &str, done: impl Fn(bool) -> bool) -> Result<()> {
    let began = Instant::now();
    loop {
        let cause = match call(STATUS, name, None).await {
            Ok(present) if done(present) => return Ok(()),
            Err(status) if status.code() == Code::Unimplemented => {
                break Err(not_serving(&why_absent().await));
            }
            Ok(_) => format!("it does not list {name}"),
            Err(status) => status.message().to_owned(),
        };
        if began.elapsed() > Duration::from_secs(60) {
            break Err(not_serving(&cause));
        }
        tokio::time::sleep(Duration::from_millis(5) + began.elapsed() / 10).await;
    }
}

fn not_serving(cause: &str) -> Problem {
    Problem::new(
        "containerd cannot run pods",
        cause,
        "If it names a setting, correct spec.containerd.config. `journalctl -u containerd` has its log.",
    )
}
