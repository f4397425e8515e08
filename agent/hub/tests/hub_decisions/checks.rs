//! What `hub check` finds, and the commands that it gives.

use aws::ec2::Write;
use cluster::manifest::HUB as MANIFEST;
use cluster::overlay_peers::APPLY_MANIFEST;
use model::config::EksCluster;
use model::health::{Check, Verdict};
use nodegraft_hub::check;
use nodegraft_hub::control::rbac::{granted_by, is_essential};
use nodegraft_hub::gateway::VpcRoutes;
use serde_json::json;

use crate::gateway::{NODE_CIDR, POD_CIDR, TABLES, routing_config};
use crate::support::*;

/// Whether the hub can start, and the check `rbac`.
async fn rbac(api: &FakeApi) -> (bool, Check) {
    let mut found = check::cluster_permissions(&api.hub_link().client, None).await;
    (found.can_start.is_ok(), found.checks.pop().unwrap())
}

#[test]
fn the_essential_permissions_are_those_of_the_first_release() {
    let mut essential = granted_by(MANIFEST);
    essential.retain(is_essential);
    assert_eq!(essential, granted_by(FIRST_MANIFEST));
}

#[test]
fn a_missing_permission_or_crd_stops_the_hub_unless_the_first_release_lacked_it_too() {
    simulate(async {
        let api = FakeApi::new();
        let (can_start, check) = rbac(&api).await;
        assert!(can_start && check.result == Verdict::Pass);

        api.apply_manifest(FIRST_MANIFEST);
        let (can_start, check) = rbac(&api).await;
        assert!(can_start && check.result == Verdict::Fail);
        assert_contains(check.detail, "delete nodes");

        for resource in [PEERS, LEASES] {
            api.apply_manifest(MANIFEST);
            api.forbid(resource);
            let (can_start, check) = rbac(&api).await;
            assert!(!can_start);
            assert_contains(check.detail, &format!("update {resource}"));
            assert_eq!(check.fix.as_deref(), Some(APPLY_MANIFEST));
        }

        api.apply_manifest(MANIFEST);
        api.delete_crds();
        let (can_start, check) = rbac(&api).await;
        assert!(!can_start);
        assert_eq!(check.fix.as_deref(), Some(APPLY_MANIFEST));
    });
}

#[test]
fn the_route_tables_are_tried_with_dry_runs_alone() {
    simulate(async {
        let vpc = FakeVpc::new(&TABLES);
        let routes = VpcRoutes::new(vpc.seen_from("eni-a"), &routing_config());
        assert_contains(check::route_tables(&routes, None).await.unwrap(), "4 routes to make");
        for table in TABLES {
            for write in [Write::Create, Write::Replace] {
                assert!(vpc.state().dry_runs.contains(&(write, table.into())));
            }
        }
        assert!(vpc.targets().is_empty());
        vpc.state().forbidden.insert("eni-a".into());
        assert!(check::route_tables(&routes, None).await.is_err());
    });
}

#[test]
fn a_foreign_route_is_reported_with_the_command_that_replaces_it() {
    simulate(async {
        let api = FakeApi::new();
        let hub = json!({"role": "hub", "interfaces": ["eni-b"]});
        api.create(PEERS, json!({"metadata": {"name": "hub.b"}, "spec": hub}));
        let vpc = FakeVpc::new(&TABLES);
        let routes = VpcRoutes::new(vpc.seen_from("eni-a"), &routing_config());
        vpc.state().tables[0].routes =
            vec![route(NODE_CIDR, "eni-b"), route(POD_CIDR, "eni-appliance")];
        check::route_tables(&routes, None).await.expect("without the records, any may be a hub");

        vpc.state().tables[1].routes = vec![route(POD_CIDR, "vgw")];
        let problem = check::route_tables(&routes, Some(&api.admin())).await.unwrap_err();
        assert_eq!(
            problem.cause,
            "rtb-main routes 10.160.0.0/16 to eni-appliance, rtb-balancer routes 10.160.0.0/16 to vgw"
        );
        for (verb, table) in [("replace", "rtb-main"), ("create", "rtb-balancer")] {
            let command = format!(
                "`aws ec2 {verb}-route --region us-west-2 --route-table-id {table} \
                 --destination-cidr-block {POD_CIDR} --network-interface-id eni-a`"
            );
            assert_contains(&problem.fix, &command);
        }
    });
}

#[test]
fn a_source_destination_check_is_reported_with_the_command_that_ends_it() {
    simulate(async {
        let vpc = FakeVpc::new(&TABLES).seen_from("eni-a");
        check::source_destination_check(&vpc).await.unwrap();
        vpc.state().checked.insert("eni-a".into());
        let fix = check::source_destination_check(&vpc).await.unwrap_err().fix;
        assert_contains(fix, "--network-interface-id eni-a --no-source-dest-check");
    });
}

#[test]
fn subnets_outside_the_remote_networks_are_added_to_them_with_no_overlap() {
    let cluster = EksCluster { name: "prod".into(), region: "us-west-2".into() };
    let outcome = |nodes: &str, pods: &str| {
        let current = [nodes, pods].map(|cidr| vec![cidr.parse().unwrap()]);
        check::remote_networks(&cluster, current, &routing_config())
    };
    outcome("10.127.0.0/16", POD_CIDR).unwrap();
    let problem = outcome("192.168.0.0/16", "10.160.1.0/24").unwrap_err();
    assert_contains(problem.cause, "lack 10.127.0.0/24, 10.160.0.0/16");
    let wanted = json!({
        "remoteNodeNetworks": [{"cidrs": ["192.168.0.0/16", NODE_CIDR]}],
        "remotePodNetworks": [{"cidrs": [POD_CIDR]}],
    });
    assert_contains(problem.fix, &format!("--name prod --remote-network-config '{wanted}'"));
}
