//! Plain TCP connections, with names resolved and failures explained as for HTTP.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use futures::future::select_ok;
use model::Result;
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};

use super::{CONNECT_TIMEOUT, dns, failure};

/// A way to a server other than the one that its name and the routes give.
#[derive(Debug, Clone)]
pub enum ApiRoute {
    /// From this address of the machine.
    From(IpAddr),
    /// By servers that pass on connections for the name. The URL must give no port.
    Through { name: String, servers: Vec<SocketAddr> },
}

pub async fn resolve(host: &str) -> Result<Vec<IpAddr>> {
    if let Ok(literal) = host.trim_matches(['[', ']']).parse() {
        return Ok(vec![literal]);
    }
    let found = dns::look_up(host).await.map_err(|cause| failure::unresolved(host, &cause))?;
    Ok(found.iter().map(SocketAddr::ip).collect())
}

/// `address` is `host:port`. Each of the host's addresses gets a short head start on the next.
pub async fn dial(address: &str) -> Result<TcpStream> {
    dial_from(None, address).await
}

fn split(address: &str) -> (&str, u16) {
    let (host, port) = address.rsplit_once(':').unwrap_or((address, ""));
    (host, port.parse().unwrap_or(443))
}

/// The addresses of `host:port`, those of IPv4 first.
pub async fn resolve_with_port(address: &str) -> Result<Vec<SocketAddr>> {
    let (host, port) = split(address);
    let mut found = resolve(host).await?;
    found.sort_by_key(IpAddr::is_ipv6);
    Ok(found.into_iter().map(|one| SocketAddr::new(one, port)).collect())
}

pub async fn dial_from(source: Option<Ipv4Addr>, address: &str) -> Result<TcpStream> {
    let ((host, port), targets) = (split(address), resolve_with_port(address).await?);
    let attempts = targets.iter().zip(0..).map(|(target, turn)| {
        Box::pin(async move {
            sleep(Duration::from_millis(250) * turn).await;
            let socket = if target.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            source.map_or(Ok(()), |source| socket.bind((source, 0).into()))?;
            let stream = socket.connect(*target).await?;
            stream.set_nodelay(true).map(|()| stream)
        })
    });
    let connected = match targets.is_empty() {
        true => Err(ErrorKind::HostUnreachable.into()),
        false => {
            timeout(CONNECT_TIMEOUT, select_ok(attempts)).await.map_err(io::Error::from).flatten()
        }
    };
    connected
        .map(|(stream, _)| stream)
        .map_err(|error| failure::unconnected(host, port, Some(error.kind()), &error.to_string()))
}
