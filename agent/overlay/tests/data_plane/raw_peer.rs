//! A member with a real WireGuard session and no data plane, which sends what a node never would.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use boringtun::noise::{Tunn, TunnResult};
use boringtun::x25519::{PublicKey, StaticSecret};
use mesh::map::{Key, Member, Role};

use crate::network::{Simulation, member};

pub const ENDPOINT: SocketAddr =
    SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(203, 0, 113, 9), 41641));

#[derive(Debug, Clone, Copy)]
pub enum Via {
    Udp,
    Relay,
}

/// It talks to the simulation's first machine.
pub struct RawPeer {
    pub member: Member,
    tunnel: Tunn,
    via: Via,
}

fn datagram(result: TunnResult<'_>) -> Vec<u8> {
    match result {
        TunnResult::WriteToNetwork(datagram) => datagram.to_vec(),
        other => panic!("nothing to send: {other:?}"),
    }
}

impl RawPeer {
    /// One that is in nobody's map.
    pub fn new(simulation: &Simulation, via: Via) -> Self {
        let secret = StaticSecret::from(nodegraft_overlay::random::<32>());
        let member = member(9, Role::Node, Key(PublicKey::from(&secret).to_bytes()));
        let target = simulation.machines[0].member.key.0.into();
        Self { member, tunnel: Tunn::new(secret, target, None, None, 7, None), via }
    }

    pub fn enrolled(simulation: &mut Simulation, via: Via) -> Self {
        let mut peer = Self::new(simulation, via);
        simulation.raw_peers.push(peer.member.clone());
        simulation.publish_map();
        assert!(peer.shake_hands(simulation));
        peer
    }

    /// Says whether the handshake is answered.
    pub fn shake_hands(&mut self, simulation: &mut Simulation) -> bool {
        simulation.clear_logs();
        let mut out = [0; 2048];
        let initiation = datagram(self.tunnel.format_handshake_initiation(&mut out, true));
        self.post(simulation, &initiation);
        let answer = match self.via {
            Via::Udp => simulation.udp_datagrams().next(),
            Via::Relay => simulation.relayed_datagrams().next(),
        };
        let Some(answer) = answer else { return false };
        let keepalive = datagram(self.tunnel.decapsulate(None, answer, &mut out));
        self.post(simulation, &keepalive);
        true
    }

    pub fn encrypt(&mut self, packet: &[u8]) -> Vec<u8> {
        datagram(self.tunnel.encapsulate(packet, &mut [0; 2048]))
    }

    /// Gives what the datagram makes the machine deliver.
    pub fn post(&self, simulation: &mut Simulation, datagram: &[u8]) -> Vec<Vec<u8>> {
        let target = &mut simulation.machines[0];
        match self.via {
            Via::Udp => target.receive_udp(ENDPOINT, datagram.to_vec()),
            Via::Relay => target.receive_relayed(self.member.address, datagram),
        }
        simulation.settle();
        simulation.machines[0].take_delivered()
    }

    /// Says whether the machine delivers a packet with these addresses.
    pub fn gets_through(
        &mut self,
        simulation: &mut Simulation,
        source: Ipv4Addr,
        destination: Ipv4Addr,
    ) -> bool {
        let packet = crate::packets::udp(source, destination, b"hello");
        let datagram = self.encrypt(&packet);
        let delivered = self.post(simulation, &datagram);
        assert!(delivered.is_empty() || delivered == [packet]);
        !delivered.is_empty()
    }
}
