//! STUN on a second port, which shows a node whether its NAT keeps one public port for all
//! destinations.

use std::net::SocketAddr;

use model::{Problem, Result};
use overlay::drops::{Drops, Reason};
use tokio::net::UdpSocket;

use crate::backoff::retry_socket;

const MAX_REQUEST: usize = 512;

pub async fn serve(socket: std::net::UdpSocket, drops: &Drops) -> Result<()> {
    let socket = socket.set_nonblocking(true).and_then(|()| UdpSocket::from_std(socket));
    let socket = socket.map_err(|error| {
        Problem::new("cannot answer STUN", error.to_string(), "Start the hub again.")
    })?;
    let receive = || async {
        let mut request = [0; MAX_REQUEST];
        let (length, from) = socket.recv_from(&mut request).await?;
        let mapped = SocketAddr::new(from.ip().to_canonical(), from.port());
        Ok((mesh::stun::answer(&request[..length], mapped), from))
    };
    loop {
        match retry_socket(receive).await {
            // A client whose answer is lost asks again.
            (Some(answer), client) => _ = socket.try_send_to(&answer, client),
            (None, _) => drops.count(Reason::Malformed),
        }
    }
}
