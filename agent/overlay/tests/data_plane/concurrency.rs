//! A worker that is held up in a read or a send, while other threads use the same peer.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::devices::Queues;
use crate::network::Simulation;
use crate::packets;

/// It is reached only when a test fails.
const DEADLOCK: Duration = Duration::from_secs(60);

#[tokio::test(start_paused = true)]
async fn no_lock_is_held_during_a_read_or_a_send() {
    type Slot = fn(&mut Queues) -> &mut Option<Box<dyn FnOnce() + Send>>;
    let slots: [Slot; 2] =
        [|queues| &mut queues.when_tun_is_drained, |queues| &mut queues.during_next_send];
    // The first send is a probe without a session, and data with one.
    for (slot, has_session) in slots.into_iter().flat_map(|slot| [(slot, false), (slot, true)]) {
        let mut simulation = Simulation::pair();
        if has_session {
            simulation.converse(Duration::from_secs(1)).await;
        }
        let plane = simulation.machines[0].plane.clone();
        let map = simulation.map_for(0);
        let (report, outcome) = mpsc::channel();
        let use_peer_elsewhere = move || {
            let (done, finished) = mpsc::channel();
            thread::spawn(move || {
                plane.set_peers(map);
                done.send(plane.is_active())
            });
            report.send(finished.recv_timeout(DEADLOCK)).unwrap();
        };
        let devices = &simulation.machines[0].devices;
        devices.with(|queues| *slot(queues) = Some(Box::new(use_peer_elsewhere)));
        assert!(simulation.reaches(0, 1));
        assert!(matches!(outcome.try_recv(), Ok(Ok(_))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_stalled_worker_is_not_overtaken_and_sends_what_the_others_have_read() {
    const OVERTAKING: usize = 3000;
    let mut simulation = Simulation::direct_pair().await;
    let [near, far] = &simulation.machines[..] else { unreachable!() };
    let packet = packets::udp(near.pod(), far.pod(), b"overtaking");
    let second = near.second_devices.clone();
    second.with(|queues| queues.tun_reads.extend(vec![(Default::default(), packet); OVERTAKING]));

    let mut worker = near.plane.worker(1);
    let stall = move || {
        while second.with(|queues| !queues.tun_reads.is_empty()) {
            worker.on_tun_readable();
            worker.send();
        }
    };
    near.devices.with(|queues| queues.during_next_send = Some(Box::new(stall)));
    let stalled = packets::udp(near.pod(), far.pod(), b"stalled");
    near.send(stalled.clone());
    simulation.machines[0].work();

    simulation.settle();
    let delivered = simulation.machines[1].take_delivered();
    assert_eq!(delivered.len(), OVERTAKING + 1);
    assert_eq!(delivered[0], stalled);
    simulation.machines[1].assert_drops([]);
}
