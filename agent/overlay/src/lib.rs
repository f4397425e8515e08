//! The overlay: a WireGuard data plane, which the hub shares, and the node's daemon around it.

pub mod control;
pub mod drops;
pub mod enrolment;
pub mod first_hub;
mod hub_choice;
pub mod hub_client;
pub mod learnt_hubs;
pub mod lines;
mod netcheck;
pub mod outbox;
mod peer_map;
pub mod plane;
mod port_mapping;
mod port_probing;
mod report;
mod route;
pub mod saved_map;
pub mod service;
mod state;
mod survey;
mod uplink;
pub mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic ends the process, so a poisoned lock is never seen for long.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the kernel has random numbers");
    bytes
}
