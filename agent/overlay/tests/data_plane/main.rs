//! Packets between data planes whose TUN queues, UDP sockets and relay are in memory.
#![allow(clippy::unwrap_used)]

mod concurrency;
mod devices;
mod filters;
mod membership;
mod network;
mod offloads;
mod packets;
mod paths;
mod queueing;
mod raw_peer;
mod udp_relay;
