//! STUN binding requests and their answers (RFC 5389).

use std::net::SocketAddr;

use bytecodec::{DecodeExt, EncodeExt};
use stun_codec::rfc5389::attributes::XorMappedAddress;
use stun_codec::rfc5389::methods::BINDING;
use stun_codec::{Message, MessageClass, MessageDecoder, MessageEncoder, TransactionId};

pub type Id = [u8; 12];

/// Other attributes are skipped.
type Binding = Message<XorMappedAddress>;

pub fn is_stun(datagram: &[u8]) -> bool {
    datagram.len() >= 20 && datagram[0] < 0x40 && datagram[4..8] == [0x21, 0x12, 0xa4, 0x42]
}

fn encode(message: Binding) -> Vec<u8> {
    MessageEncoder::new().encode_into_bytes(message).unwrap_or_default()
}

fn decode(datagram: &[u8], class: MessageClass) -> Option<Binding> {
    let message: Binding = MessageDecoder::new().decode_from_bytes(datagram).ok()?.ok()?;
    if message.class() == class && message.method() == BINDING { Some(message) } else { None }
}

pub fn request(id: Id) -> Vec<u8> {
    encode(Message::new(MessageClass::Request, BINDING, TransactionId::new(id)))
}

/// The answer to a request that came from `source`.
pub fn answer(request: &[u8], source: SocketAddr) -> Option<Vec<u8>> {
    let id = decode(request, MessageClass::Request)?.transaction_id();
    let mut answer = Message::new(MessageClass::SuccessResponse, BINDING, id);
    answer.add_attribute(XorMappedAddress::new(source));
    Some(encode(answer))
}

pub fn read_answer(datagram: &[u8]) -> Option<(Id, SocketAddr)> {
    let answer = decode(datagram, MessageClass::SuccessResponse)?;
    Some((*answer.transaction_id().as_bytes(), answer.attributes().next()?.address()))
}
