//! Peers that leave the map, change their key or address, or restart.

use std::time::Duration;

use mesh::map::Role;

use crate::network::{Machine, Simulation};
use crate::packets::{self, ip};

#[tokio::test(start_paused = true)]
async fn a_new_map_keeps_the_sessions_of_unchanged_peers() {
    let mut simulation = Simulation::direct_pair().await;
    simulation.machines.push(Machine::new(3, Role::Node));
    simulation.publish_map();
    assert!(simulation.is_direct() && simulation.reaches(0, 1));
    assert_eq!(simulation.handshakes(), 0);
    assert!(simulation.reaches(0, 2));
}

#[tokio::test(start_paused = true)]
async fn a_removed_peer_is_cut_off_at_once_in_both_directions() {
    let mut simulation = Simulation::direct_pair().await;
    let mut map = simulation.map_for(0);
    map.remove(1);
    simulation.machines[0].plane.set_peers(map);
    assert!(!simulation.reaches(1, 0) && !simulation.reaches(0, 1));
    simulation.machines[0].assert_drops([("unauthenticated", 1), ("no_peer", 1)]);

    // By now it has tried the relay too.
    for _ in 0..10 {
        simulation.run(Duration::from_secs(1)).await;
        assert!(!simulation.reaches(1, 0));
    }
    assert!(simulation.direct_path(1, 0).is_none());

    simulation.publish_map();
    assert!(simulation.converse(Duration::from_secs(3)).await <= Duration::from_secs(1));
}

#[tokio::test(start_paused = true)]
async fn after_a_change_of_key_only_the_new_key_is_accepted() {
    let mut simulation = Simulation::direct_pair().await;
    let old = std::mem::replace(&mut simulation.machines[1], Machine::new(2, Role::Node));
    simulation.publish_map();
    assert!(simulation.reaches(0, 1) && simulation.reaches(1, 0));

    // The old key fails with the session that it has, and in a new handshake.
    let restarted = old.restarted();
    for holder in [old, restarted] {
        simulation.machines[1] = holder;
        simulation.machines[1].plane.set_peers(simulation.map_for(1));
        let before = simulation.machines[0].plane.drops.by_name()["unauthenticated"];
        assert!(!simulation.reaches(1, 0));
        simulation.run(Duration::from_secs(3)).await;
        assert!(simulation.machines[0].take_delivered().is_empty());
        assert!(simulation.machines[0].drops()["unauthenticated"] > before);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_cidr_that_is_taken_from_a_peer_is_no_longer_routed_to_it() {
    let mut simulation = Simulation::direct_pair().await;
    let mut map = simulation.map_for(0);
    map[1].member.pod_cidr = "10.160.8.0/24".parse().ok();
    simulation.machines[0].plane.set_peers(map);
    assert!(!simulation.reaches(0, 1));
    simulation.machines[0].assert_drops([("no_peer", 1)]);

    let near = &simulation.machines[0];
    near.send(packets::udp(near.pod(), ip("10.127.0.2"), b"makes a new session"));
    simulation.settle();
    assert!(!simulation.reaches(1, 0));
    assert_eq!(simulation.machines[0].drops()["foreign_source"], 1);
}

#[tokio::test(start_paused = true)]
async fn a_restarted_peer_is_reached_again_although_it_sends_nothing() {
    for udp_works in [true, false] {
        let mut simulation = Simulation { udp_works, ..Simulation::pair() };
        simulation.converse(Duration::from_secs(1)).await;
        simulation.machines[1] = simulation.machines[1].restarted();
        simulation.publish_map();
        assert!(!simulation.reaches(0, 1));
        // The next probe shows it that a session is expected.
        simulation.run(Duration::from_secs(5)).await;
        assert!(simulation.reaches(0, 1), "with UDP: {udp_works}");
    }
}
