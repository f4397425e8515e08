//! The hub's configuration, and a node's plan with the overlay.
#![allow(clippy::unwrap_used)]

mod support;

use nodegraft_model::cluster::Connection;
use nodegraft_model::components::{Inputs, desire};
use nodegraft_model::config::{is_hub_config, read_hub};
use support::{OVERLAY, World, debian, enrolled, inputs, text_of};

const HUB: &str = include_str!("../../../examples/hub.yaml");

#[test]
fn a_hub_needs_little_more_than_two_subnets() {
    let config = read_hub(HUB.as_bytes()).unwrap();
    assert_eq!(
        (config.tcp_port, config.udp_port, config.quarantine.as_secs()),
        (443, 3478, 86_400)
    );
    assert!(
        config.builtin_pod_network
            && is_hub_config(HUB.as_bytes())
            && !is_hub_config(support::SSM.as_bytes())
    );
}

#[test]
fn every_error_of_a_hub_is_reported() {
    let text = "apiVersion: nodegraft.io/v1alpha1\nkind: HubConfig\nspec:\n  listen: {tcp: 0}\n  \
        advertise: https://hub\n  quarantine: soon\n  certificateLifetime: 5s\n  \
        gateway: {networks: [10.0.0.1/8], routeTableIds: [eni-01234567]}\n  subnets:\n  \
        - {id: a, cidr: 10.1.0.0/16, use: node}\n  - {cidr: 10.1.2.0/24, use: pod}\n  \
        - {cidr: 10.2.0.0/25, use: pod}\n  - {cidr: 'fd00::/64', use: both}\n";
    let errors: Vec<_> =
        read_hub(text.as_bytes()).unwrap_err().iter().map(ToString::to_string).collect();
    insta::assert_snapshot!(errors.join("\n"));
}

#[test]
fn an_edit_that_adds_or_removes_the_overlay_calls_for_a_new_join() {
    let with = support::config(OVERLAY);
    let without = support::config("");
    for (before, after) in [(&with, &without), (&without, &with)] {
        let refusal = nodegraft_model::repair::check_edit((before, &[]), (after, &[])).unwrap_err();
        assert!(refusal.fix.contains("uninstall --drain"), "{}", refusal.fix);
    }
}

#[test]
fn a_node_names_one_hub_or_several() {
    assert_eq!(support::config(OVERLAY).hubs, ["hub.test:443"]);
    let several = support::config("  overlay: {hub: ['[2001:db8::1]:8443', 192.0.2.1]}\n");
    assert_eq!(several.hubs, ["[2001:db8::1]:8443", "192.0.2.1:443"]);
}

#[test]
fn the_overlay_is_up_before_kubelet_and_gives_it_its_address() {
    let inputs = enrolled("10.80.9.9", Some("10.90.0.0/24"));
    let mut world = World::default();
    let desired = desire(&inputs).unwrap();
    assert!(text_of(&desired, "/etc/eks/kubelet/environment").contains("--node-ip=10.80.9.9"));
    assert!(text_of(&desired, "/etc/cni/net.d/05-nodegraft.conflist").contains("10.90.0.0/24"));
    let plan = world.plan(&inputs);
    let kubelet =
        plan.iter().find(|change| change.to_string().starts_with("start unit kubelet")).unwrap();
    assert!(kubelet.after.iter().any(|id| id.to_string() == "unit nodegraft-overlay.service"));
    world.converge(&inputs);
    assert_eq!(world.plan(&inputs), []);
}

#[test]
fn an_external_pod_network_gets_no_cni_file() {
    let desired = desire(&enrolled("10.80.9.9", None)).unwrap();
    assert!(!desired.resources.iter().any(|resource| resource.id().name.starts_with("/etc/cni")));
}

#[test]
fn kubelet_waits_for_an_address_in_the_remote_node_networks() {
    assert!(
        desire(&inputs(debian(), OVERLAY))
            .unwrap()
            .pending
            .iter()
            .any(|(component, _)| *component == "kubelet-service")
    );
    assert!(desire(&enrolled("10.99.0.1", None)).unwrap_err().what.contains("10.99.0.1"));
}

#[test]
fn kubelet_registers_the_built_in_networks_label() {
    let is_labelled = |pod_cidr| {
        let desired = desire(&enrolled("10.80.9.9", pod_cidr)).unwrap();
        text_of(&desired, "/etc/eks/kubelet/registration")
            .contains("nodegraft.io/pod-network=builtin")
    };
    assert!(is_labelled(Some("10.90.0.0/24")) && !is_labelled(None));
}

#[test]
fn another_cni_stops_a_first_join_and_is_left_alone_on_a_node() {
    let mut inputs = enrolled("10.80.9.9", Some("10.90.0.0/24"));
    let mut world = World::default();
    world.converge(&inputs);
    world.observed.retain(|id, _| !id.name.starts_with("/etc/cni"));
    inputs.facts.cni_files = vec!["05-cilium.conflist".into()];
    assert_eq!(world.plan(&inputs), []);
    assert_eq!(desire(&inputs).unwrap().contested.len(), 1);
    assert!(
        desire(&Inputs { first_join: true, ..inputs }).unwrap_err().cause.contains("05-cilium")
    );
}

#[test]
fn a_tunnelled_api_server_must_lie_behind_the_gateway() {
    let at = |address: &str| {
        let mut inputs = enrolled("10.80.9.9", None);
        inputs.cluster.as_mut().unwrap().connection.tunnelled = vec![address.parse().unwrap()];
        desire(&inputs)
    };
    assert!(at("10.0.2.1").is_ok());
    assert!(at("10.1.2.1").unwrap_err().fix.contains("gateway.networks"));
}

#[test]
fn an_endpoints_public_addresses_are_spread_over_its_private_ones() {
    let inputs = enrolled("10.80.9.9", None);
    let connection = Connection {
        tunnelled: vec![[10, 0, 2, 1].into(), [10, 0, 3, 1].into()],
        redirected: [1, 2, 3].map(|last| [192, 0, 2, last].into()).into(),
        ..inputs.cluster.unwrap().connection
    };
    let redirects = inputs.overlay.unwrap().tunnel.toward(&connection).redirects;
    let pairs = redirects.iter().map(|each| format!("{} {}", each.public, each.private));
    assert_eq!(
        Vec::from_iter(pairs),
        ["192.0.2.1:443 10.0.2.1", "192.0.2.2:443 10.0.3.1", "192.0.2.3:443 10.0.2.1"]
    );
}

#[test]
fn the_pod_network_asks_nothing_of_plugins_before_1_0() {
    let desired = desire(&enrolled("10.80.9.9", Some("10.90.0.0/24"))).unwrap();
    let text = text_of(&desired, "/etc/cni/net.d/05-nodegraft.conflist");
    assert!(text.contains(r#""cniVersion": "0.4.0""#), "{text}");
}

#[test]
fn a_node_from_release_0_1_gets_our_plugin_only_once_that_can_work_and_stay() {
    let config = "/etc/cni/net.d/05-nodegraft.conflist";
    for (is_unconfirmed, has_nft, plugin) in
        [(true, true, "bridge"), (false, false, "bridge"), (false, true, "nodegraft-cni")]
    {
        let mut inputs = enrolled("10.80.9.9", Some("10.90.0.0/24"));
        inputs.first_join = false;
        inputs.facts.pods_lack_firewall = true;
        inputs.facts.agent_is_unconfirmed = is_unconfirmed;
        inputs.facts.has_nft = has_nft;
        let desired = desire(&inputs).unwrap();
        assert!(text_of(&desired, config).contains(&format!(r#""type": "{plugin}""#)));

        let plan = World::default().plan(&inputs);
        let change = |name: &str| plan.iter().find(|change| change.id.name == name);
        assert_eq!(change("nftables").is_some(), !is_unconfirmed);
        let waits_for = |name: &str, earlier: &str| {
            change(name).unwrap().after.iter().any(|id| id.name == earlier)
        };
        assert!(!waits_for("kubelet.service", "nftables"));
        assert_eq!(waits_for(config, "nodegraft-firewall.service"), plugin != "bridge");
    }
}
