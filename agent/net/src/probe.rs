//! One TCP handshake or DNS query, on a socket that stays in the network namespace where it was opened.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use hickory_resolver::proto::op::{Message, Query, ResponseCode};
use hickory_resolver::proto::rr::{Name, RecordType};
use model::self_test::CallFailure;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpSocket, UdpSocket};
use tokio::time::timeout;

/// Enough for TCP to send a lost SYN again.
const TIME_LIMIT: Duration = Duration::from_secs(2);
const RESEND_AFTER: Duration = Duration::from_millis(700);

#[derive(Debug, Clone, Copy)]
pub enum Question<'a> {
    TcpHandshake,
    /// The server must have an address for this name.
    Address(&'a str),
    /// The server need only be willing to look this name up.
    Lookup(&'a str),
}

pub struct Probe<'a> {
    socket: Socket,
    to: SocketAddr,
    question: Question<'a>,
}

impl<'a> Probe<'a> {
    pub fn open(to: SocketAddr, question: Question<'a>) -> io::Result<Self> {
        let kind = match question {
            Question::TcpHandshake => Type::STREAM,
            Question::Address(_) | Question::Lookup(_) => Type::DGRAM,
        };
        let socket = Socket::new(Domain::for_address(to), kind, None)?;
        socket.set_nonblocking(true)?;
        let any = match to {
            SocketAddr::V4(_) => SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)),
            SocketAddr::V6(_) => SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)),
        };
        socket.bind(&any.into())?;
        Ok(Self { socket, to, question })
    }

    pub fn source_port(&self) -> Option<u16> {
        Some(self.socket.local_addr().ok()?.as_socket()?.port())
    }

    pub async fn call(self) -> Result<(), CallFailure> {
        let Self { socket, to, question } = self;
        let exchange = async {
            let code = match question {
                Question::TcpHandshake => {
                    let connected = TcpSocket::from_std_stream(socket.into()).connect(to).await;
                    return connected.map(drop).map_err(failure);
                }
                Question::Address(name) | Question::Lookup(name) => {
                    ask(socket, to, name).await.map_err(failure)?
                }
            };
            match (code, question) {
                (ResponseCode::NoError, _)
                | (ResponseCode::NXDomain | ResponseCode::ServFail, Question::Lookup(_)) => Ok(()),
                _ => Err(CallFailure::DnsError(code.to_string())),
            }
        };
        timeout(TIME_LIMIT, exchange).await.unwrap_or(Err(CallFailure::Silence))
    }
}

pub fn failure(error: io::Error) -> CallFailure {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => CallFailure::Refused,
        _ => CallFailure::Unreachable(error.to_string()),
    }
}

async fn ask(socket: Socket, server: SocketAddr, name: &str) -> io::Result<ResponseCode> {
    let socket = UdpSocket::from_std(socket.into())?;
    socket.connect(server).await?;
    let name = Name::from_str_relaxed(name).map_err(io::Error::other)?;
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(name, RecordType::A));
    let bytes = query.to_vec().map_err(io::Error::other)?;
    let mut buffer = [0; 512];
    loop {
        socket.send(&bytes).await?;
        if let Ok(received) = timeout(RESEND_AFTER, socket.recv(&mut buffer)).await {
            let answer = Message::from_vec(&buffer[..received?]).map_err(io::Error::other)?;
            return Ok(answer.metadata.response_code);
        }
    }
}
