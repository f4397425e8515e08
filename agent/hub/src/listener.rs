//! The nodes' connections: admission, the map, and the relay.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mesh::frame::{Frame, Message, VERSION, Welcome};
use mesh::map::{MAX_ENDPOINTS, Member, Network};
use model::{Problem, Result};
use overlay::drops::Reason;
use overlay::lock;
use overlay::plane::{Inbound, Plane};
use overlay::wire::{Inbox, Outbox, write_message};
use tokio::io::AsyncRead;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::authority;
use crate::switchboard::Switchboard;

const GREETING: Duration = Duration::from_secs(10);
/// A node pings at least every ten seconds.
const SILENCE: Duration = Duration::from_secs(25);
/// Connections that have not shown a certificate yet: from one address, and in all.
const STRANGERS: [usize; 2] = [64, 512];
/// Each change of a node's endpoints goes to every other node, so after a few it gets one a second.
const ANNOUNCEMENT: Duration = Duration::from_secs(1);
const ANNOUNCEMENT_BURST: u32 = 8;

pub struct Listener {
    pub tls: TlsAcceptor,
    pub board: Arc<Switchboard>,
    pub plane: Arc<Plane>,
    pub own: Member,
    pub network: Network,
    pub udp_port: u16,
    pub strangers: Mutex<BTreeMap<IpAddr, usize>>,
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
    pub async fn serve(self: Arc<Self>, socket: TcpListener) {
        loop {
            match socket.accept().await {
                Ok((stream, from)) if self.count_stranger(from.ip()) => {
                    drop(tokio::spawn(self.clone().attend(stream, from.ip())))
                }
                Ok(_) => self.plane.drops.count(Reason::QueueFull),
                // Out of descriptors, most likely.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    fn count_stranger(&self, from: IpAddr) -> bool {
        let mut strangers = lock(&self.strangers);
        let room = strangers.get(&from).is_none_or(|&count| count < STRANGERS[0])
            && strangers.values().sum::<usize>() < STRANGERS[1];
        if room {
            *strangers.entry(from).or_default() += 1;
        }
        room
    }

    async fn attend(self: Arc<Self>, stream: TcpStream, from: IpAddr) {
        let _ = stream.set_nodelay(true);
        let secured = timeout(GREETING, self.tls.accept(stream)).await;
        lock(&self.strangers).retain(|address, count| {
            *count -= usize::from(*address == from);
            *count > 0
        });
        let Ok(Ok(mut stream)) = secured else {
            return self.plane.drops.count(Reason::Unauthenticated);
        };
        let mut inbox = Inbox::default();
        let member = match timeout(GREETING, self.greet(&mut stream, &mut inbox)).await {
            Ok(Ok(Some(member))) => member,
            Ok(Ok(None)) => return self.plane.drops.count(Reason::Unauthenticated),
            _ => return self.plane.drops.count(Reason::Malformed),
        };
        let (outbox, (reader, writer)) = (Arc::new(Outbox::default()), tokio::io::split(stream));
        let ended = tokio::select! {
            ended = self.listen(&member, &outbox, reader, inbox) => ended,
            ended = outbox.drain(writer) => ended,
        };
        self.board.detach(&member, &outbox);
        if let Err(error) = ended {
            if error.kind() == ErrorKind::InvalidData {
                self.plane.drops.count(Reason::Malformed);
            }
            tracing::debug!("{} has left: {error}", member.name);
        }
    }

    async fn greet(
        &self,
        stream: &mut TlsStream<TcpStream>,
        inbox: &mut Inbox,
    ) -> io::Result<Option<Member>> {
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let (name, tls_key) =
            certificate.and_then(|one| authority::holder(one)).ok_or(ErrorKind::InvalidData)?;
        let Message::Hello { version } = inbox.message(stream).await? else {
            return Err(ErrorKind::InvalidData.into());
        };
        // Another replica may have enrolled the node a moment before this one hears of it.
        let mut changes = self.board.changed.subscribe();
        let known = async {
            while self.board.admit(&name, &tls_key).is_err() && changes.changed().await.is_ok() {}
        };
        let _ = timeout(Duration::from_secs(2), known).await;
        let admitted = match version {
            VERSION.. => self.board.admit(&name, &tls_key),
            _ => Err(format!("this hub speaks protocol version {VERSION}, and the node {version}")),
        };
        let answer = match admitted.clone() {
            Err(reason) => Message::Refused { reason },
            Ok(you) => Message::Welcome(Welcome {
                version: VERSION,
                you,
                hub: self.own.clone(),
                network: self.network.clone(),
                udp_port: self.udp_port,
            }),
        };
        write_message(stream, answer).await?;
        Ok(admitted.ok())
    }

    async fn listen(
        &self,
        member: &Member,
        outbox: &Arc<Outbox>,
        mut reader: impl AsyncRead + Unpin,
        mut inbox: Inbox,
    ) -> io::Result<()> {
        let (mut inbound, mut paid_until) = (Inbound::default(), Instant::now());
        loop {
            while let Some(frame) = inbox.frame()? {
                match frame {
                    Frame::Packet { peer, payload } => {
                        self.relay(member, peer, payload, &mut inbound)
                    }
                    Frame::Ping => outbox.send(Frame::Pong),
                    Frame::Message(message) => {
                        let Message::Endpoints(mut whereabouts) = *message else { continue };
                        paid_until = paid_until.max(Instant::now()) + ANNOUNCEMENT;
                        if let Some(due) = paid_until
                            .checked_sub(ANNOUNCEMENT * ANNOUNCEMENT_BURST)
                            .filter(|&due| due > Instant::now())
                        {
                            sleep_until(due).await;
                        }
                        whereabouts
                            .endpoints
                            .retain(|&endpoint| self.network.allows_endpoint(endpoint));
                        whereabouts.endpoints.truncate(MAX_ENDPOINTS);
                        self.board.announce(member, outbox, whereabouts);
                    }
                    Frame::Pong => {}
                    Frame::Unknown => self.plane.drops.count(Reason::Malformed),
                }
            }
            inbound.flush(&self.plane);
            // A busy connection takes turns with the others.
            tokio::task::yield_now().await;
            timeout(SILENCE, inbox.fill(&mut reader)).await??;
            if outbox.is_closed() {
                // Its last message gets a moment to leave, and nothing more is taken from it.
                sleep(Duration::from_secs(1)).await;
                return Ok(());
            }
        }
    }

    /// The source is the connection's, so no node can relay under another's address.
    fn relay(&self, from: &Member, to: Ipv4Addr, payload: &[u8], inbound: &mut Inbound) {
        if self.board.outbox(from.address).is_none() {
            return self.plane.drops.count(Reason::Unauthenticated);
        }
        if to == self.own.address {
            return inbound.relayed(&self.plane, from.address, payload);
        }
        match self.board.outbox(to) {
            Some(outbox) if outbox.packet(from.address, payload) => {}
            Some(_) => self.plane.drops.count(Reason::QueueFull),
            None => self.plane.drops.count(Reason::NoPeer),
        }
    }
}
