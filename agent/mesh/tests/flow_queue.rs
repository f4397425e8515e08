//! Fairness and congestion signals, on a link of a given speed.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use nodegraft_mesh::flow_queue::FlowQueue;

const START: Duration = Duration::ZERO;

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[test]
fn a_quiet_flow_is_next_however_much_the_busy_ones_have_queued() {
    let mut queue = FlowQueue::default();
    for flow in (0..8).cycle().take(400) {
        queue.push(START, flow, (), 65_000);
    }
    for _ in 0..8 {
        queue.pop(START);
    }
    queue.push(START, 99, (), 80);
    assert_eq!(queue.pop(START).unwrap().flow, 99);
}

#[test]
fn flows_share_the_bytes_whatever_their_packets_size_and_each_keeps_its_order() {
    let sizes = [100, 1400, 65_000];
    let mut queue = FlowQueue::default();
    for (flow, size) in (0..).zip(sizes) {
        (0..2_000_000 / size).for_each(|number| queue.push(START, flow, number, size));
    }
    let mut sent = [0; 3];
    while let Some(next) = queue.pop(START) {
        let flow = next.flow as usize;
        assert_eq!(next.item, sent[flow] / sizes[flow]);
        sent[flow] += sizes[flow];
        assert!(sent.iter().max().unwrap() - sent.iter().min().unwrap() <= 65_000, "{sent:?}");
    }
    assert!(queue.is_empty());
}

#[test]
fn a_flow_that_queues_one_packet_at_a_time_cannot_starve_another() {
    let mut queue = FlowQueue::default();
    (0..100).for_each(|_| queue.push(START, 1, (), 1000));
    for _ in 0..100 {
        if queue.bytes_of(0) == 0 {
            queue.push(START, 0, (), 1000);
        }
        queue.pop(START);
    }
    assert_eq!(queue.bytes_of(1), 50_000);
}

/// When a flow is signalled, if one packet comes and one goes each millisecond behind `backlog`.
fn signals(backlog: u64) -> Vec<u64> {
    let mut queue = FlowQueue::default();
    let is_signalled = |&now: &u64| {
        queue.push(millis(now), 0, (), 1400);
        now >= backlog && queue.pop(millis(now)).unwrap().is_congested
    };
    (0..450).filter(is_signalled).collect()
}

#[test]
fn a_standing_delay_is_signalled_ever_more_often_and_a_short_one_never() {
    assert_eq!(signals(5), [0; 0]);
    assert_eq!(signals(20), [120, 220, 291, 349, 399, 444]);
}

#[test]
fn a_burst_that_drains_is_not_signalled() {
    let mut queue = FlowQueue::default();
    (0..90).for_each(|_| queue.push(START, 0, (), 1400));
    assert!((0..90).all(|now| !queue.pop(millis(now)).unwrap().is_congested));
}

#[test]
fn room_is_made_at_the_head_of_the_longest_flow() {
    let mut queue = FlowQueue::default();
    queue.push(START, 0, "quiet", 100);
    queue.push(START, 1, "first", 1400);
    queue.push(START, 1, "second", 1400);
    assert_eq!((queue.shed(), queue.bytes()), (Some("first"), 1500));
}

#[test]
fn only_the_entries_from_before_a_deadline_expire() {
    let mut queue = FlowQueue::default();
    for (at, flow) in [(0, 1), (10, 2), (20, 1), (30, 1)] {
        queue.push(millis(at), flow, at, 100);
    }
    assert_eq!(queue.expire(millis(20)), 2);
    assert_eq!(queue.bytes(), 200);
    let left = std::iter::from_fn(|| queue.pop(millis(30)).map(|next| next.item));
    assert_eq!(Vec::from_iter(left), [20, 30]);
}
