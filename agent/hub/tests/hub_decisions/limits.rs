//! The limits on clients and on nodes.

use std::net::{Ipv4Addr, Ipv6Addr};

use nodegraft_hub::relay::limits::{
    ClientLimits, MAX_CLIENTS, MAX_CLIENTS_PER_SOURCE, MAX_CONNECTIONS_PER_NODE, NodeLimits,
};
use tokio::sync::oneshot::error::TryRecvError;
use tokio::time::Instant;

use crate::support::advance;

#[test]
fn the_oldest_unauthenticated_client_makes_room_and_one_source_is_capped() {
    let limits = ClientLimits::default();
    let from = |number: u32| limits.acquire_unauthenticated(Ipv4Addr::from_bits(number).into());
    let mut slots: Vec<_> = (0..=MAX_CLIENTS as u32).filter_map(from).collect();
    assert_eq!(slots[0].try_recv(), Err(TryRecvError::Closed));
    assert_eq!(slots[1].try_recv(), Err(TryRecvError::Empty));
    let from_one_network = (0..100).filter_map(|host| {
        limits.acquire_unauthenticated(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, host, 0, 0, 1).into())
    });
    assert_eq!(from_one_network.collect::<Vec<_>>().len(), MAX_CLIENTS_PER_SOURCE);
}

#[tokio::test(start_paused = true)]
async fn one_source_cannot_use_up_the_passthrough_of_all() {
    let limits = ClientLimits::default();
    let passes =
        |number: &u32| limits.acquire_passthrough(Ipv4Addr::from_bits(*number).into()).is_some();
    assert_eq!([1; 200].into_iter().filter(passes).count(), 100);
    assert_eq!((2..1000).filter(passes).count(), 900);
    advance(1).await;
    assert_eq!([1; 200].into_iter().filter(passes).count(), 5);
}

#[test]
fn a_node_has_only_a_few_connections_at_once() {
    let limits = NodeLimits::default();
    let permits: Vec<_> = (0..10).filter_map(|_| limits.acquire("a")).collect();
    assert_eq!(permits.len(), MAX_CONNECTIONS_PER_NODE);
    assert!(limits.acquire("b").is_some());
    drop(permits);
    assert!(limits.acquire("a").is_some());
}

#[tokio::test(start_paused = true)]
async fn reconnecting_gains_a_node_no_announcements() {
    let limits = NodeLimits::default();
    let began = Instant::now();
    for _ in 0..20 {
        limits.acquire("a").unwrap().throttle_announcement().await;
    }
    assert_eq!(began.elapsed().as_secs(), 12);
}

#[tokio::test(start_paused = true)]
async fn the_names_of_nodes_that_have_left_are_dropped() {
    let limits = NodeLimits::default();
    let _connected = limits.acquire("stays");
    for number in 0..100 {
        limits.acquire(&format!("mi-{number}")).unwrap().throttle_announcement().await;
    }
    advance(2).await;
    let _new = limits.acquire("new");
    assert_eq!(limits.tracked_names(), 2);
}
