//! Passes a stranger's TLS on to the API server, unopened, so that a node can enrol in a cluster
//! whose endpoint is private. The name that it asks for picks the way, and no other is served.

use std::io;
use std::time::Duration;

use net::ClusterProxy;
use rustls::server::{Accepted, Acceptor};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// An enrolment takes a few kilobytes and seconds. Nobody is to run a kubelet this way.
const MAX_BYTES: u64 = 1 << 20;
const MAX_TIME: Duration = Duration::from_secs(120);

/// The client's first TLS message, and the bytes that it came in. rustls bounds their number.
pub async fn read_hello(stream: &mut TcpStream) -> io::Result<(Accepted, Vec<u8>)> {
    let (mut acceptor, mut bytes) = (Acceptor::default(), Vec::new());
    loop {
        let mut chunk = [0; 2048];
        let length = stream.read(&mut chunk).await?;
        bytes.extend(&chunk[..length]);
        if acceptor.read_tls(&mut &chunk[..length])? < length.max(1) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if let Some(accepted) = acceptor.accept().map_err(|(error, _)| io::Error::other(error))? {
            return Ok((accepted, bytes));
        }
    }
}

pub struct Passage {
    host: String,
    port: u16,
    proxy: Option<ClusterProxy>,
}

impl Passage {
    pub fn to(endpoint: &http::Uri, proxy: Option<ClusterProxy>) -> Option<Self> {
        Some(Self {
            host: endpoint.host()?.to_owned(),
            port: endpoint.port_u16().unwrap_or(443),
            proxy,
        })
    }

    pub fn is_wanted(&self, hello: &Accepted) -> bool {
        hello.client_hello().server_name().is_some_and(|name| name.eq_ignore_ascii_case(&self.host))
    }

    pub async fn carry(&self, mut near: TcpStream, hello: &[u8]) {
        let target = format!("{}:{}", self.host, self.port);
        let mut far = match net::dial_via(self.proxy.as_ref(), &target).await {
            Ok(far) => far,
            Err(problem) => return tracing::debug!("{}", problem.one_line()),
        };
        let both_ways = async {
            far.write_all(hello).await?;
            let ((from_near, mut to_near), (from_far, mut to_far)) =
                (near.split(), tokio::io::split(far));
            let (mut from_near, mut from_far) =
                (from_near.take(MAX_BYTES), from_far.take(MAX_BYTES));
            tokio::select! {
                ended = copy(&mut from_near, &mut to_far) => ended,
                ended = copy(&mut from_far, &mut to_near) => ended,
            }
        };
        let _ = timeout(MAX_TIME, both_ways).await;
    }
}
