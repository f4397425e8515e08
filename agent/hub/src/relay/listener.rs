//! The hub's TCP port. The name in a client's TLS hello tells whether it wants the hub or the API
//! server.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use model::{Problem, Result};
use overlay::drops::Reason;
use rustls::server::{Accepted, Acceptor};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpListener;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::server::StartHandshake;

use super::connection::NodeService;
use super::limits::{ClientLimits, Slot};
use super::sni_passthrough::SniPassthrough;
use crate::backoff::retry_socket;

/// From the accept until the node has its welcome.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Listener {
    nodes: NodeService,
    /// Used only while the configuration allows it.
    passthrough: Option<SniPassthrough>,
    limits: ClientLimits,
}

pub async fn bind(port: u16) -> Result<TcpListener> {
    let either =
        [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), (Ipv4Addr::UNSPECIFIED, port).into()];
    TcpListener::bind(&either[..]).await.map_err(|error| {
        Problem::new(
            format!("cannot listen on TCP port {port}"),
            error.to_string(),
            "Free the port, or set spec.listen.tcp.",
        )
    })
}

impl Listener {
    pub fn new(nodes: NodeService, passthrough: Option<SniPassthrough>) -> Self {
        Self { nodes, passthrough, limits: ClientLimits::default() }
    }

    pub async fn serve(self: Arc<Self>, socket: TcpListener) {
        loop {
            let (stream, client) = retry_socket(|| socket.accept()).await;
            let _ = stream.set_nodelay(true);
            overlay::outbox::limit_unsent(&stream);
            self.spawn_connection(stream, client.ip());
        }
    }

    pub fn spawn_connection<S>(self: &Arc<Self>, stream: S, client: IpAddr)
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let Some(slot) = self.limits.acquire_unauthenticated(client) else {
            return self.nodes.drops.count(Reason::QueueFull);
        };
        let listener = self.clone();
        tokio::spawn(async move {
            if let Err(reason) = listener.dispatch(stream, client, slot).await {
                listener.nodes.drops.count(reason);
            }
        });
    }

    async fn dispatch<S>(&self, mut stream: S, client: IpAddr, mut slot: Slot) -> Result<(), Reason>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
        let read = async { read_hello(&mut stream).await.map_err(|_| Reason::Unauthenticated) };
        let (hello, bytes) = while_unauthenticated(read, deadline, &mut slot).await?;

        if let Some(passthrough) = &self.passthrough
            && self.nodes.config.current().passthrough
            && passthrough.matches(&hello)
        {
            drop(slot);
            let slot = self.limits.acquire_passthrough(client).ok_or(Reason::QueueFull)?;
            tokio::select! {
                () = Box::pin(passthrough.forward(stream, &bytes)) => {}
                _ = slot => {}
            }
            return Ok(());
        }

        drop(bytes);
        // Boxed, since a task stays as large as its largest step for as long as the node is connected.
        let handshake = StartHandshake::from_parts(hello, stream);
        let authenticate = Box::pin(self.nodes.authenticate(handshake));
        let node = while_unauthenticated(authenticate, deadline, &mut slot).await?;
        drop(slot);
        self.nodes.serve(node).await
    }
}

/// Gives a step up at the deadline, or when a newer client needs the slot.
async fn while_unauthenticated<T>(
    step: impl Future<Output = Result<T, Reason>>,
    deadline: Instant,
    slot: &mut Slot,
) -> Result<T, Reason> {
    tokio::select! {
        outcome = timeout_at(deadline, step) => outcome.unwrap_or(Err(Reason::Unauthenticated)),
        _ = slot => Err(Reason::QueueFull),
    }
}

/// The client's first TLS message, and the bytes that it came in. rustls bounds their number.
async fn read_hello(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<(Accepted, Vec<u8>)> {
    let mut acceptor = Acceptor::default();
    let mut bytes = Vec::new();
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
