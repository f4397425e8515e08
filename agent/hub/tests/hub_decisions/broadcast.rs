//! The order in which subscribers get updates and packets.

use std::net::Ipv4Addr;
use std::sync::Arc;

use mesh::frame::Frame;
use mesh::publisher::Audience;
use nodegraft_hub::relay::broadcast::{Broadcast, Relayed};
use overlay::outbox::Outbox;

const SENDER: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const RECIPIENT: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);

fn packet(source: Ipv4Addr, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    Frame::Packet { peer: source, payload }.encode(&mut bytes);
    bytes
}

async fn queued_in(outbox: &Outbox) -> Vec<u8> {
    let mut bytes = Vec::new();
    outbox.close();
    outbox.drain(&mut bytes).await.unwrap();
    bytes
}

#[tokio::test]
async fn each_hears_in_order_what_happened_since_it_subscribed() {
    let broadcast = Broadcast::default();
    let early = Arc::new(Outbox::default());
    let late = Arc::new(Outbox::default());
    broadcast.subscribe(RECIPIENT, early.clone(), Audience::Plain);
    broadcast.publish(b"a");
    broadcast.subscribe(SENDER, late.clone(), Audience::Resuming);
    broadcast.publish(b"b");
    assert_eq!(broadcast.relay(SENDER, RECIPIENT, b"-"), Relayed::Queued);
    broadcast.publish_now(b"c");
    broadcast.unsubscribe(RECIPIENT);
    broadcast.publish_now(b"d");
    assert_eq!(broadcast.relay(SENDER, RECIPIENT, b"-"), Relayed::NoPeer);

    assert_eq!(queued_in(&early).await, [&b"abc"[..], &packet(SENDER, b"-")].concat());
    assert_eq!(queued_in(&late).await, b"bcd");
}

#[tokio::test]
async fn flushes_on_another_thread_lose_no_update_and_no_packet_overtakes_one() {
    const COUNT: u32 = 20_000;
    let broadcast = Arc::new(Broadcast::default());
    let outbox = Arc::new(Outbox::default());
    broadcast.subscribe(RECIPIENT, outbox.clone(), Audience::Resuming);
    let closed = outbox.clone();
    let threads = std::thread::spawn(move || {
        std::thread::scope(|scope| {
            let sender = scope.spawn(|| {
                for number in (0..COUNT).map(u32::to_be_bytes) {
                    // An update is any bytes, and these can be read back as a frame.
                    broadcast.publish(&packet(RECIPIENT, &number));
                    assert_eq!(broadcast.relay(SENDER, RECIPIENT, &number), Relayed::Queued);
                }
            });
            while !sender.is_finished() {
                broadcast.flush();
            }
            closed.close();
        });
    });
    let mut bytes = Vec::new();
    outbox.drain(&mut bytes).await.unwrap();
    threads.join().unwrap();

    let (mut updates, mut packets) = (0, 0);
    let mut rest = &bytes[..];
    while let Some((Frame::Packet { peer, payload }, length)) = Frame::decode(rest).unwrap() {
        let count = if peer == RECIPIENT { &mut updates } else { &mut packets };
        assert_eq!(payload, u32::to_be_bytes(*count));
        *count += 1;
        assert!(packets <= updates);
        rest = &rest[length..];
    }
    assert_eq!((updates, packets, rest.len()), (COUNT, COUNT, 0));
}
