//! A pool's limits, its subnets, and who may join it.

use std::time::Duration;

use ipnet::Ipv4Net;
use model::pool::RESTRICTED_LABEL;
use serde_json::{Value, json};

use crate::support::*;

const ROLE: &str = "arn:aws:iam::111122223333:role";

async fn two_hubs(api: &FakeApi) -> (Replica, Replica) {
    let config = config_with(json!({
        "subnets": [
            {"cidr": "10.127.0.0/24", "use": "node"},
            {"cidr": "10.160.0.0/16", "use": "pod"},
            {"id": "far", "cidr": "10.161.0.0/16", "use": "pod", "zone": "rack-b", "tags": {"cni": "1"}},
            {"id": "near", "cidr": "10.162.0.0/16", "use": "pod", "zone": "rack-a", "tags": {"cni": "1"}},
            {"id": "web", "cidr": "10.163.0.0/16", "use": "pod"},
            {"id": "tiny", "cidr": "10.164.0.0/24", "use": "pod"},
            {"id": "guarded", "cidr": "10.165.0.0/16", "use": "pod"},
        ],
        "securityGroups": [{"id": "sg-1", "name": "db", "tags": {"team": "data"}}],
        "pools": [
            {"name": "ruled", "limits": {"cpu": 2}, "subnets": ["guarded"]},
            {"name": "closed", "allow": [format!("{ROLE}/path/hybrid-node"), "site-a"]},
        ],
    }));
    tokio::join!(Replica::start(api, "hub.a", &config), Replica::start(api, "hub.b", &config))
}

fn member(name: &str, cpus: u64, pool: Value) -> Machine {
    let capacity = json!({"cpuMillis": cpus * 1000, "memoryBytes": 1 << 30});
    Machine::new(name).asking_for(json!({"zone": "rack-a", "capacity": capacity, "pool": pool}))
}

fn limited_to(cpus: u64) -> Value {
    json!({"name": "small", "limits": {"cpuMillis": cpus * 1000}})
}

fn is_within(cidr: Ipv4Net, subnet: &str) -> bool {
    subnet.parse::<Ipv4Net>().unwrap().contains(&cidr)
}

#[test]
fn a_limit_holds_when_twenty_enrol_at_once_on_two_hubs() {
    for seed in 0..3 {
        simulate(async {
            let api = FakeApi::seeded(seed);
            let _hubs = two_hubs(&api).await;
            let machines: Vec<_> =
                (0..20).map(|number| member(&format!("n{number}"), 2, limited_to(15))).collect();
            let answers = enrol_at_once(&api, &machines).await;
            let denials: Vec<_> = answers.into_iter().filter_map(Result::err).collect();
            assert_eq!(denials.len(), 13, "seed {seed}");
            denials.iter().for_each(|denial| assert_contains(denial, "its limit is 15 CPUs"));
            assert_eq!(api.peers().values().filter(|peer| peer.pool.is_some()).count(), 7);
        });
    }
}

#[test]
fn a_member_of_a_full_pool_may_renew_and_a_revoked_one_leaves_its_room() {
    simulate(async {
        let api = FakeApi::new();
        let _hubs = two_hubs(&api).await;
        let first = member("a", 2, limited_to(2));
        first.enrol(&api).await;
        assert_contains(member("b", 2, limited_to(2)).denial(&api).await, "the pool small is full");
        let under_lower_limit = member("a", 2, limited_to(1)).allocation;
        first.asking_for(under_lower_limit).enrol(&api).await;
        assert_contains(member("a", 64, limited_to(2)).denial(&api).await, "is full");

        api.admin().revoke("a").await.unwrap();
        member("b", 2, limited_to(2)).enrol(&api).await;
        let little_memory = json!({"name": "small", "limits": {"memoryBytes": 1 << 30}});
        assert_contains(member("c", 1, little_memory).denial(&api).await, "1 GiB of memory");
    });
}

#[test]
fn a_node_that_is_denied_for_another_reason_keeps_no_room() {
    simulate(async {
        let api = FakeApi::new();
        let _hubs = two_hubs(&api).await;
        api.admin().remove("a").await.unwrap();
        assert_contains(member("a", 2, limited_to(2)).denial(&api).await, "is revoked");
        advance(1).await;
        member("b", 2, limited_to(2)).enrol(&api).await;
    });
}

#[test]
fn room_that_a_dead_replica_had_reserved_is_free_once_that_expires() {
    simulate(async {
        let api = FakeApi::new();
        let _hubs = two_hubs(&api).await;
        let reserved_until =
            |time| json!({"nodes": {"a": {"cpuMillis": 2000, "promisedUntil": time}}});
        api.create(
            POOLS,
            json!({"metadata": {"name": "small"}, "spec": reserved_until(minutes_ago(-5))}),
        );
        assert_contains(member("b", 2, limited_to(2)).denial(&api).await, "is full");
        api.patch(POOLS, "small", json!({"spec": reserved_until(minutes_ago(1))}));
        member("b", 2, limited_to(2)).enrol(&api).await;
    });
}

#[test]
fn a_limit_holds_through_a_loss_that_the_hub_has_not_heard_of_yet() {
    simulate(async {
        let api = FakeApi::new();
        let _hubs = two_hubs(&api).await;
        member("a", 2, limited_to(3)).enrol(&api).await;
        advance(5).await;
        // The CSR overtakes the deletions.
        api.stall_watches_of(PEERS, Duration::from_secs(1));
        api.delete_crds();
        api.apply_manifest(cluster::manifest::HUB);
        assert_contains(member("b", 2, limited_to(3)).denial(&api).await, "is full");
    });
}

#[test]
fn the_hubs_rules_beat_the_nodes() {
    simulate(async {
        let api = FakeApi::new();
        let _hubs = two_hubs(&api).await;
        let pool =
            json!({"name": "ruled", "limits": {"cpuMillis": 99000}, "podSubnets": [{"id": "web"}]});
        let first = member("a", 2, pool.clone());
        first.enrol(&api).await;
        assert!(is_within(first.pod_cidr(&api), "10.165.0.0/16"));
        assert_contains(member("b", 2, pool).denial(&api).await, "its limit is 2 CPUs");

        let outsider = member("c", 2, json!({"name": "other", "podSubnets": [{"id": "guarded"}]}));
        let denial = outsider.denial(&api).await;
        assert_contains(&denial, "no pod subnet matches");
        assert_contains(&denial, "10.162.0.0/16 (near, in rack-a, cni=1)");
    });
}

#[test]
fn a_closed_pool_is_open_to_its_groups_and_roles_alone() {
    simulate(async {
        let api = FakeApi::new();
        let _hubs = two_hubs(&api).await;
        let file_as = |name, group: &str, role: &str| {
            member(name, 2, json!({"name": "closed"})).file_edited(&api, |csr| {
                csr["spec"]["groups"] = json!(["system:nodes", group]);
                csr["spec"]["extra"] = json!({"canonicalArn": [format!("{ROLE}/{role}")]});
            })
        };
        answer_to(&api, &file_as("a", "site-a", "other")).await.unwrap();
        answer_to(&api, &file_as("b", "site-b", "hybrid-node")).await.unwrap();
        assert_contains(
            answer_to(&api, &file_as("c", "site-b", "other")).await.unwrap_err(),
            "not open to",
        );
    });
}

#[test]
fn a_node_gets_the_tagged_subnet_of_its_zone_and_keeps_it_when_it_renews() {
    simulate(async {
        let api = FakeApi::new();
        let _hubs = two_hubs(&api).await;
        let machine =
            member("a", 2, json!({"name": "batch", "podSubnets": [{"tags": {"cni": "1"}}]}));
        machine.enrol(&api).await;
        let before = machine.pod_cidr(&api);
        assert!(is_within(before, "10.162.0.0/16"));

        let successor = member("a", 2, json!({"name": "batch", "podSubnets": [{"id": "web"}]}));
        machine.clone().asking_for(successor.allocation.clone()).enrol(&api).await;
        assert_eq!(machine.pod_cidr(&api), before);
        advance(1).await;
        successor.enrol(&api).await;
        assert!(is_within(successor.pod_cidr(&api), "10.163.0.0/16"));
    });
}

#[test]
fn a_pools_full_subnet_is_named() {
    simulate(async {
        let api = FakeApi::new();
        let _hubs = two_hubs(&api).await;
        let pool = json!({"name": "cramped", "podSubnets": [{"id": "tiny"}]});
        member("a", 2, pool.clone()).enrol(&api).await;
        assert_contains(member("b", 2, pool).denial(&api).await, "10.164.0.0/24 (tiny) is full");
    });
}

#[test]
fn only_the_nodes_that_a_pools_allow_has_admitted_get_its_restricted_label() {
    simulate(async {
        let api = FakeApi::new();
        let _hubs = two_hubs(&api).await;
        let csr = member("a", 2, json!({"name": "closed"})).file_edited(&api, |csr| {
            csr["spec"]["groups"] = json!(["system:nodes", "site-a"]);
        });
        assert!(answer_to(&api, &csr).await.is_ok());
        member("b", 2, json!({"name": "ruled"})).enrol(&api).await;
        Machine::new("c").enrol(&api).await;
        for name in ["a", "b", "c"] {
            api.register_node(name);
            api.patch(
                "nodes",
                name,
                json!({"metadata": {"labels": {model::pool::LABEL: "closed"}}}),
            );
        }
        let label =
            |name| api.get("nodes", name).unwrap()["metadata"]["labels"][RESTRICTED_LABEL].clone();
        eventually("the label", || label("a") == "closed").await;
        advance(5).await;
        assert!(label("b").is_null() && label("c").is_null());

        api.admin().revoke("a").await.unwrap();
        eventually("the label to go", || label("a").is_null()).await;
    });
}

#[test]
fn members_are_labelled_after_etcd_is_restored() {
    simulate(async {
        let api = FakeApi::new();
        let _hubs = two_hubs(&api).await;
        roll_etcd_back(&api).await;
        let csr = member("a", 2, json!({"name": "closed"})).file_edited(&api, |csr| {
            csr["spec"]["groups"] = json!(["system:nodes", "site-a"]);
        });
        assert!(answer_to(&api, &csr).await.is_ok());
        api.register_node("a");
        let labels = || api.get("nodes", "a").unwrap()["metadata"]["labels"].clone();
        eventually("the label", || labels()[RESTRICTED_LABEL] == "closed").await;
    });
}

#[test]
fn a_selector_that_matches_no_security_group_is_denied() {
    simulate(async {
        let api = FakeApi::new();
        let _hubs = two_hubs(&api).await;
        let selecting = |term: Value| {
            let selectors = json!({"podSecurityGroupSelectorTerms": [term]});
            member("a", 2, json!({"name": "any", "groupSelectors": selectors}))
        };
        let denial = selecting(json!({"name": "db", "tags": {"team": "web"}})).denial(&api).await;
        assert_contains(
            denial,
            "podSecurityGroupSelectorTerms matches no security group; the hub has db",
        );
        assert!(!api.peers().contains_key("a"));
        for term in [json!({"id": "sg-1"}), json!({"name": "db"}), json!({"tags": {"team": "*"}})] {
            selecting(term).enrol(&api).await;
        }
    });
}
