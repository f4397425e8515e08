//! The nodes' connections: admission, the map, and the relay.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use mesh::frame::{Exclusion, Frame, Message, VERSION, Welcome};
use mesh::map::{MAX_ENDPOINTS, Member, Network};
use model::{Digest, Problem, Result};
use overlay::drops::Reason;
use overlay::plane::{Inbound, Plane};
use overlay::wire::{Inbox, Outbox, write_message};
use tokio::io::AsyncRead;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_rustls::server::{StartHandshake, TlsStream};

use crate::authority::{self, Authority};
use crate::door::{Allowance, Door};
use crate::passage::{self, Passage};
use crate::records;
use crate::switchboard::Switchboard;
use cluster::overlay_peers::{Records, backup};

const GREETING: Duration = Duration::from_secs(10);
/// A node pings at least every ten seconds.
const SILENCE: Duration = Duration::from_secs(25);

pub struct Listener {
    pub authority: Arc<Authority>,
    pub passage: Option<Passage>,
    pub board: Arc<Switchboard>,
    pub plane: Arc<Plane>,
    pub own: Member,
    pub network: Network,
    pub udp_port: u16,
    pub door: Door,
    pub records: Records,
    /// Machines that are shut out take turns at causing a request to the API server.
    pub lookups: Mutex<()>,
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
                Ok((stream, from)) => match self.door.admit_stranger(from.ip()) {
                    Some(evicted) => {
                        drop(tokio::spawn(self.clone().sort(stream, from.ip(), evicted)))
                    }
                    None => self.plane.drops.count(Reason::QueueFull),
                },
                // Out of descriptors, most likely.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    /// Tells those who want the hub from those who want the API server.
    async fn sort(
        self: Arc<Self>,
        mut stream: TcpStream,
        from: IpAddr,
        mut evicted: oneshot::Receiver<()>,
    ) {
        let (_, deadline) = (stream.set_nodelay(true), Instant::now() + GREETING);
        let hello = tokio::select! {
            hello = timeout_at(deadline, passage::read_hello(&mut stream)) => hello,
            _ = &mut evicted => return self.plane.drops.count(Reason::QueueFull),
        };
        let Ok(Ok((hello, bytes))) = hello else {
            return self.plane.drops.count(Reason::Unauthenticated);
        };
        let Some(passage) = self.passage.as_ref().filter(|passage| passage.is_wanted(&hello))
        else {
            return self.attend(StartHandshake::from_parts(hello, stream), deadline, evicted).await;
        };
        drop(evicted);
        match self.door.admit_passenger(from) {
            Some(evicted) => tokio::select! {
                () = passage.carry(stream, &bytes) => {}
                _ = evicted => {}
            },
            None => self.plane.drops.count(Reason::QueueFull),
        }
    }

    async fn attend(
        &self,
        start: StartHandshake<TcpStream>,
        deadline: Instant,
        evicted: oneshot::Receiver<()>,
    ) {
        let admit = async {
            let tls = self.authority.server().map_err(|_| Reason::Unauthenticated)?;
            let mut stream = start.into_stream(tls).await.map_err(|_| Reason::Unauthenticated)?;
            let mut inbox = Inbox::default();
            let member =
                self.greet(&mut stream, &mut inbox).await.map_err(|_| Reason::Malformed)?;
            let member = member.ok_or(Reason::Unauthenticated)?;
            Ok((
                self.door.admit_node(&member.name).ok_or(Reason::QueueFull)?,
                member,
                stream,
                inbox,
            ))
        };
        let admitted = tokio::select! {
            admitted = timeout_at(deadline, admit) => admitted.unwrap_or(Err(Reason::Unauthenticated)),
            _ = evicted => Err(Reason::QueueFull),
        };
        let (allowance, member, stream, inbox) = match admitted {
            Ok(admitted) => admitted,
            Err(reason) => return self.plane.drops.count(reason),
        };
        let (outbox, (reader, writer)) = (Arc::new(Outbox::default()), tokio::io::split(stream));
        let ended = tokio::select! {
            ended = self.listen(&member, &allowance, &outbox, reader, inbox) => ended,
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
            Err(reason) => {
                Message::Refused { reason, exclusion: self.exclusion(&name, &tls_key).await }
            }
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

    /// A node stops its pods on this word, so it is given only as the cluster has it now. This
    /// replica may have missed a `hub allow`.
    async fn exclusion(&self, name: &str, tls_key: &Digest) -> Option<Exclusion> {
        if !self.board.excludes(name, tls_key) {
            return None;
        }
        let look_up = async {
            let _turn = self.lookups.lock().await;
            self.records.api.get(name).await
        };
        let record = timeout(Duration::from_secs(2), look_up).await.ok()?.ok()?;
        backup::exclusion_by(&record, tls_key, jiff::Timestamp::now())
    }

    async fn listen(
        &self,
        member: &Member,
        allowance: &Allowance,
        outbox: &Arc<Outbox>,
        mut reader: impl AsyncRead + Unpin,
        mut inbox: Inbox,
    ) -> io::Result<()> {
        let (mut inbound, mut attach_by) = (Inbound::default(), Some(Instant::now() + GREETING));
        loop {
            while let Some(frame) = inbox.frame()? {
                match frame {
                    Frame::Packet { .. } if attach_by.is_some() => {
                        self.plane.drops.count(Reason::Unauthenticated)
                    }
                    Frame::Packet { peer, payload } => {
                        self.relay(member, peer, payload, &mut inbound)
                    }
                    Frame::Ping => outbox.send(Frame::Pong),
                    Frame::Message(message) => match *message {
                        Message::Endpoints(mut candidates) => {
                            allowance.wait_to_announce().await;
                            attach_by = None;
                            candidates
                                .endpoints
                                .retain(|&endpoint| self.network.allows_endpoint(endpoint));
                            candidates.endpoints.truncate(MAX_ENDPOINTS);
                            self.board.announce(member, outbox, candidates);
                        }
                        Message::Leave => {
                            let gone = Message::Gone { address: member.address };
                            conclude(
                                outbox,
                                records::forget(&self.records, member).await.map(|()| gone),
                            );
                        }
                        Message::Rekey { key } => {
                            allowance.wait_to_announce().await;
                            let changed = records::rekey(&self.records, member, key).await;
                            conclude(outbox, changed.map(|()| Message::Rekey { key }));
                        }
                        _ => {}
                    },
                    Frame::Pong => {}
                    Frame::Unknown => self.plane.drops.count(Reason::Malformed),
                }
            }
            inbound.flush(&self.plane);
            if attach_by.is_none() {
                self.board.note_word();
            }
            // A busy connection takes turns with the others.
            tokio::task::yield_now().await;
            timeout_at(
                attach_by.unwrap_or_else(|| Instant::now() + SILENCE),
                inbox.fill(&mut reader),
            )
            .await??;
            if attach_by.is_some_and(|deadline| Instant::now() > deadline) {
                return Err(ErrorKind::TimedOut.into());
            }
            if outbox.is_closed() {
                // Its last message gets a moment to leave, and nothing more is taken from it.
                sleep(Duration::from_secs(1)).await;
                return Ok(());
            }
        }
    }

    /// The source is the connection's, so no node can relay under another's address.
    fn relay(&self, from: &Member, to: Ipv4Addr, payload: &[u8], inbound: &mut Inbound) {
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

/// Ends a connection that was made for one request. A failure gets no answer.
fn conclude(outbox: &Outbox, answer: Result<Message>) {
    match answer {
        Ok(message) => outbox.send(message),
        Err(problem) => tracing::warn!("{}", problem.one_line()),
    }
    outbox.close();
}
