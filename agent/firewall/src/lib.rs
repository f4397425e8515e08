//! `nodegraft-firewall.service`, which keeps a node's pods under the rules that a hub sends and the host's
//! services off the overlay, and the CNI plugin through which it learns of each pod before its first packet.

pub mod cni;
pub mod control;
mod denials;
mod enforcer;
mod host_services;
mod hub;
mod leases;
mod packet_log;
mod pods;
mod refusals;
mod sandbox;
mod scan;
pub mod service;
pub mod settings;
mod state;
pub mod test_port;
mod unverified;
