//! One request to the kernel, and its replies.
//!
//! rtnetlink's own connection skips a reply that it cannot decode, and ignores both the error code
//! at the end of a dump and the mark of an interrupted one. Each would read as a shorter list, so
//! only its socket, messages and builders are used.

use std::convert::Infallible;
use std::io;

use model::Problem;
use nix::errno::Errno;
use rtnetlink::packet_core::{
    NLA_ALIGNTO, NLA_HEADER_SIZE, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST,
    NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
    NlasIterator, Parseable,
};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::sys::protocols::NETLINK_ROUTE;
use rtnetlink::sys::{Socket, SocketAddr};

/// How often a dump is begun, if the kernel's list keeps changing under it.
const DUMP_ATTEMPTS: usize = 20;

/// The body of a message, not yet decoded.
pub struct Body(pub Vec<u8>);

impl NetlinkDeserializable for Body {
    type Error = Infallible;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self(payload.to_vec()))
    }
}

impl Body {
    pub fn decode<M: Parseable<[u8]>>(&self) -> io::Result<M> {
        M::parse(&self.0).map_err(invalid)
    }

    /// The value of one attribute, after a header of that length.
    pub fn attribute(&self, header: usize, kind: u16) -> Option<&[u8]> {
        attribute(self.0.get(header..)?, kind)
    }

    /// Decodes the header and only these kinds of attribute. The others vary with the driver and
    /// the kernel's version, and one that the library misreads must not fail a listing.
    pub fn decode_only<M: Parseable<[u8]>>(&self, header: usize, kinds: &[u16]) -> io::Result<M> {
        let (header, attributes) =
            self.0.split_at_checked(header).ok_or_else(|| invalid("a message is too short"))?;
        let mut kept = header.to_vec();
        for attribute in NlasIterator::new(attributes) {
            let attribute = attribute.map_err(invalid)?;
            if kinds.contains(&attribute.kind()) {
                let length = usize::from(attribute.length());
                kept.extend_from_slice(&attribute.into_inner()[..length]);
                kept.resize(kept.len().next_multiple_of(NLA_ALIGNTO), 0);
            }
        }
        Self(kept).decode()
    }
}

pub fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut attributes = NlasIterator::new(attributes).map_while(Result::ok);
    let attribute = attributes.find(|attribute| attribute.kind() == kind)?;
    let length = usize::from(attribute.length());
    attribute.into_inner().get(NLA_HEADER_SIZE..length)
}

pub fn invalid(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error.to_string())
}

/// The messages in one datagram.
pub fn split(mut datagram: &[u8]) -> io::Result<Vec<NetlinkMessage<Body>>> {
    let mut messages = Vec::new();
    while !datagram.is_empty() {
        let message = NetlinkMessage::<Body>::deserialize(datagram).map_err(invalid)?;
        let length = (message.header.length as usize).next_multiple_of(NLA_ALIGNTO);
        datagram = datagram.get(length..).unwrap_or_default();
        messages.push(message);
    }
    Ok(messages)
}

/// Reads datagrams up to the end of a dump, or the acknowledgement of a change.
fn read_replies(mut receive: impl FnMut() -> io::Result<Vec<u8>>) -> io::Result<Vec<Body>> {
    let mut bodies = Vec::new();
    loop {
        for message in split(&receive()?)? {
            if message.header.flags & NLM_F_DUMP_INTR != 0 {
                return Err(io::Error::new(io::ErrorKind::Interrupted, "the list keeps changing"));
            }
            match message.payload {
                NetlinkPayload::InnerMessage(body) => bodies.push(body),
                NetlinkPayload::Done(done) if done.code < 0 => {
                    return Err(io::Error::from_raw_os_error(-done.code));
                }
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                NetlinkPayload::Done(_) | NetlinkPayload::Error(_) => return Ok(bodies),
                NetlinkPayload::Overrun(_) => return Err(Errno::ENOBUFS.into()),
                _ => {}
            }
        }
    }
}

pub fn exchange(
    protocol: isize,
    request: impl NetlinkSerializable,
    flags: u16,
) -> io::Result<Vec<Body>> {
    // Connected to the kernel, the socket takes no datagram from a process.
    let socket = Socket::new(protocol)?;
    socket.connect(&SocketAddr::new(0, 0))?;
    exchange_on(&socket, request, flags)
}

pub fn exchange_on(
    socket: &Socket,
    request: impl NetlinkSerializable,
    flags: u16,
) -> io::Result<Vec<Body>> {
    let mut message =
        NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(request));
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    socket.send(&bytes, 0)?;
    read_replies(|| Ok(socket.recv_from_full()?.0))
}

pub fn dump(protocol: isize, request: impl NetlinkSerializable + Clone) -> io::Result<Vec<Body>> {
    for _ in 1..DUMP_ATTEMPTS {
        match exchange(protocol, request.clone(), NLM_F_DUMP) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
    exchange(protocol, request, NLM_F_DUMP)
}

/// Lists the machine's `what`. `read` gives `None` for an entry that is of no interest.
pub fn list<T>(
    what: &str,
    request: RouteNetlinkMessage,
    read: impl Fn(&Body) -> io::Result<Option<T>>,
) -> model::Result<Vec<T>> {
    let entries = dump(NETLINK_ROUTE, request)
        .and_then(|bodies| bodies.iter().filter_map(|body| read(body).transpose()).collect());
    entries.map_err(|error| failure(format!("cannot list this machine's {what}"), &error))
}

/// Makes a change. The errors in `already_done` mean that somebody else has just made it.
pub fn change(
    what: &str,
    request: RouteNetlinkMessage,
    flags: u16,
    already_done: &[Errno],
) -> model::Result<()> {
    let Err(error) = exchange(NETLINK_ROUTE, request, NLM_F_ACK | flags) else { return Ok(()) };
    if already_done.iter().any(|&errno| error.raw_os_error() == Some(errno as i32)) {
        return Ok(());
    }
    Err(failure(format!("cannot {what}"), &error))
}

pub fn failure(what: String, error: &io::Error) -> Problem {
    let problem = |fix| Problem::new(what, format!("netlink failed: {error}"), fix);
    match error.kind() {
        io::ErrorKind::Interrupted => problem("Try again.").transient(),
        io::ErrorKind::PermissionDenied => {
            problem("Run it as root, with CAP_NET_ADMIN, where AF_NETLINK sockets are allowed.")
        }
        _ => problem("Look for the kernel's reason in `journalctl --dmesg`."),
    }
}

#[cfg(test)]
mod tests {
    use nix::libc::{IFLA_IFNAME, IFLA_MTU, RTM_NEWLINK};
    use rtnetlink::packet_core::{NLMSG_DONE, NLMSG_ERROR};
    use rtnetlink::packet_route::link::{LinkAttribute, LinkMessage};

    use super::*;

    fn message(kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
        let length = 16 + body.len() as u32;
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body]
            .concat()
    }

    fn count_replies(datagrams: Vec<Vec<u8>>) -> Result<usize, io::ErrorKind> {
        let mut datagrams = datagrams.into_iter();
        let replies = read_replies(|| datagrams.next().ok_or(io::ErrorKind::BrokenPipe.into()));
        replies.map(|bodies| bodies.len()).map_err(|error| error.kind())
    }

    #[test]
    fn a_dump_is_whole_or_an_error() {
        let entry = message(RTM_NEWLINK, 0, &[0; 16]);
        let done = |flags, code: i32| message(NLMSG_DONE, flags, &code.to_ne_bytes());
        let denied = -(Errno::EPERM as i32);
        let refusal = message(NLMSG_ERROR, 0, &[&denied.to_ne_bytes()[..], &[0; 16]].concat());
        for (last, expected) in [
            ([entry.clone(), done(0, 0)].concat(), Ok(2)),
            (done(0, denied), Err(io::ErrorKind::PermissionDenied)),
            (refusal, Err(io::ErrorKind::PermissionDenied)),
            (done(NLM_F_DUMP_INTR, 0), Err(io::ErrorKind::Interrupted)),
            (entry[..20].to_vec(), Err(io::ErrorKind::InvalidData)),
            (entry.clone(), Err(io::ErrorKind::BrokenPipe)),
        ] {
            assert_eq!(count_replies(vec![entry.clone(), last]), expected);
        }
    }

    #[test]
    fn only_an_attribute_that_is_needed_can_fail_a_listing() {
        let attribute = |kind: u16, value: [u8; 2]| {
            [&6u16.to_ne_bytes()[..], &kind.to_ne_bytes(), &value, &[0; 2]].concat()
        };
        let short_mtu = attribute(IFLA_MTU, [0; 2]);
        let body = Body([vec![0; 16], short_mtu, attribute(IFLA_IFNAME, *b"a\0")].concat());
        let link: LinkMessage = body.decode_only(16, &[IFLA_IFNAME]).unwrap();
        assert_eq!(link.attributes, [LinkAttribute::IfName("a".into())]);
        assert!(body.decode_only::<LinkMessage>(16, &[IFLA_MTU]).is_err());
    }
}
