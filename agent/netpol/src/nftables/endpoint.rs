use std::net::Ipv4Addr;

use crate::rules::PodId;

/// A pod's port on the node's bridge.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint<'a> {
    pub pod: &'a PodId,
    pub address: Ipv4Addr,
    /// The name of its veth on the host.
    pub interface: &'a str,
    pub mac: &'a str,
}

#[derive(Debug, Clone, Default)]
pub struct BridgePorts<'a> {
    pub pods: Vec<Endpoint<'a>>,
    /// The interface indexes of the ports that belong to no known pod.
    pub unknown: Vec<u32>,
}
