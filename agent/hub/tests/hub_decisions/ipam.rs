//! Addresses and pod CIDRs under contention, and when they run out.

use std::collections::BTreeSet;

use cluster::overlay_peers::PeerSpec;
use model::pool::Subnet;
use nodegraft_hub::control::ipam::blocks;

use crate::support::*;

fn machines(count: usize) -> Vec<Machine> {
    (0..count).map(|number| Machine::new(format!("node-{number}"))).collect()
}

fn assert_no_overlap(api: &FakeApi) {
    let cidrs: Vec<_> = api.peers().values().flat_map(PeerSpec::cidrs_in_use).collect();
    for (index, cidr) in cidrs.iter().enumerate() {
        assert_eq!(
            cidrs[..index].iter().find(|other| model::cidr::overlap(*cidr, **other)),
            None,
            "{cidr}"
        );
    }
}

#[test]
fn every_block_of_a_subnet_comes_once() {
    let sorted = |cidr: &str, block_prefix| {
        let cidr = cidr.parse().unwrap();
        let subnet =
            Subnet { id: "a".into(), cidr, block_prefix, zone: None, tags: Default::default() };
        let mut all: Vec<_> = blocks(&subnet, "node").map(|block| block.to_string()).collect();
        all.sort();
        all
    };
    assert_eq!(sorted("10.0.0.0/30", 32), ["10.0.0.1/32", "10.0.0.2/32"]);
    assert_eq!(sorted("10.0.0.0/23", 24), ["10.0.0.0/24", "10.0.1.0/24"]);
}

#[test]
fn fifty_enrolments_at_once_on_two_replicas_get_no_duplicate() {
    simulate(async {
        let api = FakeApi::new();
        let tight = config_of("10.127.0.0/26", "10.160.0.0/18");
        let _hubs = tokio::join!(
            Replica::start(&api, "hub.a", &tight),
            Replica::start(&api, "hub.b", &tight)
        );
        let answers = enrol_at_once(&api, &machines(50)).await;
        let cas: BTreeSet<_> =
            answers.into_iter().map(|answer| answer.unwrap().ca.to_vec()).collect();
        assert_eq!(cas.len(), 1);
        assert_eq!(api.peers().len(), 52);
        assert_no_overlap(&api);
        assert!(api.conflicts() > 0, "nothing has raced");
    });
}

#[test]
fn an_enrolment_does_not_list_the_claims_of_all_before_it() {
    simulate(async {
        let (api, _hub) = overlay().await;
        for machine in machines(40) {
            machine.enrol(&api).await;
        }
        // A list for each would give 2,400.
        let listed = api.objects_listed("overlayclaims");
        assert!((1..600).contains(&listed), "{listed}");
    });
}

#[test]
fn of_many_that_race_for_the_last_blocks_each_block_goes_to_one() {
    for seed in 0..5 {
        simulate(async {
            let api = FakeApi::seeded(seed);
            let tight = config_of("10.127.0.0/24", "10.160.0.0/22");
            let _hubs = tokio::join!(
                Replica::start(&api, "hub.a", &tight),
                Replica::start(&api, "hub.b", &tight)
            );
            let answers = enrol_at_once(&api, &machines(10)).await;
            let denials: Vec<_> = answers.into_iter().filter_map(Result::err).collect();
            assert_eq!(denials.len(), 6, "seed {seed}");
            denials.iter().for_each(|denial| assert_contains(denial, "is full"));
            assert_no_overlap(&api);
        });
    }
}

#[test]
fn replicas_with_different_node_prefixes_give_out_no_overlapping_cidrs() {
    for seed in 0..3 {
        simulate(async {
            let api = FakeApi::seeded(seed);
            let narrow = config_of("10.127.0.0/24", "10.160.0.0/18");
            let mut wide = narrow.clone();
            wide.pod_subnets[0].block_prefix = 22;
            let _hubs = tokio::join!(
                Replica::start(&api, "hub.a", &narrow),
                Replica::start(&api, "hub.b", &wide)
            );
            for denial in
                enrol_at_once(&api, &machines(24)).await.into_iter().filter_map(Result::err)
            {
                assert_contains(denial, "is full");
            }
            assert!(api.peers().len() > 10, "seed {seed}");
            assert_no_overlap(&api);
        });
    }
}

#[test]
fn a_full_subnet_is_named_and_what_was_revoked_stays_in_quarantine() {
    for (config, full, room) in [
        (config_of("10.127.0.0/29", "10.160.0.0/16"), "node subnet 10.127.0.0/29 is full", 5),
        (config_of("10.127.0.0/24", "10.160.0.0/23"), "pod subnet 10.160.0.0/23 is full", 2),
    ] {
        simulate(async {
            let api = FakeApi::new();
            let _hub = Replica::start(&api, "hub.a", &config).await;
            let members = machines(room);
            assert!(enrol_at_once(&api, &members).await.iter().all(Result::is_ok));
            let before = api.peers();
            assert_contains(Machine::new("late").denial(&api).await, full);
            members[0].enrol(&api).await;
            assert_eq!(api.peers(), before);

            api.admin().revoke(&members[0].name).await.unwrap();
            advance(60).await;
            assert_contains(Machine::new("later").denial(&api).await, full);
        });
    }
}

#[test]
fn a_subnet_that_is_added_is_used_once_the_first_is_full() {
    simulate(async {
        let api = FakeApi::new();
        let hub = Replica::start(&api, "hub.a", &config_of("10.127.0.0/30", "10.160.0.0/16")).await;
        let early = Machine::new("early");
        let late = Machine::new("late");
        early.enrol(&api).await;
        assert_contains(late.denial(&api).await, "is full");
        let before = early.address(&api);

        let mut stopped = hub.stop().await;
        let added = config_of("10.127.8.0/24", "10.160.0.0/16").node_subnets.remove(0);
        stopped.config.node_subnets.push(added.clone());
        let _hub = stopped.start(&api).await;
        late.enrol(&api).await;
        early.enrol(&api).await;
        assert!(added.cidr.contains(&late.address(&api)));
        assert_eq!(early.address(&api), before);
    });
}

#[test]
fn a_cidr_whose_claim_is_lost_goes_to_nobody_else() {
    simulate(async {
        let api = FakeApi::new();
        let _hub =
            Replica::start(&api, "hub.a", &config_of("10.127.0.0/24", "10.160.0.0/24")).await;
        Machine::new("a").enrol(&api).await;
        advance(3).await;
        api.delete_all(CLAIMS);
        assert_contains(Machine::new("b").denial(&api).await, "is full");
        eventually("its claims", || api.claims_of("a").len() == 3).await;
    });
}

#[test]
fn a_name_whose_record_was_deleted_gets_the_cidr_that_it_still_has_a_claim_on() {
    simulate(async {
        let api = FakeApi::new();
        let hub = Replica::start(&api, "hub.a", &config()).await;
        let machine = Machine::new("a");
        machine.enrol(&api).await;
        let before = machine.pod_cidr(&api);
        api.delete(PEERS, "a");
        advance(5).await;

        // A new name would draw from this one first.
        let mut stopped = hub.stop().await;
        let first = config_of("10.127.0.0/24", "10.161.0.0/16").pod_subnets.remove(0);
        stopped.config.pod_subnets.insert(0, first);
        let _hub = stopped.start(&api).await;
        machine.enrol(&api).await;
        assert_eq!(machine.pod_cidr(&api), before);
    });
}
