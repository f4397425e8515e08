//! The order in which subscribers get updates and packets.

use std::net::Ipv4Addr;
use std::sync::Arc;

use mesh::frame::Frame;
use mesh::publisher::Audience;
use nodegraft_hub::relay::broadcast::{Broadcast, Relayed};
use overlay::wire::Outbox;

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

    assert_eq!(queued_in(&early).await, [&b"ab"[..], &packet(SENDER, b"-"), b"c"].concat());
    assert_eq!(queued_in(&late).await, b"bcd");
}

#[tokio::test]
async fn flushes_on_another_thread_neither_reorder_nor_repeat_nor_lose_an_update() {
    let broadcast = Broadcast::default();
    let outbox = Arc::new(Outbox::default());
    broadcast.subscribe(RECIPIENT, outbox.clone(), Audience::Resuming);
    let mut expected = Vec::new();
    std::thread::scope(|scope| {
        let sender = scope.spawn(|| {
            for number in 0..20_000u32 {
                let update = number.to_be_bytes();
                broadcast.publish(&update);
                assert_eq!(broadcast.relay(SENDER, RECIPIENT, &update), Relayed::Queued);
                expected.extend(update);
                expected.extend(packet(SENDER, &update));
            }
        });
        while !sender.is_finished() {
            broadcast.flush();
        }
    });
    assert!(queued_in(&outbox).await == expected);
}
