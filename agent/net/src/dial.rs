//! Plain TCP connections, with names resolved and failures explained as for HTTP.

use std::future::{Ready, ready};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use futures::future::select_ok;
use http::Uri;
use model::Result;
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};

use crate::defaults::CONNECT_TIMEOUT;
use crate::{dns, failure};

/// How long each of a host's addresses is tried before the next joins in.
const HEAD_START: Duration = Duration::from_millis(250);

pub async fn resolve(host: &str) -> Result<Vec<IpAddr>> {
    if let Ok(literal) = host.trim_matches(['[', ']']).parse() {
        return Ok(vec![literal]);
    }
    let found = dns::look_up(host).await.map_err(|cause| failure::unresolved(host, &cause))?;
    Ok(found.iter().map(SocketAddr::ip).collect())
}

/// The addresses of `host:port`, those of IPv4 first.
pub async fn resolve_with_port(address: &str) -> Result<Vec<SocketAddr>> {
    let (host, port) = split(address);
    let mut found = resolve(host).await?;
    found.sort_by_key(IpAddr::is_ipv6);
    Ok(found.into_iter().map(|ip| SocketAddr::new(ip, port)).collect())
}

fn split(address: &str) -> (&str, u16) {
    let (host, port) = address.rsplit_once(':').unwrap_or((address, ""));
    (host, port.parse().unwrap_or(443))
}

/// Connects to `host:port` with no proxy.
pub async fn dial(address: &str) -> Result<TcpStream> {
    dial_from(None, address).await
}

pub async fn dial_from(source: Option<Ipv4Addr>, address: &str) -> Result<TcpStream> {
    let targets = resolve_with_port(address).await?;
    connect_to_any(source, &targets).await.map_err(|error| {
        let (host, port) = split(address);
        failure::connect_failed(host, port, Some(error.kind()), &error.to_string())
    })
}

async fn connect_to_any(source: Option<Ipv4Addr>, targets: &[SocketAddr]) -> io::Result<TcpStream> {
    if targets.is_empty() {
        return Err(ErrorKind::HostUnreachable.into());
    }
    let mut attempts = Vec::new();
    for (&target, position) in targets.iter().zip(0..) {
        attempts.push(Box::pin(async move {
            sleep(HEAD_START * position).await;
            connect(source, target).await
        }));
    }
    let (stream, _) = timeout(CONNECT_TIMEOUT, select_ok(attempts)).await??;
    Ok(stream)
}

async fn connect(source: Option<Ipv4Addr>, target: SocketAddr) -> io::Result<TcpStream> {
    let socket = if target.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if let Some(source) = source {
        socket.bind((source, 0).into())?;
    }
    let stream = socket.connect(target).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// A connector that hands out this one connection.
pub(crate) fn already_connected<T>(
    stream: T,
) -> impl tower::Service<Uri, Response = T, Error = io::Error, Future = Ready<io::Result<T>>> {
    let mut stream = Some(stream);
    tower::service_fn(move |_| ready(stream.take().ok_or_else(|| io::Error::other("used twice"))))
}
