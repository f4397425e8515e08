//! Two peers choose paths over a simulated network with NATs, delay and loss. Every run is fixed by
//! its seed.
#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use nodegraft_mesh::path::{Endpoint, PathSelector, Route, Time, Transport};
use nodegraft_mesh::{nat, relay};

const STEP: Duration = Duration::from_millis(10);
const SEEDS: std::ops::Range<u64> = 0..40;
const HUB: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)), 3478);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Nat {
    None,
    Easy,
    Hard,
    /// A hard one that forwards the machine's port to it.
    Forwarding,
    NoUdp,
}

#[derive(Clone, Copy)]
enum Datagram {
    Ping(u64),
    Pong(u64),
    Data,
}

/// A machine behind a Linux router, which admits only the answers to what went out.
struct Host {
    nat: Nat,
    local: SocketAddr,
    public: Ipv4Addr,
    /// Public port and remote address.
    mappings: BTreeSet<(u16, SocketAddr)>,
    selector: PathSelector,
    last_data: Time,
    longest_gap: Duration,
    probes: usize,
}

impl Host {
    fn source_for(&mut self, to: SocketAddr) -> SocketAddr {
        let port = match self.nat {
            Nat::None => return self.local,
            Nat::Hard | Nat::Forwarding => {
                let known = self.mappings.iter().find(|(_, remote)| *remote == to);
                known.map_or(50_000 + self.mappings.len() as u16, |(port, _)| *port)
            }
            Nat::Easy | Nat::NoUdp => self.local.port(),
        };
        self.mappings.insert((port, to));
        (self.public, port).into()
    }

    fn admits(&mut self, from: SocketAddr, to: SocketAddr) -> bool {
        match self.nat {
            Nat::Forwarding if to == (self.public, self.local.port()).into() => {
                // The answers leave by the port that was called.
                self.mappings.insert((to.port(), from));
                true
            }
            Nat::None => to == self.local,
            Nat::NoUdp => false,
            Nat::Easy | Nat::Hard | Nat::Forwarding => {
                to.ip() == self.public && self.mappings.contains(&(to.port(), from))
            }
        }
    }
}

struct Simulation {
    hosts: [Host; 2],
    same_lan: bool,
    now: Time,
    random: fastrand::Rng,
    loss: f32,
    delay: Duration,
    mtu: u16,
    /// Whether UDP from each host is cut.
    cut: [bool; 2],
    /// The relay is a TCP connection: slower, and lossless while it is up.
    relay_from: Time,
    /// Whether the hub relays over UDP.
    udp_relay: bool,
    talking: bool,
    /// By arrival: the receiver, the way that it comes, and the datagram.
    in_flight: BTreeMap<(Time, u64), (usize, Route, Datagram)>,
    sent: u64,
}

impl Simulation {
    fn new(seed: u64, nats: [Nat; 2], same_lan: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let hosts = [0, 1].map(|n: u8| Host {
            nat: nats[usize::from(n)],
            local: (Ipv4Addr::new(10, if same_lan { 0 } else { n }, 0, 10 + n), 41641).into(),
            public: Ipv4Addr::new(198, 51, 100, 1 + n),
            mappings: BTreeSet::new(),
            selector: PathSelector::new(random.u64(..)),
            last_data: Time::ZERO,
            longest_gap: Duration::ZERO,
            probes: 0,
        });
        let mut simulation = Self {
            hosts,
            same_lan,
            now: Time::ZERO,
            loss: random.f32() * 0.05,
            delay: Duration::from_millis(random.u64(1..150)),
            mtu: 1440,
            cut: [false; 2],
            relay_from: Time::ZERO,
            udp_relay: true,
            talking: true,
            in_flight: BTreeMap::new(),
            sent: 0,
            random,
        };
        simulation.announce();
        simulation
    }

    fn endpoint(&self, address: SocketAddr) -> Endpoint {
        Endpoint {
            address,
            lan: self.same_lan && self.hosts.iter().any(|host| host.local == address),
        }
    }

    /// Each learns the other's local address, and the public one that STUN shows.
    fn announce(&mut self) {
        for n in 0..2 {
            let seen = match self.hosts[n].nat {
                Nat::NoUdp => None,
                _ => Some(self.hosts[n].source_for(HUB)),
            };
            let port = self.hosts[n].local.port();
            let forwarded = seen.and_then(|seen| nat::Nat::Unknown.forwarded_endpoint(seen, port));
            let endpoints = seen
                .into_iter()
                .chain(forwarded)
                .chain([self.hosts[n].local])
                .map(|address| self.endpoint(address))
                .collect();
            self.hosts[1 - n].selector.set_candidates(endpoints);
        }
    }

    fn send(&mut self, n: usize, to: Transport, size: u16, datagram: Datagram) {
        let (delay, from) = match to {
            Transport::Both(to) => {
                self.send(n, Transport::Direct(to), size, datagram);
                return self.send(n, Transport::Relay, size, datagram);
            }
            Transport::Relay | Transport::UdpRelay if self.now < self.relay_from => return,
            Transport::Relay => (self.delay * 2, Route::Relay),
            Transport::UdpRelay => {
                let blocked = self.hosts.iter().any(|host| host.nat == Nat::NoUdp);
                let too_large = size + relay::HEADER as u16 > self.mtu;
                if !self.udp_relay || blocked || too_large || self.random.f32() < self.loss {
                    return;
                }
                (self.delay * 2, Route::UdpRelay)
            }
            Transport::Direct(to) if self.endpoint(to).lan => {
                (Duration::from_millis(1), Route::Direct(self.endpoint(self.hosts[n].local)))
            }
            Transport::Direct(to) => {
                let from = self.hosts[n].source_for(to);
                let lost = self.cut[n] || size > self.mtu || self.random.f32() < self.loss;
                if lost || self.hosts[n].nat == Nat::NoUdp || !self.hosts[1 - n].admits(from, to) {
                    return;
                }
                (self.delay, Route::Direct(self.endpoint(from)))
            }
        };
        self.sent += 1;
        self.in_flight.insert((self.now + delay, self.sent), (1 - n, from, datagram));
    }

    fn step(&mut self) {
        self.now += STEP;
        let now = self.now;
        while let Some(entry) = self.in_flight.first_entry().filter(|entry| entry.key().0 <= now) {
            let (n, from, datagram) = entry.remove();
            let host = &mut self.hosts[n];
            match datagram {
                Datagram::Pong(id) => host.selector.on_pong(now, id),
                Datagram::Data => {
                    host.selector.on_traffic(now);
                    host.longest_gap =
                        host.longest_gap.max(now - std::mem::replace(&mut host.last_data, now));
                }
                Datagram::Ping(id) => {
                    host.selector.on_ping(now, from);
                    self.send(n, from.transport(), 0, Datagram::Pong(id));
                }
            }
        }
        for n in 0..2 {
            let selector = &mut self.hosts[n].selector;
            if (self.talking && selector.on_traffic(now)) || now.as_millis().is_multiple_of(100) {
                selector.tick(now);
            }
            let transport = selector.transport(now);
            let mtu = selector.mtu();
            for probe in selector.take_probes() {
                self.hosts[n].probes += 1;
                self.send(n, probe.to.transport(), probe.size, Datagram::Ping(probe.id));
            }
            if self.talking {
                self.send(n, transport, mtu, Datagram::Data);
            }
        }
    }

    fn run(&mut self, seconds: u64) {
        let until = self.now + Duration::from_secs(seconds);
        while self.now < until {
            self.step();
        }
    }

    fn kinds(&self) -> [&'static str; 2] {
        self.hosts.each_ref().map(|host| match host.selector.healthy_path(self.now) {
            Some(path) if path.endpoint.lan => "lan",
            Some(_) => "direct",
            None if host.selector.udp_relay(self.now).is_some() => "udp relay",
            None => "tcp relay",
        })
    }

    fn reaches(&mut self, seconds: u64, condition: impl Fn(&Self) -> bool) -> bool {
        let until = self.now + Duration::from_secs(seconds);
        while !condition(self) && self.now < until {
            self.step();
        }
        condition(self)
    }

    fn settles_on(&mut self, kind: &str) -> bool {
        self.reaches(20, |simulation| simulation.kinds() == [kind; 2])
    }

    /// How long a TCP connection would stand still: it resends after 0.2 s, and then at doubling
    /// intervals, until one attempt falls after the gap.
    fn longest_pause(&self) -> Duration {
        let gaps = self.hosts.iter().map(|host| host.longest_gap.max(self.now - host.last_data));
        let gap = gaps.max().unwrap();
        (1..)
            .map(|attempt| Duration::from_millis(200) * (2u32.pow(attempt) - 1))
            .find(|&at| at >= gap)
            .unwrap()
    }
}

fn direct_pair(seed: u64) -> Simulation {
    let mut simulation = Simulation::new(seed, [Nat::Easy; 2], false);
    assert!(simulation.settles_on("direct"), "seed {seed}");
    simulation.run(2 + seed % 5);
    simulation
}

#[test]
fn every_pair_of_networks_gets_the_best_path_that_it_allows() {
    let all = [Nat::None, Nat::Easy, Nat::Hard, Nat::Forwarding, Nat::NoUdp];
    for (seed, near, far) in
        SEEDS.flat_map(|seed| all.map(|near| all.map(|far| (seed, near, far))).concat())
    {
        let expected = match (near, far) {
            (Nat::NoUdp, _) | (_, Nat::NoUdp) => "tcp relay",
            (Nat::None, _) | (_, Nat::None) | (Nat::Easy, Nat::Easy) => "direct",
            (Nat::Forwarding, _) | (_, Nat::Forwarding) => "direct",
            _ => "udp relay",
        };
        let mut simulation = Simulation::new(seed, [near, far], false);
        assert_eq!(simulation.hosts[0].selector.transport(simulation.now), Transport::Relay);
        simulation.run(10);
        assert!(
            simulation.settles_on(expected),
            "seed {seed}: {near:?} and {far:?} got {:?}",
            simulation.kinds()
        );
        assert!(simulation.longest_pause() < Duration::from_secs(5), "seed {seed}");
    }
}

#[test]
fn a_lan_wins_and_needs_no_hub() {
    for (seed, nat) in SEEDS.flat_map(|seed| [(seed, Nat::Easy), (seed, Nat::NoUdp)]) {
        let mut simulation = Simulation::new(seed, [nat; 2], true);
        simulation.relay_from = if seed % 2 == 0 { Time::MAX } else { Time::ZERO };
        simulation.run(1);
        assert_eq!(simulation.kinds(), ["lan"; 2], "seed {seed}");
    }
}

#[test]
fn a_cut_in_one_or_both_directions_pauses_traffic_for_under_five_seconds() {
    for (seed, cut) in
        SEEDS.flat_map(|seed| [[true, true], [true, false], [false, true]].map(|cut| (seed, cut)))
    {
        let mut simulation = direct_pair(seed);
        simulation.cut = cut;
        simulation.run(20);
        assert!(simulation.settles_on("udp relay"), "seed {seed}");
        simulation.cut = [false; 2];
        assert!(simulation.settles_on("direct"), "seed {seed}");
        assert!(
            simulation.longest_pause() < Duration::from_secs(5),
            "seed {seed}: {:?}",
            simulation.longest_pause()
        );
    }
}

#[test]
fn a_silent_udp_relay_gives_way_to_tcp_in_time_for_the_retransmission_at_three_seconds() {
    for seed in SEEDS {
        let mut simulation = Simulation::new(seed, [Nat::Hard; 2], false);
        assert!(simulation.settles_on("udp relay"), "seed {seed}");
        simulation.run(2 + seed % 5);
        simulation.udp_relay = false;
        simulation.run(10);
        assert_eq!(simulation.kinds(), ["tcp relay"; 2], "seed {seed}");
        simulation.udp_relay = true;
        assert!(simulation.settles_on("udp relay"), "seed {seed}");
        assert!(simulation.longest_pause() <= Duration::from_secs(3), "seed {seed}");
    }
}

#[test]
fn the_mtu_of_the_udp_relay_follows_its_links_down_and_up() {
    for seed in SEEDS {
        let mut simulation = Simulation::new(seed, [Nat::Hard; 2], false);
        for (link, expected) in [(1440, 1420), (1340, 1320), (1420, 1400)] {
            simulation.mtu = link;
            let mtu = |host: &Host, now| host.selector.udp_relay(now).map(|path| path.mtu);
            let measured = |simulation: &Simulation| {
                simulation.hosts.iter().all(|host| mtu(host, simulation.now) == Some(expected))
            };
            assert!(simulation.reaches(30, measured), "seed {seed}: {link}");
        }
        assert!(simulation.longest_pause() < Duration::from_secs(5), "seed {seed}");
    }
}

#[test]
fn a_new_public_address_pauses_traffic_for_under_five_seconds() {
    for seed in SEEDS {
        let mut simulation = direct_pair(seed);
        simulation.hosts[0].public = Ipv4Addr::new(198, 51, 100, 99);
        simulation.hosts[0].mappings.clear();
        // The node notices at its next ping to the hub, connects again, and asks STUN.
        simulation.relay_from = simulation.now + Duration::from_secs(1) + simulation.delay * 8;
        simulation.run(3);
        simulation.announce();
        assert!(simulation.settles_on("direct"), "seed {seed}");
        simulation.run(2);
        assert!(
            simulation.longest_pause() < Duration::from_secs(5),
            "seed {seed}: {:?}",
            simulation.longest_pause()
        );
    }
}

#[test]
fn a_move_that_is_noticed_does_not_wait_for_silence() {
    for seed in SEEDS {
        let mut simulation = direct_pair(seed);
        simulation.loss = 0.0;
        assert!(simulation.settles_on("direct"), "seed {seed}");
        simulation.hosts.iter_mut().for_each(|host| host.longest_gap = Duration::ZERO);
        simulation.hosts[0].public = Ipv4Addr::new(198, 51, 100, 99);
        simulation.hosts[0].mappings.clear();
        simulation.hosts[0].selector.doubt();
        simulation.announce();
        simulation.run(5);
        assert_eq!(simulation.kinds(), ["direct"; 2], "seed {seed}");
        // The relay is twice as long as the direct path.
        let gaps = simulation.hosts.each_ref().map(|host| host.longest_gap);
        assert!(
            gaps.iter().all(|&gap| gap <= 2 * (simulation.delay + STEP)),
            "seed {seed}: {gaps:?}"
        );
    }
}

#[test]
fn the_mtu_follows_the_path_down_and_up() {
    for seed in SEEDS {
        let mut simulation = direct_pair(seed);
        for (link, expected) in [(1340, 1340), (1210, 1200), (1440, 1420)] {
            simulation.mtu = link;
            let measured = |simulation: &Simulation| {
                simulation.hosts.iter().all(|host| {
                    host.selector
                        .healthy_path(simulation.now)
                        .is_some_and(|path| path.mtu == expected)
                })
            };
            assert!(simulation.reaches(90, measured), "seed {seed}: {link}");
        }
        assert!(simulation.longest_pause() < Duration::from_secs(5), "seed {seed}");
    }
}

#[test]
fn heavy_loss_never_stops_traffic_for_long() {
    for seed in SEEDS {
        let mut simulation = direct_pair(seed);
        simulation.loss = 0.4;
        simulation.run(60);
        assert!(simulation.longest_pause() < Duration::from_secs(5), "seed {seed}");
    }
}

#[test]
fn an_idle_pair_falls_silent() {
    for nat in [Nat::Easy, Nat::Hard] {
        let mut simulation = Simulation::new(1, [nat; 2], false);
        simulation.run(5);
        simulation.talking = false;
        simulation.run(40);
        let before = simulation.hosts.each_ref().map(|host| host.probes);
        simulation.run(60);
        assert_eq!(simulation.hosts.each_ref().map(|host| host.probes), before);
    }
}
