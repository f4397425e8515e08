//! What `hub check` finds, and the commands that it gives.

use aws::ec2::{RouteTable, VpcRoute, Write};
use aws::eks::VpcConfig;
use aws::vpc::Subnet;
use cluster::manifest::HUB as MANIFEST;
use cluster::overlay_peers::APPLY_MANIFEST;
use ipnet::IpNet;
use model::Problem;
use model::config::{EksCluster, HubConfig};
use model::health::{Check, Verdict};
use nodegraft_hub::check::{self, VpcLayout};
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
        check::remote_networks(&cluster, current, &[], &routing_config())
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

fn proposal(nodes: Vec<IpNet>, vpc: &str, config: &HubConfig) -> Problem {
    let cluster = EksCluster { name: "prod".into(), region: "us-west-2".into() };
    let reserved = [(vpc.parse().unwrap(), "a network of the VPC")];
    check::remote_networks(&cluster, [nodes, Vec::new()], &reserved, config).unwrap_err()
}

#[test]
fn no_command_is_given_that_eks_would_refuse() {
    for (nodes, reason) in [("11.0.0.0/24", "not a private"), ("10.0.9.0/24", "network of the VPC")]
    {
        let problem = proposal(Vec::new(), "10.0.0.0/16", &config_of(nodes, POD_CIDR));
        assert_contains(&problem.cause, reason);
        assert!(!problem.fix.contains("aws eks"), "{problem}");
    }
}

#[test]
fn a_sixteenth_network_is_covered_by_the_narrowest_range_that_is_free() {
    let mut full = Vec::from_iter((1..=14).map(|n| format!("172.{}.0.0/24", 16 + n)));
    full.push("10.127.2.0/24".into());
    let full = Vec::from_iter(full.iter().map(|cidr| cidr.parse().unwrap()));
    let fix = proposal(full.clone(), "10.0.0.0/16", &routing_config()).fix;
    assert_contains(&fix, "\"10.127.0.0/22\"");
    assert_eq!(fix.matches("172.").count(), 14);

    let fix = proposal(full, "10.127.1.0/24", &routing_config()).fix;
    assert_contains(&fix, "\"10.127.0.0/24\"");
    assert_eq!(fix.matches("172.").count(), 13);
}

#[test]
fn a_black_hole_for_exactly_a_subnet_is_replaced_and_a_narrower_one_is_reported() {
    simulate(async {
        let vpc = FakeVpc::new(&TABLES[..1]);
        let config = HubConfig { route_tables: vec![TABLES[0].into()], ..routing_config() };
        let routes = VpcRoutes::new(vpc.seen_from("eni-a"), &config);
        let dead = |cidr| VpcRoute { is_blackhole: true, ..route(cidr, "eni-gone") };
        vpc.state().tables[0].routes = vec![dead(NODE_CIDR), dead(POD_CIDR)];
        let records = FakeApi::new().admin();
        assert_contains(
            check::route_tables(&routes, Some(&records)).await.unwrap(),
            "2 routes to make",
        );

        vpc.state().tables[0].routes.push(dead("10.160.4.0/24"));
        routes.point_here(&routes.observe(&Default::default()).await.unwrap()).await.unwrap();
        assert_eq!(vpc.targets(), ["eni-a", "eni-a", "eni-gone"]);
        assert!(check::route_tables(&routes, Some(&records)).await.is_err());
    });
}

/// The cluster has two subnets, in two networks of the VPC and on two tables. A third is not its own.
fn cluster_subnets(tables: &[&str], networks: &[&str], may_read_subnets: bool) -> Check {
    let all = [("a", "10.0.0.0/20"), ("b", "10.1.0.0/20"), ("c", "10.2.0.0/20")];
    let table = |(id, subnet): (&str, Option<&str>)| RouteTable {
        id: id.into(),
        routes: ["10.0.0.0/16", "10.1.0.0/16", "10.2.0.0/16"].map(|to| route(to, "local")).into(),
        is_main: subnet.is_none(),
        subnets: Vec::from_iter(subnet.map(Into::into)),
        ..RouteTable::default()
    };
    let subnets = all.map(|(id, cidr)| Subnet {
        id: id.into(),
        zone: String::new(),
        cidr: cidr.parse().unwrap(),
    });
    let denied = Problem::new("denied", "no", "Allow ec2:DescribeSubnets.");
    let layout = VpcLayout {
        tables: [("rtb-main", None), ("rtb-b", Some("b")), ("rtb-c", Some("c"))].map(table).into(),
        subnets: if may_read_subnets { Ok(subnets.into()) } else { Err(denied) },
    };
    let config = HubConfig {
        route_tables: tables.iter().map(|&id| id.into()).collect(),
        gateway_networks: networks.iter().map(|cidr| cidr.parse().unwrap()).collect(),
        ..config()
    };
    check::cluster_subnets(Ok(layout), &["a".into(), "b".into()], &config)
}

#[test]
fn a_table_or_a_range_of_the_clusters_subnets_that_is_left_out_is_named() {
    const BOTH: [&str; 2] = ["rtb-main", "rtb-b"];
    let halves = ["10.0.0.0/21", "10.0.8.0/21", "10.1.0.0/16"];
    for (check, verdict, named) in [
        (cluster_subnets(&BOTH, &halves, true), Verdict::Pass, ""),
        (cluster_subnets(&["rtb-b"], &halves, true), Verdict::Fail, "use rtb-main, which"),
        (cluster_subnets(&BOTH, &["10.0.0.0/16"], true), Verdict::Fail, "lacks 10.1.0.0/20"),
        (cluster_subnets(&["rtb-elsewhere"], &halves, true), Verdict::Warn, "rtb-main, rtb-b"),
        (cluster_subnets(&[], &halves, true), Verdict::Pass, "yours to make"),
        (cluster_subnets(&BOTH, &["10.0.0.0/14"], false), Verdict::Pass, ""),
        (cluster_subnets(&BOTH, &["10.0.0.0/15"], false), Verdict::Warn, "lacks 10.2.0.0/16"),
    ] {
        assert_eq!(check.result, verdict, "{check:?}");
        assert_contains(check.detail, named);
    }
}

#[test]
fn what_limits_access_to_the_endpoint_is_named() {
    const OFFICE: &str = "198.51.100.0/24";
    for (public, private, passthrough, verdict, named) in [
        (Some("0.0.0.0/0"), false, false, Verdict::Pass, "every address"),
        (Some(OFFICE), true, false, Verdict::Warn, "publicAccessCidrs admits only 198.51.100.0/24"),
        (Some(OFFICE), true, true, Verdict::Pass, "enrol through the hub"),
        (Some(OFFICE), false, true, Verdict::Warn, "endpointPrivateAccess is off"),
        (None, true, false, Verdict::Warn, "endpointPublicAccess is off"),
    ] {
        let cluster = VpcConfig {
            endpoint_public_access: public.is_some(),
            endpoint_private_access: private,
            public_access_cidrs: Vec::from_iter(public.map(Into::into)),
            ..VpcConfig::default()
        };
        let check = check::endpoint_access(&cluster, &HubConfig { passthrough, ..config() });
        assert_eq!(check.result, verdict, "{check:?}");
        assert_contains(check.detail, named);
    }
}
