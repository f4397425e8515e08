//! `nodegraft-firewall.service`, which keeps a node's pods under the rules that a hub sends, and the
//! CNI plugin through which it learns of each pod before that pod's first packet.

pub mod cni;
pub mod control;
mod denials;
mod enforcer;
mod hub;
mod leases;
mod pods;
mod sandbox;
mod scan;
pub mod service;
mod state;
