//! The Unix socket on which the node's services and the hub answer: one line of JSON in each
//! direction.

use std::collections::BTreeMap;
use std::fmt;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use futures::{Stream, StreamExt};
use mesh::map::ListedHub;
use model::{ErrorKind, Problem, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

const VERSION: u32 = 1;
const TIMEOUT: Duration = Duration::from_secs(20);
/// After a boot all of a node's pods start at once, and each may wait for a hub.
const MAX_CLIENTS: usize = 256;
/// An error such as a lack of descriptors lasts a while.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub enum Request {
    Status,
    Ping { peer: String },
    Netcheck,
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub address: Ipv4Addr,
    pub mtu: u16,
    /// As the last check has found it.
    #[serde(default)]
    pub nat: mesh::nat::Nat,
    /// The hub that holds the VPC's routes, where hubs write those.
    pub gateway: Option<String>,
    pub hubs: Vec<HubStatus>,
    /// The configured addresses that are not in `hubs`: every hub is connected at another.
    #[serde(default)]
    pub unused_hubs: Vec<String>,
    /// The cluster's hubs, as the hubs last named them.
    #[serde(default)]
    pub listed_hubs: Vec<ListedHub>,
    pub peers: Vec<PeerStatus>,
    /// The nodes of this one's zone that share no LAN with it, as far as a hub has had it look.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub distant_zone_peers: Vec<String>,
    pub dropped: BTreeMap<String, u64>,
}

#[derive(Serialize, Deserialize)]
pub struct HubStatus {
    pub address: String,
    /// A hub has named it, and the configuration has not.
    #[serde(default)]
    pub learnt: bool,
    pub connected: bool,
    pub error: Option<String>,
    /// Only a new enrolment can cure the error.
    pub rejected: bool,
    /// Its networks have changed since the node enrolled.
    pub outdated: bool,
}

#[derive(Serialize, Deserialize)]
pub struct PeerStatus {
    pub name: String,
    pub address: Ipv4Addr,
    /// A hub has both machines connected.
    #[serde(default)]
    pub online: bool,
    pub path: PathKind,
    /// `udp` or `tcp`, if the path is the relay.
    pub relay_protocol: Option<String>,
    pub endpoint: Option<SocketAddr>,
    pub mtu: u16,
    pub latency_ms: Option<f64>,
    pub reason: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PathKind {
    Lan,
    Direct,
    Relay,
    Idle,
    /// One that only a later release knows.
    #[serde(other)]
    Unknown,
}

impl fmt::Display for PathKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Netcheck {
    pub udp: bool,
    /// `none`, `easy`, `hard` or `unknown`.
    pub nat: mesh::nat::Nat,
    pub public_address: Option<SocketAddr>,
    pub ipv6: bool,
    /// What the router has mapped to the overlay's port.
    #[serde(default)]
    pub mapped_address: Option<SocketAddr>,
    /// The same for people, with the protocol, or why there is none.
    #[serde(default)]
    pub port_mapping: String,
    pub hubs: Vec<HubStatus>,
    pub advice: String,
}

pub async fn serve<R: DeserializeOwned, F>(
    listener: std::os::unix::net::UnixListener,
    answer: impl Fn(R) -> F,
) -> Result<()>
where
    F: Future<Output = Result<Value>>,
{
    let listener = listener.set_nonblocking(true).and_then(|()| UnixListener::from_std(listener));
    let listener = listener.map_err(|error| {
        Problem::new("cannot listen for commands", error.to_string(), "Restart the unit.")
    })?;
    let accept = |()| async { listener.accept().await.map(|(stream, _)| stream) };
    serve_clients(futures::stream::repeat(()).then(accept), answer).await;
    Ok(())
}

/// Answers one request from each connection that is accepted.
pub async fn serve_clients<S, R: DeserializeOwned, F>(
    accepted: impl Stream<Item = io::Result<S>>,
    answer: impl Fn(R) -> F,
) where
    S: AsyncRead + AsyncWrite + Unpin,
    F: Future<Output = Result<Value>>,
{
    let mut is_failing = false;
    let clients = accepted.filter_map(|accepted| {
        if let Err(error) = &accepted
            && !is_failing
        {
            tracing::warn!("cannot accept a connection on the control socket: {error}");
        }
        is_failing = accepted.is_err();
        async {
            if accepted.is_err() {
                sleep(ACCEPT_RETRY).await;
            }
            accepted.ok()
        }
    });
    let serve_client = |stream| async {
        let _ = timeout(TIMEOUT, reply(stream, &answer)).await;
    };
    clients.for_each_concurrent(MAX_CLIENTS, serve_client).await;
}

async fn reply<R: DeserializeOwned, F>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    answer: impl Fn(R) -> F,
) -> io::Result<()>
where
    F: Future<Output = Result<Value>>,
{
    let mut stream = BufReader::new(stream);
    let mut line = String::new();
    (&mut stream).take(4096).read_line(&mut line).await?;
    let outcome = match serde_json::from_str(&line) {
        Ok(request) => answer(request).await,
        Err(_) => Err(Problem::new(
            "the running daemon does not know this request",
            "it is another version",
            "Restart it.",
        )),
    };
    let reply = match outcome {
        Ok(result) => json!({"version": VERSION, "result": result}),
        Err(Problem { what, cause, fix, kind, .. }) => {
            json!({"version": VERSION, "error": [what, cause, fix], "kind": kind})
        }
    };
    stream.write_all(format!("{reply}\n").as_bytes()).await
}

/// `absent` says what to do when nothing listens.
pub async fn ask<T: DeserializeOwned>(
    socket: &str,
    request: &impl Serialize,
    absent: &str,
) -> Result<T> {
    let mut question = json!(request);
    question["version"] = VERSION.into();
    let exchange = async {
        let mut stream = UnixStream::connect(socket).await?;
        stream.write_all(format!("{question}\n").as_bytes()).await?;
        let mut line = String::new();
        stream.take(16 << 20).read_to_string(&mut line).await?;
        io::Result::Ok(serde_json::from_str::<Value>(&line)?)
    };
    let silent =
        |cause: String| Problem::new(format!("nothing answers on {socket}"), cause, absent);
    let reply =
        timeout(TIMEOUT, exchange).await.map_err(|_| silent("the request timed out".into()))?;
    let mut reply = reply.map_err(|error| silent(error.to_string()))?;
    if let Ok([what, cause, fix]) = serde_json::from_value::<[String; 3]>(reply["error"].take()) {
        // Release 0.1 names no kind.
        let kind: ErrorKind = serde_json::from_value(reply["kind"].take()).unwrap_or_default();
        return Err(Problem::new(what, cause, fix).with_kind(kind));
    }
    serde_json::from_value(reply["result"].take()).map_err(|error| silent(error.to_string()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_another_release_has_written_is_read_whole() {
        test_support::formats::assert_kept::<super::Request>("2/socket-overlay-requests.json");
        test_support::formats::assert_kept::<super::Status>("2/socket-overlay-status.json");
        test_support::formats::assert_kept::<super::Netcheck>("2/socket-overlay-netcheck.json");
    }
}
