//! A socket on which netfilter sends messages unasked, and drops those that are not read in time.

use std::cell::RefCell;
use std::io;

use nix::errno::Errno;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, Socket, SocketAddr, TokioSocket};

use super::transport::{self, Body};

/// More than a socket holds. Only a flood that refills it meanwhile reaches this.
const MAX_DATAGRAMS: usize = 16 << 10;

pub struct Subscription {
    socket: TokioSocket,
    untaken: RefCell<Notifications>,
}

#[derive(Default)]
pub struct Notifications {
    /// Each with its type.
    pub messages: Vec<(u16, Body)>,
    pub some_are_lost: bool,
}

impl Subscription {
    /// `subscribe` tells the kernel what to send.
    pub fn new(subscribe: impl FnOnce(&Socket) -> io::Result<()>) -> io::Result<Self> {
        let socket = TokioSocket::new(NETLINK_NETFILTER)?;
        socket.socket_ref().connect(&SocketAddr::new(0, 0))?;
        subscribe(socket.socket_ref())?;
        Ok(Self { socket, untaken: RefCell::default() })
    }

    /// Waits until there is more to take. It is safe to cancel.
    pub async fn arrival(&self) -> io::Result<()> {
        self.keep(self.socket.recv_from_full().await)
    }

    /// It does not wait.
    pub fn take(&self) -> io::Result<Notifications> {
        for _ in 0..MAX_DATAGRAMS {
            match self.keep(self.socket.socket_ref().recv_from_full()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return Ok(self.untaken.take());
                }
                kept => kept?,
            }
        }
        Ok(Notifications { some_are_lost: true, ..self.untaken.take() })
    }

    fn keep(&self, received: io::Result<(Vec<u8>, SocketAddr)>) -> io::Result<()> {
        let mut untaken = self.untaken.borrow_mut();
        if received.as_ref().is_err_and(|error| error.raw_os_error() == Some(Errno::ENOBUFS as i32))
        {
            untaken.some_are_lost = true;
            return Ok(());
        }
        for message in transport::split(&received?.0)? {
            if let NetlinkPayload::InnerMessage(body) = message.payload {
                untaken.messages.push((message.header.message_type, body));
            }
        }
        Ok(())
    }
}
