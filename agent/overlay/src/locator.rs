//! Finds the addresses at which this machine may be reached.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mesh::map::{Candidates, MAX_ENDPOINTS, Network};
use mesh::nat::Nat;
use mesh::stun;
use tokio::sync::mpsc;

use crate::plane::Plane;

/// Interfaces whose addresses mean something only on this machine, or only through the tunnel.
const PRIVATE_INTERFACES: [&str; 15] = [
    "antrea",
    "br-",
    "cali",
    "cilium",
    "cni",
    "docker",
    "flannel",
    "graft",
    "kube-",
    "nodelocal",
    "ovn",
    "tunl",
    "virbr",
    "vxlan.calico",
    "wireguard.cali",
];

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Location {
    pub local: Vec<SocketAddr>,
    pub public: Option<SocketAddr>,
    pub nat: Nat,
}

impl Location {
    pub fn candidates(&self) -> Candidates {
        let public = self.public.filter(|public| !self.local.contains(public));
        let endpoints = public.into_iter().chain(self.local.iter().copied()).take(MAX_ENDPOINTS);
        Candidates { endpoints: endpoints.collect(), nat: self.nat }
    }
}

pub fn local_endpoints(network: &Network, port: u16) -> Vec<SocketAddr> {
    let shared = host::interfaces::networks().into_iter();
    let shared = shared
        .filter(|(name, _)| !PRIVATE_INTERFACES.iter().any(|prefix| name.starts_with(prefix)));
    shared
        .map(|(_, net)| SocketAddr::new(net.addr(), port))
        .filter(|&one| network.allows_endpoint(one))
        .collect()
}

/// Asks the hub's two STUN ports. `first` hears the public address as soon as it is known, since
/// the second port may well be closed.
pub async fn ask(
    plane: &Plane,
    answers: &mut mpsc::Receiver<(stun::Id, SocketAddr)>,
    server: SocketAddr,
    local: &[SocketAddr],
    mut first: impl FnMut(SocketAddr),
) -> (Option<SocketAddr>, Nat) {
    let ids: [stun::Id; 2] = [crate::random(), crate::random()];
    let servers = [server, SocketAddr::new(server.ip(), server.port().wrapping_add(1))];
    let mut seen = [None; 2];
    for patience in [200, 400, 900] {
        (0..2).filter(|&at| seen[at].is_none()).for_each(|at| plane.ask_stun(servers[at], ids[at]));
        let listen = async {
            while seen.contains(&None)
                && let Some((id, address)) = answers.recv().await
            {
                let Some(at) = ids.iter().position(|asked| *asked == id) else { continue };
                seen[at] = Some(address);
                if at == 0 {
                    first(address);
                }
            }
        };
        let _ = tokio::time::timeout(Duration::from_millis(patience), listen).await;
    }
    (seen[0], Nat::classify(seen, &local.iter().map(SocketAddr::ip).collect::<Vec<IpAddr>>()))
}
