//! Passes an unauthenticated client's TLS on to the API server, undecrypted, so that a node can enrol
//! in a cluster whose endpoint is private. Only the API server's own name is passed through.

use std::time::Duration;

use net::ClusterProxy;
use rustls::server::Accepted;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, split};
use tokio::time::timeout;

/// An enrolment takes a few kilobytes and seconds. Nobody is to run a kubelet this way.
const MAX_BYTES: u64 = 1 << 20;
const MAX_TIME: Duration = Duration::from_secs(120);

pub struct SniPassthrough {
    host: String,
    port: u16,
    proxy: Option<ClusterProxy>,
}

impl SniPassthrough {
    pub fn to(endpoint: &http::Uri, proxy: Option<ClusterProxy>) -> Option<Self> {
        Some(Self {
            host: endpoint.host()?.to_owned(),
            port: endpoint.port_u16().unwrap_or(443),
            proxy,
        })
    }

    pub(super) fn matches(&self, hello: &Accepted) -> bool {
        hello.client_hello().server_name().is_some_and(|name| name.eq_ignore_ascii_case(&self.host))
    }

    /// `hello` is what has been read from the client so far.
    pub(super) async fn forward(&self, client: impl AsyncRead + AsyncWrite, hello: &[u8]) {
        let target = format!("{}:{}", self.host, self.port);
        let mut server = match net::dial_via(self.proxy.as_ref(), &target).await {
            Ok(server) => server,
            Err(problem) => return tracing::debug!("{}", problem.one_line()),
        };
        let both_directions = async {
            server.write_all(hello).await?;
            let (from_client, mut to_client) = split(client);
            let (from_server, mut to_server) = split(server);
            let mut from_client = from_client.take(MAX_BYTES);
            let mut from_server = from_server.take(MAX_BYTES);
            tokio::select! {
                ended = copy(&mut from_client, &mut to_server) => ended,
                ended = copy(&mut from_server, &mut to_client) => ended,
            }
        };
        let _ = timeout(MAX_TIME, both_directions).await;
    }
}
