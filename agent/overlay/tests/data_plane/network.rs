//! Machines joined by a UDP network and a relay, on tokio's paused clock.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use mesh::features::Features;
use mesh::frame::{Frame, Message};
use mesh::map::{Key, Member, Network, Role};
use mesh::packet::Ecn;
use mesh::path::{Path, Time};
use mesh::relay::Secret;
use nodegraft_overlay::enrolment::PrivateKey;
use nodegraft_overlay::lock;
use nodegraft_overlay::outbox::Outbox;
use nodegraft_overlay::plane::io::Envelope;
use nodegraft_overlay::plane::{
    Admission, Inbound, PeerConfig, Plane, Relay, Stun, UdpRelay, Worker,
};
use tun_rs::VirtioNetHdr;

use crate::devices::{Devices, UdpSend};
use crate::packets;

pub const STEP: Duration = Duration::from_millis(100);
/// An address behind the hubs.
pub const CONTROL_PLANE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

pub fn member(number: u8, role: Role, key: Key) -> Member {
    let pods = format!("10.160.{number}.0/24").parse().unwrap();
    Member {
        name: format!("machine-{number}"),
        role,
        key,
        address: Ipv4Addr::new(10, 127, 0, number),
        pod_cidr: if role == Role::Node { Some(pods) } else { None },
    }
}

pub struct Machine {
    pub member: Member,
    pub endpoint: SocketAddr,
    pub plane: Arc<Plane>,
    /// Those of the first worker, which is the one that the simulation drives.
    pub devices: Devices,
    pub second_devices: Devices,
    /// Its connection to the relay.
    pub outbox: Arc<Outbox>,
    /// The hub's end of that connection.
    pub hubs_outbox: Arc<Outbox>,
    /// These three come from [`Simulation::attach`].
    pub udp_relays: Vec<Arc<UdpRelay>>,
    pub relay_secret: Option<Secret>,
    pub admissions: Vec<Admission>,
    /// The challenges that it has repeated to a hub.
    pub challenges: Vec<u64>,
    key: PrivateKey,
    pub worker: Worker,
    inbound: Inbound,
}

impl Machine {
    pub fn new(number: u8, role: Role) -> Self {
        Self::with_key(number, role, PrivateKey::generate())
    }

    fn with_key(number: u8, role: Role, key: PrivateKey) -> Self {
        let member = member(number, role, key.public().unwrap());
        let network = Network {
            cidrs: vec!["10.127.0.0/16".parse().unwrap(), "10.160.0.0/12".parse().unwrap()],
            gateway_networks: vec![
                "192.0.2.0/24".parse().unwrap(),
                "192.0.2.11/32".parse().unwrap(),
            ],
        };
        let [devices, second_devices] = [Devices::default(), Devices::default()];
        let sends = devices.with(|queues| queues.udp_sends.clone());
        second_devices.with(|queues| queues.udp_sends = sends);
        let workers = vec![devices.io(), second_devices.io()];
        let plane = Plane::new(workers, &key, member.clone(), network, Stun::Server).unwrap();
        let plane = Arc::new(plane);
        Self {
            endpoint: (Ipv4Addr::new(198, 51, 100, number), 41641).into(),
            worker: plane.worker(0),
            inbound: Inbound::default(),
            outbox: Arc::default(),
            hubs_outbox: Arc::default(),
            udp_relays: Vec::new(),
            relay_secret: None,
            admissions: Vec::new(),
            challenges: Vec::new(),
            member,
            plane,
            devices,
            second_devices,
            key,
        }
    }

    /// The same machine, with no tunnel and no peer.
    pub fn restarted(&self) -> Self {
        Self::with_key(self.member.address.octets()[3], self.member.role, self.key.clone())
    }

    pub fn pod(&self) -> Ipv4Addr {
        self.member.pod_cidr.unwrap().hosts().nth(4).unwrap()
    }

    pub fn send(&self, packet: Vec<u8>) {
        self.send_offloaded(VirtioNetHdr::default(), packet);
    }

    pub fn send_offloaded(&self, offloads: VirtioNetHdr, packet: Vec<u8>) {
        self.devices.with(|queues| queues.tun_reads.push_back((offloads, packet)));
    }

    pub fn take_delivered(&self) -> Vec<Vec<u8>> {
        self.take_offloaded().into_iter().map(|(_, packet)| packet).collect()
    }

    pub fn take_offloaded(&self) -> Vec<(VirtioNetHdr, Vec<u8>)> {
        self.devices.with(|queues| std::mem::take(&mut queues.tun_writes))
    }

    pub fn receive_udp(&self, from: SocketAddr, datagram: Vec<u8>) {
        self.receive(Envelope { from, ecn: Ecn::NotEct }, datagram);
    }

    fn receive(&self, envelope: Envelope, datagram: Vec<u8>) {
        self.devices.with(|queues| queues.udp_arrivals.push_back((envelope, datagram)));
    }

    pub fn receive_relayed(&mut self, source: Ipv4Addr, datagram: &[u8]) {
        self.inbound.relayed(&self.plane, source, datagram);
    }

    /// The counters that are not zero.
    pub fn drops(&self) -> BTreeMap<String, u64> {
        self.plane.drops.by_name().into_iter().filter(|(_, count)| *count > 0).collect()
    }

    pub fn assert_drops<const N: usize>(&self, expected: [(&str, u64); N]) {
        assert_eq!(self.drops(), expected.map(|(name, count)| (name.to_owned(), count)).into());
    }

    /// Empties its TUN queue and its socket.
    pub fn work(&mut self) {
        self.inbound.flush(&self.plane);
        self.plane.send_held();
        while self.worker.has_backlog() || self.devices.with(|queues| !queues.tun_reads.is_empty())
        {
            self.worker.on_tun_readable();
            self.worker.send();
        }
        while self.devices.with(|queues| !queues.udp_arrivals.is_empty()) {
            self.worker.on_udp_readable();
        }
    }

    pub fn take_udp_sends(&self) -> Vec<UdpSend> {
        self.devices.with(|queues| std::mem::take(&mut *lock(&queues.udp_sends)))
    }

    pub fn take_relay_frames(&mut self) -> Vec<(Ipv4Addr, Vec<u8>)> {
        let mut bytes = Vec::new();
        assert!(self.outbox.drain(&mut bytes).now_or_never().is_none());
        let mut rest = &bytes[..];
        let mut frames = Vec::new();
        while let Some((frame, length)) = Frame::decode(rest).unwrap() {
            match frame {
                Frame::Packet { peer, payload } => frames.push((peer, payload.to_vec())),
                Frame::Message(message) => self.on_message(*message),
                other => panic!("a data plane has sent {other:?}"),
            }
            rest = &rest[length..];
        }
        assert!(rest.is_empty());
        frames
    }

    /// Does what its hub would.
    fn on_message(&mut self, message: Message) {
        match message {
            Message::Relay { secret } => self.relay_secret = Some(secret),
            Message::Bind { challenge } => {
                self.challenges.push(challenge);
                self.admissions.iter().for_each(|admission| admission.bind(challenge));
            }
            other => panic!("a data plane has sent {other:?}"),
        }
    }
}

pub struct Simulation {
    pub machines: Vec<Machine>,
    /// Peers that the test plays itself.
    pub raw_peers: Vec<Member>,
    pub udp_works: bool,
    /// Without it, UDP goes only to and from hubs.
    pub direct_works: bool,
    /// A longer UDP payload vanishes without an ICMP error.
    pub max_datagram: usize,
    /// Call [`Self::publish_map`] after changing it.
    pub relay_works: bool,
    /// The same. It is what the map says of every machine.
    pub features: Features,
    /// A router marks every datagram that allows it.
    pub is_congested: bool,
    /// While it is set, what goes to the relay gathers here.
    pub slow_relay: Option<Vec<(usize, Ipv4Addr, Vec<u8>)>>,
    /// All that was sent over UDP, whether or not it arrived.
    pub udp_log: Vec<UdpSend>,
    /// All that was sent to the relay, with its destination.
    pub relay_log: Vec<(Ipv4Addr, Vec<u8>)>,
}

impl Simulation {
    pub fn new(roles: &[Role]) -> Self {
        let simulation = Self {
            machines: (1..).zip(roles).map(|(number, &role)| Machine::new(number, role)).collect(),
            raw_peers: Vec::new(),
            udp_works: true,
            direct_works: true,
            max_datagram: usize::MAX,
            relay_works: true,
            features: Features::BUILT_IN,
            is_congested: false,
            slow_relay: None,
            udp_log: Vec::new(),
            relay_log: Vec::new(),
        };
        simulation.publish_map();
        simulation
    }

    pub fn pair() -> Self {
        Self::new(&[Role::Node; 2])
    }

    /// Two nodes that have a session and a direct path, with empty logs.
    pub async fn direct_pair() -> Self {
        let mut simulation = Self::pair();
        simulation.converse(Duration::from_secs(1)).await;
        assert!(simulation.is_direct());
        simulation.clear_logs();
        simulation
    }

    /// What the hub would tell machine `at` of everybody, itself included.
    pub fn map_for(&self, at: usize) -> Vec<PeerConfig> {
        let config = |member: &Member, endpoints| {
            let Machine { outbox, udp_relays, .. } = &self.machines[at];
            let udp = udp_relays.last().cloned();
            let relay = Relay { outbox: outbox.clone(), label: member.address, udp };
            let relay = if self.relay_works { Some(relay) } else { None };
            PeerConfig { member: member.clone(), endpoints, features: self.features, relay }
        };
        let machines = self.machines.iter().map(|peer| config(&peer.member, vec![peer.endpoint]));
        machines.chain(self.raw_peers.iter().map(|member| config(member, Vec::new()))).collect()
    }

    pub fn publish_map(&self) {
        for (at, machine) in self.machines.iter().enumerate() {
            machine.plane.set_peers(self.map_for(at));
        }
    }

    /// Lets a node use a hub's UDP relay. It sends by the last that it was given.
    pub fn attach(&mut self, node: usize, hub: usize) {
        let (endpoint, forwarder) =
            (self.machines[hub].endpoint, self.machines[hub].plane.forwarder());
        let node = &mut self.machines[node];
        node.udp_relays.push(node.plane.open_udp_relay(endpoint, node.outbox.clone()));
        assert!(node.take_relay_frames().is_empty());
        let secret = node.relay_secret.as_ref().unwrap();
        node.admissions.push(forwarder.admit(
            node.member.address,
            secret,
            node.hubs_outbox.clone(),
        ));
        self.publish_map();
    }

    pub fn clear_logs(&mut self) {
        self.udp_log.clear();
        self.relay_log.clear();
    }

    /// Carries packets until none is left. No time passes.
    pub fn settle(&mut self) {
        let mut quiet_rounds = 0;
        while quiet_rounds < 2 {
            let logged = self.udp_log.len() + self.relay_log.len();
            for at in 0..self.machines.len() {
                self.machines[at].work();
                self.carry_udp(at);
                self.carry_relayed(at);
            }
            // A machine may go on with what it has held because of the round before.
            quiet_rounds = if logged == self.udp_log.len() + self.relay_log.len() {
                quiet_rounds + 1
            } else {
                0
            };
        }
    }

    fn carry_udp(&mut self, from: usize) {
        let sender = &self.machines[from];
        for send in sender.take_udp_sends() {
            let receiver = self.machines.iter().find(|machine| machine.endpoint == send.to);
            for datagram in &send.datagrams {
                if let Some(receiver) = receiver
                    && self.udp_works
                    && (self.direct_works
                        || [sender, receiver].iter().any(|end| end.member.role == Role::Hub))
                    && datagram.len() <= self.max_datagram
                {
                    let is_marked = self.is_congested && send.ecn != Ecn::NotEct;
                    let ecn = if is_marked { Ecn::Ce } else { send.ecn };
                    receiver.receive(Envelope { from: sender.endpoint, ecn }, datagram.clone());
                }
            }
            self.udp_log.push(send);
        }
    }

    fn carry_relayed(&mut self, from: usize) {
        for (to, datagram) in self.machines[from].take_relay_frames() {
            match &mut self.slow_relay {
                Some(in_flight) => in_flight.push((from, to, datagram.clone())),
                None => self.deliver_relayed(from, to, &datagram),
            }
            self.relay_log.push((to, datagram));
        }
    }

    fn deliver_relayed(&mut self, from: usize, to: Ipv4Addr, datagram: &[u8]) {
        let source = self.machines[from].member.address;
        if let Some(receiver) = self.machines.iter_mut().find(|peer| peer.member.address == to) {
            receiver.receive_relayed(source, datagram);
        }
    }

    /// Delivers what a slow relay has gathered, and makes it fast.
    pub fn drain_slow_relay(&mut self) {
        for (from, to, datagram) in self.slow_relay.take().unwrap() {
            self.deliver_relayed(from, to, &datagram);
        }
        self.settle();
    }

    pub async fn run(&mut self, duration: Duration) {
        for _ in 0..duration.div_duration_f64(STEP).round() as u32 {
            self.settle();
            tokio::time::advance(STEP).await;
            for machine in &self.machines {
                machine.plane.tick();
            }
            self.settle();
        }
    }

    /// Sends a packet between the pods of two machines, and says whether it arrives at once.
    pub fn reaches(&mut self, from: usize, to: usize) -> bool {
        let payload = fastrand::u64(..).to_be_bytes();
        let packet = packets::udp(self.machines[from].pod(), self.machines[to].pod(), &payload);
        self.machines[from].send(packet.clone());
        self.settle();
        let delivered = self.machines[to].take_delivered();
        let copies = delivered.iter().filter(|&arrived| *arrived == packet).count();
        assert!(copies <= 1, "a packet was delivered twice");
        copies == 1
    }

    /// Has the first two machines send to each other at every step, and gives the longest time for
    /// which that failed.
    pub async fn converse(&mut self, duration: Duration) -> Duration {
        let end = tokio::time::Instant::now() + duration;
        let mut outage = Duration::ZERO;
        let mut longest = Duration::ZERO;
        while tokio::time::Instant::now() < end {
            let works = [self.reaches(0, 1), self.reaches(1, 0)] == [true; 2];
            outage = if works { Duration::ZERO } else { outage + STEP };
            longest = longest.max(outage);
            self.run(STEP).await;
        }
        longest
    }

    pub fn direct_path(&self, from: usize, to: usize) -> Option<Path> {
        let address = self.machines[to].member.address;
        self.machines[from].plane.path_status(address, Time::ZERO)?.direct
    }

    pub fn is_direct(&self) -> bool {
        self.direct_path(0, 1).is_some() && self.direct_path(1, 0).is_some()
    }

    pub fn udp_datagrams(&self) -> impl Iterator<Item = &Vec<u8>> {
        self.udp_log.iter().flat_map(|send| &send.datagrams)
    }

    pub fn relayed_datagrams(&self) -> impl Iterator<Item = &Vec<u8>> {
        self.relay_log.iter().map(|(_, datagram)| datagram)
    }

    /// How many of WireGuard's handshake initiations were sent by either path.
    pub fn handshakes(&self) -> usize {
        let all = self.udp_datagrams().chain(self.relayed_datagrams());
        all.filter(|datagram| datagram.starts_with(&[1, 0, 0, 0])).count()
    }
}

pub fn is_wireguard_data(datagram: &[u8]) -> bool {
    datagram.starts_with(&[4, 0, 0, 0])
}
