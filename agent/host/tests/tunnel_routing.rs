//! The overlay's interface, routes and rules on the real kernel, in a network namespace that each
//! test makes for itself. `ip` is the independent witness.
#![allow(clippy::unwrap_used)]

use std::io::Write;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::time::Duration;

use ipnet::Ipv4Net;
use model::resource::Tunnel;
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nodegraft_host::interfaces;
use nodegraft_host::netlink::{Monitor, NetworkChange, link, sockets};
use nodegraft_host::tunnel::{HubForwarding, check_ranges, routing};

const OWNER: u32 = 4242;

/// A site's own network, which nodegraft must leave as it is.
const SITE: &str = "link set lo up
link add lan0 up type veth peer name router0
link set router0 up
address add 192.168.7.2/24 dev lan0
route add default via 192.168.7.1 metric 50
route add blackhole 192.168.9.0/24 table 77
rule add from 192.168.9.1 table 77
rule add fwmark 7 table 41641 priority 9";

/// The commands with which release 0.1 makes [`tunnel`].
const RELEASE_0_1: &str = "tuntap add dev graft0 mode tun user 4242 multi_queue vnet_hdr
link set graft0 addrgenmode none
link set graft0 mtu 1420 up
address replace 10.127.0.5/32 dev graft0
route replace 10.127.0.0/16 dev graft0 src 10.127.0.5 metric 100
route replace 10.160.0.0/12 dev graft0 src 10.127.0.5 metric 100
route replace throw 10.127.0.0/16 table 41641
route replace throw 10.160.0.0/12 table 41641
route replace 0.0.0.0/0 dev graft0 table 41641
route replace 192.0.2.0/24 dev graft0 table 41641
route replace 198.18.0.0/16 dev graft0 table 41642
rule add from 10.127.0.0/16 lookup 41641 priority 4164
rule add from 10.160.0.0/12 lookup 41641 priority 4164
rule add from 0.0.0.0/32 to 198.18.0.0/16 iif lo lookup 41642 priority 4164
rule add to 192.0.2.1/32 iif lo ipproto 6 dport 443 lookup 41641 priority 4164";

fn cidr(text: &str) -> Ipv4Net {
    text.parse().unwrap()
}

fn tunnel() -> Tunnel {
    Tunnel {
        address: "10.127.0.5".parse().unwrap(),
        pod_cidr: Some(cidr("10.160.3.0/24")),
        cidrs: vec![cidr("10.127.0.0/16"), cidr("10.160.0.0/12")],
        gateway_networks: vec![cidr("0.0.0.0/0"), cidr("192.0.2.0/24")],
        mtu: 1420,
        services: Some(cidr("198.18.0.0/16")),
        api_servers: vec!["192.0.2.1:443".parse().unwrap()],
        redirects: Vec::new(),
        snat: Default::default(),
    }
}

/// Runs one `ip` command for each line.
fn ip(script: &str) -> String {
    let run = |line: &str| {
        let output = Command::new("ip").args(line.split(' ')).output().expect("iproute2");
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    script.lines().map(run).collect()
}

fn snapshot() -> String {
    ip("-4 -oneline address\n-4 route show table all\n-4 rule")
}

fn in_new_namespace(test: impl FnOnce() + Send + 'static) {
    let thread = std::thread::spawn(|| match unshare(CloneFlags::CLONE_NEWNET) {
        Ok(()) => {
            ip(SITE);
            test();
        }
        // Past the test harness, which would hide it.
        Err(Errno::EPERM) => {
            std::io::stderr().write_all(b"skipped: this test needs root\n").unwrap()
        }
        Err(error) => panic!("cannot make a network namespace: {error}"),
    });
    thread.join().unwrap();
}

#[test]
fn a_tunnel_of_release_0_1_is_in_place_and_is_removed_whole() {
    in_new_namespace(|| {
        let site = snapshot();
        ip(RELEASE_0_1);
        let made = snapshot();
        assert_eq!(routing::drift(&tunnel()).unwrap(), [""; 0]);
        routing::configure_node(&tunnel(), OWNER).unwrap();
        assert_eq!(snapshot(), made);

        routing::remove_node().unwrap();
        assert_eq!(snapshot(), site);
        assert!(!interfaces::exists("graft0"));
        routing::remove_node().unwrap();
    });
}

#[test]
fn a_new_tunnel_is_the_same_as_that_of_release_0_1() {
    in_new_namespace(|| {
        let routing_state = || ip("-4 route show table all\n-4 rule\n-brief address show graft0");
        ip(RELEASE_0_1);
        let expected = routing_state();
        routing::remove_node().unwrap();
        assert_eq!(
            routing::drift(&tunnel()).unwrap(),
            ["its interface", "routes", "routing rules"]
        );

        routing::configure_node(&tunnel(), OWNER).unwrap();
        assert_eq!(routing_state(), expected);
        let details = ip("-details link show graft0");
        for fact in ["mtu 1420", "multi_queue", "persist on", "user 4242", "addrgenmode none"] {
            assert!(details.contains(fact), "{fact} is not in {details}");
        }
    });
}

#[test]
fn each_kind_of_drift_is_named_and_put_right() {
    in_new_namespace(|| {
        for (damage, named) in [
            ("link set graft0 mtu 1300", "its interface"),
            ("link set graft0 down", "its interface"),
            ("address flush dev graft0", "its interface"),
            ("link delete graft0", "its interface"),
            ("route delete 10.160.0.0/12", "routes"),
            ("route replace 192.0.2.0/24 via 192.168.7.1 table 41641", "routes"),
            ("route add 203.0.113.0/24 via 192.168.7.1 table 41642", "routes"),
            ("route add blackhole 203.0.113.0/24 table 41641 metric 3", "routes"),
            ("rule delete to 192.0.2.1 priority 4164", "routing rules"),
            ("rule add from 10.9.0.0/16 lookup 41641 priority 4164", "routing rules"),
        ] {
            routing::configure_node(&tunnel(), OWNER).unwrap();
            ip(damage);
            assert_eq!(routing::drift(&tunnel()).unwrap().first(), Some(&named), "{damage}");
            routing::configure_node(&tunnel(), OWNER).unwrap();
            assert_eq!(routing::drift(&tunnel()).unwrap(), [""; 0], "{damage}");
        }
    });
}

#[test]
fn nothing_of_an_earlier_assignment_stays() {
    in_new_namespace(|| {
        ip(RELEASE_0_1);
        let moved = Tunnel {
            cidrs: vec![cidr("10.127.0.0/16")],
            api_servers: Vec::new(),
            redirects: Vec::new(),
            gateway_networks: Vec::new(),
            ..tunnel()
        };
        routing::configure_node(&moved, OWNER).unwrap();
        assert!(!snapshot().contains("10.160.") && !snapshot().contains("192.0.2."));

        let moved = Tunnel { address: "10.127.0.6".parse().unwrap(), ..moved };
        routing::configure_node(&moved, OWNER).unwrap();
        assert!(!snapshot().contains("10.127.0.5"));
        assert_eq!(routing::drift(&moved).unwrap(), [""; 0]);
    });
}

#[test]
fn a_hub_sends_from_its_address_that_is_listed_singly() {
    in_new_namespace(|| {
        let Tunnel { address, cidrs, .. } = tunnel();
        routing::configure_hub(address, &cidrs, &[cidr("192.168.7.0/24")], 1420).unwrap();
        assert!(ip("route show 10.127.0.0/16").contains("src 10.127.0.5"));
        routing::configure_hub(address, &cidrs, &[cidr("192.168.7.2/32")], 1420).unwrap();
        assert!(ip("route show 10.127.0.0/16").contains("src 192.168.7.2"));
    });
}

#[test]
fn addresses_and_the_default_route_are_read() {
    in_new_namespace(|| {
        ip("link add wan0 up mtu 1400 type bridge
address add 172.16.0.2 peer 172.16.0.1 dev wan0
address add 169.254.3.3/16 dev wan0
link add off0 type bridge
address add 172.17.0.2/24 dev off0");
        let networks = interfaces::networks().unwrap();
        let networks = Vec::from_iter(networks.iter().map(|(name, cidr)| format!("{name} {cidr}")));
        assert_eq!(networks, ["lan0 192.168.7.2/24", "wan0 172.16.0.2/32"]);
        let mtu_at = |address: &str| interfaces::mtu_at(address.parse().unwrap()).unwrap();
        assert_eq!(mtu_at("172.16.0.2"), Some(("wan0".into(), 1400)));
        assert_eq!(mtu_at("172.16.0.1"), None);

        let default = || interfaces::default_address().unwrap().map(|ip| ip.to_string());
        assert_eq!(default().unwrap(), "192.168.7.2");
        ip("route add default metric 5 nexthop via 172.16.0.1 nexthop via 192.168.7.1");
        assert_eq!(default().unwrap(), "172.16.0.2");
        ip("route flush exact 0.0.0.0/0");
        assert_eq!(default(), None);
    });
}

#[test]
fn a_floating_alias_is_not_the_machines_address() {
    in_new_namespace(|| {
        ip("link add wan0 up type bridge
address add 172.16.1.9/24 dev wan0 label wan0:vip
address add 172.16.0.2/24 dev wan0
route flush exact 0.0.0.0/0
route add default via 172.16.0.1");
        assert_eq!(interfaces::default_address().unwrap(), Some([172, 16, 0, 2].into()));
    });
}

#[test]
fn an_owners_wider_blackhole_is_not_shadowed() {
    in_new_namespace(|| {
        ip("route add blackhole 10.0.0.0/8");
        let ours = cidr("10.80.0.0/16");
        let overlap =
            |local: Ipv4Net, is_whole| (is_whole && local.contains(&ours)).then_some(ours);
        assert!(check_ranges(overlap).unwrap_err().cause.contains("10.0.0.0/8"));
    });
}

#[test]
fn sockets_and_byte_counters_are_read() {
    in_new_namespace(|| {
        let socket = UdpSocket::bind("127.0.0.1:41641").unwrap();
        assert_eq!(sockets::udp_inodes(41641).unwrap().expect("udp_diag").len(), 1);
        assert_eq!(sockets::udp_inodes(41642).unwrap(), Some(Vec::new()));
        socket.send_to(&[0; 5000], "127.0.0.1:41641").unwrap();
        assert!(link::find("lo").unwrap().unwrap().sent_bytes > 5000);
    });
}

#[test]
fn a_cidr_that_overlaps_a_route_or_a_connection_is_refused() {
    in_new_namespace(|| {
        let refusal = |ours: &str| {
            let ours = cidr(ours);
            let overlap = |local: Ipv4Net, on_link: bool| {
                let overlaps = ours.contains(&local) || (on_link && local.contains(&ours));
                if overlaps { Some(ours) } else { None }
            };
            check_ranges(overlap).err().map(|problem| problem.cause)
        };
        assert_eq!(refusal("198.19.0.0/16"), None);
        assert!(refusal("192.168.7.128/25").unwrap().contains("192.168.7.0/24 through lan0"));

        ip("address add 198.19.0.9/32 dev lo");
        let listener = TcpListener::bind("198.19.0.9:0").unwrap();
        let _connection = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        assert!(refusal("198.19.0.0/16").unwrap().contains("talks to 198.19.0.9"));

        ip("link add tailscale0 type bridge");
        assert!(refusal("100.100.0.0/24").unwrap().contains("through tailscale0"));

        ip(RELEASE_0_1);
        ip("route add blackhole 10.160.3.0/26");
        assert_eq!(refusal("10.160.0.0/12"), None, "a CNI's route within our own CIDR");
    });
}

#[test]
fn the_monitor_hears_of_addresses_and_default_routes() {
    in_new_namespace(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let mut monitor = Monitor::subscribe().unwrap();
            let mut hears = async |command, is_expected: fn(NetworkChange) -> bool| {
                ip(command);
                let listen = async { while !is_expected(monitor.changed().await.unwrap()) {} };
                tokio::time::timeout(Duration::from_secs(30), listen).await.expect(command);
            };
            hears("route replace default via 192.168.7.9 metric 50", |change| change.default_route)
                .await;
            hears("address add 192.168.8.2/24 dev lan0", |change| change.interfaces).await;
        });
    });
}

const HUB_WITH_TWO_LANS: &str = "link add back.7 up type veth peer name router1
link set router1 up
address add 192.168.8.2/24 dev back.7";

fn set_ip_forward(value: &str) {
    nodegraft_host::kernel::set_sysctl("net.ipv4.ip_forward", value).unwrap();
}

/// Whether the kernel takes such a packet: from one LAN to the machine, to the overlay, to the other LAN
/// and past it, and from the overlay to a LAN.
fn routed() -> [bool; 5] {
    [
        "192.168.8.2 from 192.168.8.9 iif back.7",
        "10.160.3.2 from 192.168.8.9 iif back.7",
        "192.168.7.9 from 192.168.8.9 iif back.7",
        "198.51.100.1 from 192.168.8.9 iif back.7",
        "192.168.8.9 from 10.160.3.2 iif graft-hub",
    ]
    .map(|packet| {
        let asked = Command::new("ip").args(["route", "get"]).args(packet.split(' ')).output();
        asked.unwrap().status.success()
    })
}

#[test]
fn a_hub_forwards_for_the_overlay_and_routes_between_its_lans_only_if_the_owner_does() {
    const OVERLAY_ONLY: [bool; 5] = [true, true, false, false, true];
    in_new_namespace(|| {
        let cidrs = tunnel().cidrs;
        set_ip_forward("0");
        ip(HUB_WITH_TWO_LANS);
        routing::configure_hub("10.127.0.1".parse().unwrap(), &cidrs, &[], 1420).unwrap();
        // As it is done for VRFs.
        ip("rule add lookup local priority 32765\nrule delete priority 0");
        let before = snapshot();
        let mut forwarding = HubForwarding::new(cidrs.clone()).unwrap();
        forwarding.apply().unwrap();
        assert_eq!(routed(), OVERLAY_ONLY);

        ip("rule delete iif back.7 priority 4163");
        forwarding.apply().unwrap();
        assert_eq!(routed(), OVERLAY_ONLY);

        set_ip_forward("1");
        forwarding.apply().unwrap();
        assert_eq!((routed(), snapshot()), ([true; 5], before.clone()));
        set_ip_forward("0");
        forwarding.apply().unwrap();
        assert_eq!(routed(), OVERLAY_ONLY);

        let mut after_a_kill = HubForwarding::new(cidrs).unwrap();
        after_a_kill.remove().unwrap();
        assert_eq!((routed(), snapshot()), ([true, false, false, false, false], before));
    });
}
