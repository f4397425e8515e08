//! Pools: their documents, their requirements, and the choice of subnets.
#![allow(clippy::unwrap_used)]

mod support;

use nodegraft_model::config::{self, Config, Overrides, ParsedConfig};
use nodegraft_model::pool::{self, Capacity};
use support::debian;

const POOL: &str = include_str!("../../../examples/pool.yaml");
const ZONES: &str = "{key: topology.kubernetes.io/zone, operator: In, values: [rack-a, rack-b]}";

fn read(text: &str, labels: &[&str]) -> ParsedConfig {
    let labels = labels.iter().map(|&label| label.into()).collect();
    config::read(text.as_bytes(), &Overrides { labels, ..Overrides::default() })
}

fn config(text: &str, labels: &[&str]) -> Config {
    let parsed = read(text, labels);
    parsed.config.unwrap_or_else(|| panic!("{:?}", parsed.errors))
}

#[test]
fn a_pool_gives_its_labels_and_taints_and_survives_saving() {
    let first = config(POOL, &["team=own"]);
    for (key, value) in [(pool::LABEL, "batch"), ("team", "own")] {
        assert_eq!(first.labels[key], value);
    }
    assert_eq!(first.taints[0].to_string(), "batch=true:PreferNoSchedule");
    assert_eq!(config(first.text.expose(), &[]), first);
}

#[test]
fn what_a_pool_has_for_ec2_is_listed_once() {
    let warnings = |text: &str, labels| {
        read(text, labels).warnings.into_iter().map(|warning| warning.cause).collect::<Vec<_>>()
    };
    let start = "not applied from the pool batch: disruption";
    assert_eq!(warnings(POOL, &[]), [format!("{start}, karpenter.sh/capacity-type, role")]);
    let routed = POOL.replace("  overlay: {hub: hub.example.com}\n", "");
    let [warning] = &warnings(&routed, &["karpenter.sh/capacity-type=on-demand"])[..] else {
        panic!()
    };
    assert!(!warning.contains("capacity-type"), "{warning}");
    assert_eq!(warning.matches("(no overlay)").count(), 3, "{warning}");
}

#[test]
fn a_pools_requirements_know_every_operator() {
    let cpu = "eks.amazonaws.com/instance-cpu";
    for (key, operator, values, fits) in [
        ("kubernetes.io/arch", "In", "amd64", true),
        ("kubernetes.io/arch", "In", "arm64", false),
        ("team", "NotIn", "data", false),
        ("absent", "NotIn", "data", true),
        ("absent", "In", "data", false),
        ("team", "Exists", "", true),
        ("absent", "Exists", "", false),
        ("team", "DoesNotExist", "", false),
        (cpu, "Gt", "3", true),
        (cpu, "Gt", "4", false),
        (cpu, "Gte", "4", true),
        (cpu, "Lt", "4", false),
        (cpu, "Lte", "4", true),
        ("team", "Lt", "4", false),
        ("node.kubernetes.io/instance-type", "In", "m5.large", true),
    ] {
        let text = POOL
            .replace(ZONES, &format!("{{key: {key}, operator: {operator}, values: [{values}]}}"));
        assert_eq!(
            nodegraft_model::checks::fits_pool(&config(&text, &[]), &debian()).is_ok(),
            fits,
            "{key} {operator}"
        );
    }
    let declared = config(POOL, &["karpenter.sh/capacity-type=spot"]);
    assert!(
        nodegraft_model::checks::fits_pool(&declared, &debian())
            .unwrap_err()
            .cause
            .contains("the node has spot")
    );
}

#[test]
fn errors_in_a_pool_have_their_lines() {
    for (old, new, cause) in [
        ("operator: In, values: [rack", "operator: Gt, values: [rack", "one whole number"),
        ("operator: In, values: [rack", "operator: in, values: [rack", "is not known"),
        ("1000Gi", "1000GB", "not a quantity"),
        ("name: private-pods}", "name: other}", "not in this file"),
        ("podSubnetSelectorTerms", "podSubnetSelectorTerm", "Did you mean podSubnetSelectorTerms"),
        ("{team: data}", "{node-role.kubernetes.io/a: b}", "may not give itself"),
    ] {
        let line = 1 + POOL.lines().position(|line| line.contains(old)).unwrap();
        let [error] = &read(&POOL.replace(old, new), &[]).errors[..] else { panic!("{new}") };
        assert!(error.line == line && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn of_several_pools_a_label_picks_one() {
    let text =
        format!("{POOL}---\n{}", POOL.split("---\n").nth(1).unwrap().replace("batch", "web"));
    assert!(read(&text, &[]).errors[0].cause.contains("batch, web"));
    assert_eq!(config(&text, &["karpenter.sh/nodepool=web"]).pool.unwrap().name, "web");
}

#[test]
fn a_pools_subnets_go_by_terms_and_zone_unless_the_hub_overrides_them() {
    let hub = |pools: &str| {
        let text = format!(
            "apiVersion: nodegraft.io/v1alpha1\nkind: HubConfig\nspec:\n  pools: {pools}\n  subnets:
    - {{cidr: 10.0.0.0/24, use: node}}
    - {{id: plain, cidr: 10.1.0.0/16, use: pod}}
    - {{id: a, cidr: 10.2.0.0/16, use: pod, zone: rack-a, tags: {{kubernetes.io/role/cni: 1}}}}
    - {{id: b, cidr: 10.3.0.0/16, use: pod, zone: rack-b, tags: {{kubernetes.io/role/cni: 1}}}}"
        );
        config::read_hub(text.as_bytes()).unwrap()
    };
    let chosen = |text: &str, pools: &str| {
        let request = config(text, &[]).allocation_request(&debian());
        let hub = hub(pools);
        let subnets = request.subnets(&hub.pod_subnets, &hub.pools, |pool| &pool.pod_subnets);
        subnets.into_iter().map(|subnet| subnet.id).collect::<Vec<_>>().join(" ")
    };
    let term = r#"tags: {kubernetes.io/role/cni: "1"}"#;
    assert_eq!(chosen(POOL, "[]"), "a");
    assert_eq!(chosen(&POOL.replace("{zone: rack-a}", "{zone: rack-b}"), "[]"), "b");
    assert_eq!(chosen(&POOL.replace(term, "tags: {kubernetes.io/role/cni: '*'}"), "[]"), "a");
    assert_eq!(chosen(&POOL.replace(term, "id: b\n    - id: plain"), "[]"), "plain");
    assert_eq!(chosen(support::SSM, "[]"), "plain");
    assert_eq!(chosen(POOL, "[{name: batch, subnets: [plain]}]"), "plain");
    assert_eq!(chosen(POOL, "[{name: other, subnets: [a]}]"), "");

    let request = config(POOL, &[]).allocation_request(&debian());
    let limits = request.limits(&hub("[{name: batch, limits: {cpu: 8000m}}]").pools);
    assert_eq!((limits.cpu_millis, limits.memory_bytes), (Some(8000), Some(1000 << 30)));
    assert_eq!(limits.exceeded_by(&[request.capacity], request.capacity), None);
    let tiny = Capacity { cpu_millis: 1, memory_bytes: 0 };
    assert!(limits.exceeded_by(&[request.capacity, tiny], request.capacity).is_some());
}

/// The example, with Karpenter's own kind of class under this name.
fn with_ec2_class(name: &str) -> String {
    let (pool, _) = POOL.split_once("apiVersion: eks.amazonaws.com/v1").unwrap();
    let reference = format!("group: karpenter.k8s.aws, kind: EC2NodeClass, name: {name}");
    let pool =
        pool.replace("group: eks.amazonaws.com, kind: NodeClass, name: private-pods", &reference);
    format!(
        "{pool}apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata: {{name: {name}}}
spec:
  amiSelectorTerms: [{{alias: al2023@latest}}]
  subnetSelectorTerms: [{{tags: {{karpenter.sh/discovery: prod}}}}, {{id: subnet-1}}]
  securityGroupSelectorTerms: [{{name: nodes}}]
  userData: |
    #!/bin/sh
    echo \"${{HOME}}\"
"
    )
}

#[test]
fn an_ec2_node_class_gives_its_selectors_and_survives_saving() {
    for name in ["batch", "default"] {
        let text = with_ec2_class(name);
        let first = config(&text, &["team=own"]);
        let terms = &first.pool.as_ref().unwrap().node_subnets;
        assert_eq!(terms[0].tags["karpenter.sh/discovery"], "prod");
        assert_eq!(terms[1].id.as_deref(), Some("subnet-1"));
        assert_eq!(first.labels["karpenter.k8s.aws/ec2nodeclass"], name);
        assert!(!first.labels.contains_key("eks.amazonaws.com/nodeclass"));
        assert_eq!(config(first.text.expose(), &[]), first);
        let [warning] = &read(&text, &[]).warnings[..] else { panic!() };
        assert!(warning.cause.contains("amiSelectorTerms"), "{warning}");
        assert!(first.class_fields.0.keys().eq(["securityGroupSelectorTerms", "userData"]));
    }
}

#[test]
fn of_two_classes_with_one_name_the_pool_gets_the_kind_that_it_names() {
    let auto_mode = POOL.rsplit_once("---\n").unwrap().1;
    let text = format!("{auto_mode}---\n{}", with_ec2_class("private-pods"));
    assert_eq!(config(&text, &[]).pool.unwrap().node_subnets.len(), 2);
    let text = text.replace("kind: EC2NodeClass,", "kind: NodeClass,");
    assert_eq!(config(&text, &[]).pool.unwrap().node_subnets.len(), 1);
}

#[test]
fn errors_in_an_ec2_node_class_are_named() {
    for (old, new, cause) in [
        ("{name: batch}", "{name: other}", "the EC2NodeClass \"batch\" is not in this file"),
        ("discovery: prod", "discovery: '${CLUSTER_NAME}'", "not filled in"),
        ("karpenter.k8s.aws/v1", "karpenter.k8s.aws/v1beta1", "karpenter.k8s.aws/v1"),
    ] {
        let errors = read(&with_ec2_class("batch").replace(old, new), &[]).errors;
        let [error] = &errors[..] else { panic!("{new}: {errors:?}") };
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_saved_file_with_an_unchecked_ec2_node_class_stays_valid() {
    let unfilled = with_ec2_class("default").replace("discovery: prod", "discovery: '${NAME}'");
    assert_eq!(config(&unfilled, &[]).pool.unwrap().node_subnets, []);
    assert!(read(&unfilled, &[]).warnings[0].cause.ends_with("the EC2NodeClass is not applied"));

    let stray = format!("{}\n---\n{}", support::SSM, unfilled.rsplit_once("---\n").unwrap().1);
    assert_eq!(config(&stray, &[]).pool, None);
    assert!(read(&stray, &[]).warnings[0].cause.contains("no NodePool refers"));
}

#[test]
fn the_pools_label_never_comes_without_an_instance_type() {
    let instance_type =
        |text: &str, labels: &[&str]| config(text, labels).labels.remove(pool::INSTANCE_TYPE_LABEL);
    let in_file = |extra| format!("{}{extra}", support::SSM);
    let by_flag = "karpenter.sh/nodepool=batch";
    for found in [
        instance_type(POOL, &[]),
        instance_type(support::SSM, &[by_flag]),
        instance_type(support::SSM, &[by_flag, "node.kubernetes.io/instance-type="]),
        instance_type(&in_file("  node: {labels: {karpenter.sh/nodepool: batch}}"), &[]),
        instance_type(&in_file("  kubelet: {flags: [--node-labels=karpenter.sh/nodepool=a]}"), &[]),
    ] {
        assert_eq!(found.as_deref(), Some("hybrid"));
    }
    let declared = instance_type(support::SSM, &[by_flag, "node.kubernetes.io/instance-type=r650"]);
    assert_eq!(declared.as_deref(), Some("r650"));
    assert_eq!(instance_type(support::SSM, &[]), None);
}
