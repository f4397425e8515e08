//! `spec.firewall`, a class's fields, and what a node from release 0.1 goes on with.
#![allow(clippy::unwrap_used)]

mod support;

use nodegraft_model::components::Inputs;
use nodegraft_model::config::{self, Overrides};
use nodegraft_model::firewall::{FirewallSettings, Inherited, SshSession};
use nodegraft_model::ledger::{Entry, Prior};
use nodegraft_model::node_class::NodeNetwork::{Builtin, OverlayWithOtherCni, Routed};
use nodegraft_model::resource::{Id, Kind, Snat};
use support::{OVERLAY, SSM, World, enrolled};

fn node(extra: &str) -> Inputs {
    let config = support::config(&format!("{OVERLAY}{extra}"));
    Inputs { config: Some(config), ..enrolled("10.80.9.9", Some("10.90.0.0/24")) }
}

fn settings(extra: &str) -> FirewallSettings {
    node(extra).firewall_settings().unwrap()
}

fn class(spec: &str) -> String {
    format!(
        "---\n{{apiVersion: karpenter.sh/v1, kind: NodePool, metadata: {{name: a}}, \
         spec: {{weight: 1, template: {{spec: {{nodeClassRef: {{name: b}}}}}}}}}}\n---\n\
         {{apiVersion: eks.amazonaws.com/v1, kind: NodeClass, metadata: {{name: b}}, spec: {{{spec}}}}}\n"
    )
}

#[test]
fn a_rule_takes_one_value_or_a_list() {
    let allow =
        "  firewall: {allow: [{ports: 22/TCP, from: 10.0.0.7}, {ports: [1-9/udp, 5/sctp]}]}\n";
    let rules = Vec::from_iter(settings(allow).allow.iter().map(ToString::to_string));
    assert_eq!(rules, ["{ports: 22/tcp, from: [10.0.0.7/32]}", "{ports: [1-9/udp, 5/sctp]}"]);
}

#[test]
fn a_rule_that_could_open_more_than_it_means_is_an_error() {
    for (rule, cause) in [
        ("{}", "is empty"),
        ("{ports: 22}", "with its protocol"),
        ("{ports: 9-1/tcp}", "with its protocol"),
        ("{ports: 22/tcp, from: []}", "is an empty list"),
        ("{ports: 22/tcp, from: }", "has no value"),
        ("{ports: 22/tcp, from: ''}", "is missing"),
        ("{ports: 22/tcp, from: [10.0.0.1/8]}", "host bits"),
        ("{ports: 22/tcp, form: [10.0.0.0/8]}", "Did you mean from"),
    ] {
        let text = format!("{SSM}{OVERLAY}  firewall: {{allow: [{rule}]}}\n");
        let errors = config::read(text.as_bytes(), &Overrides::default()).errors;
        assert!(
            matches!(&errors[..], [only] if only.to_string().contains(cause)),
            "{rule}: {errors:?}"
        );
    }
}

#[test]
fn an_edit_may_not_close_the_port_of_an_open_session() {
    let from = |network| {
        settings(&format!("  firewall: {{allow: [{{ports: 22/tcp, from: {network}}}]}}\n"))
    };
    let session = [SshSession { client: [10, 0, 0, 7].into(), port: 22 }];
    let check = |before: &FirewallSettings, after: FirewallSettings| {
        after.check_keeps_sessions(before, &[], &session)
    };
    assert!(check(&from("10.0.0.0/16"), from("10.0.0.0/24")).is_ok());
    assert!(check(&from("10.1.0.0/16"), settings("")).is_ok());
    let refusal = check(&from("10.0.0.0/16"), from("10.0.1.0/24")).unwrap_err();
    assert!(refusal.fix.contains("{ports: 22/tcp, from: [10.0.0.7/32]}"), "{}", refusal.fix);
}

#[test]
fn a_classs_fields_reach_the_firewall() {
    let stated = settings(&class(
        "networkPolicy: DefaultDeny, networkPolicyEventLogs: Enabled, snatPolicy: Disabled, \
         securityGroupSelectorTerms: [{name: nodes}], podSecurityGroupSelectorTerms: [{id: sg-1}]",
    ));
    assert!(stated.default_deny && stated.logs_denials && stated.snat == Snat::Disabled);
    assert_eq!(stated.node_groups[0].name.as_deref(), Some("nodes"));
    assert_eq!(stated.pod_groups[0].id.as_deref(), Some("sg-1"));
    assert_eq!(
        settings(&class("networkPolicy: DefaultAllow, networkPolicyEventLogs: Disabled")),
        settings("")
    );
}

#[test]
fn only_fields_that_are_known_to_be_harmless_are_passed_over() {
    for (spec, network, refused) in [
        (
            "role: a, tags: {a: b}, ephemeralStorage: {iops: 3000, size: 1Gi}, snatPolicy: Random",
            Routed,
            "",
        ),
        (
            "advancedSecurity: {fips: false}, blockDeviceMappings: [{ebs: {volumeSize: 1Gi}}]",
            Routed,
            "",
        ),
        ("advancedSecurity: {fips: true}", Builtin, "advancedSecurity.fips"),
        ("ephemeralStorage: {kmsKeyID: key}", Builtin, "ephemeralStorage.kmsKeyID"),
        ("blockDeviceMappings: [{ebs: {encrypted: true}}]", Builtin, "blockDeviceMappings"),
        ("networkPolicyy: DefaultDeny", Builtin, "networkPolicyy"),
        ("networkPolicy: Deny", Builtin, "networkPolicy"),
        ("podSecurityGroupSelectorTerms: [{tags: {}}]", Builtin, "podSecurityGroupSelectorTerms"),
        (
            "networkPolicy: DefaultDeny, securityGroupSelectorTerms: [{id: a}]",
            OverlayWithOtherCni,
            "networkPolicy",
        ),
        ("securityGroupSelectorTerms: [{id: a}]", Routed, "securityGroupSelectorTerms"),
    ] {
        let names = |extra: &str| {
            let fields = node(extra).class_fields();
            Vec::from_iter(fields.unhonoured(network).into_iter().map(|(name, _)| name)).join(" ")
        };
        assert_eq!(names(&class(spec)), refused, "{spec}");
        assert_eq!(names(&format!("  ignoreFields: [{refused}]\n{}", class(spec))), "", "{spec}");
    }
}

#[test]
fn both_file_systems_must_have_the_classs_size() {
    let fields = node(&class("ephemeralStorage: {size: 80Gi}")).class_fields();
    let check = |small: u64| {
        let size_of = |directory: &str| Some(if directory == "/b" { small << 30 } else { 1 << 40 });
        fields.check_disk_size(&["/a".into(), "/b".into()], size_of)
    };
    assert!(check(80).is_ok());
    assert!(check(79).unwrap_err().cause.ends_with("/b has 79.0 GiB"));
}

#[test]
fn what_release_0_1_has_left_open_stays_so_until_the_configuration_says() {
    let inherited = Inherited {
        ssh_ports: [2222].into(),
        ssh_clients: [[10, 0, 0, 7].into(), [10, 80, 0, 1].into()].into(),
        ignored_fields: ["networkPolicy".into()].into(),
    };
    let with = |extra: &str| Inputs {
        inherited: inherited.clone(),
        ..node(&format!("{extra}{}", class("networkPolicy: DefaultDeny")))
    };
    let as_before = with("").firewall_settings().unwrap();
    assert_eq!(
        as_before.allow[0].to_string(),
        "{ports: 2222/tcp, from: [10.0.0.0/16, 10.80.0.1/32]}"
    );
    assert!(!as_before.default_deny);

    let stated = with("  firewall: {allow: []}\n  ignoreFields: []\n");
    let settings = stated.firewall_settings().unwrap();
    assert!(settings.allow.is_empty() && settings.default_deny);
    assert_eq!(stated.as_last_known_good(None).unwrap().inherited, Some(Inherited::default()));
}

#[test]
fn the_policy_that_release_0_1_has_opened_goes_back_once_our_chains_are_there_to_stay() {
    let policy = Id::new(Kind::FirewallPolicy, "FORWARD");
    let mut world = World::default();
    let entry = Entry::new("firewall", Prior::FirewallPolicy { policy: "DROP".into() });
    world.ledger.entries.insert(policy.clone(), entry);
    let mut node = node("");
    node.facts.has_nft = true;

    let plan = world.plan(&node);
    let revert = plan.iter().find(|change| change.id == policy).unwrap();
    assert!(revert.after.contains(&Id::new(Kind::FirewallPolicy, "NODEGRAFT")));

    node.facts.agent_is_unconfirmed = true;
    let is_for_later =
        |id: &Id| id.kind == Kind::FirewallPolicy || id.name.ends_with("/kubelet.service");
    assert!(!world.plan(&node).iter().any(|change| is_for_later(&change.id)));
}

#[test]
fn metrics_are_on_the_overlays_address_only_once_the_firewall_guards_it() {
    let served = |inputs: &Inputs, stated: &Inputs| {
        inputs.metrics_address(stated.config.as_ref().unwrap().metrics).unwrap().to_string()
    };
    for (listen, address) in [("overlay", "10.80.9.9:9641"), ("'overlay:97'", "10.80.9.9:97")] {
        let edited = node(&format!("  metrics: {{listen: {listen}}}\n"));
        assert_eq!(served(&edited, &edited), address);
        assert_eq!(served(&node(""), &edited), "127.0.0.1:9641");
        let settings = edited.firewall_settings().unwrap();
        let guarded = settings.overlay_metrics.unwrap();
        assert_eq!(guarded.to_string(), address);
        assert_eq!(settings.metrics_port.unwrap().first, guarded.port());
    }
    assert_eq!(settings("  metrics: {listen: '0.0.0.0:9641'}\n").overlay_metrics, None);

    let routed = format!("{SSM}  metrics: {{listen: overlay}}\n");
    let reading = config::read(routed.as_bytes(), &Overrides::default());
    assert!(reading.warnings.iter().any(|warning| warning.cause.contains("on loopback")));
    let routed = support::inputs(support::debian(), "  metrics: {listen: overlay}\n");
    assert_eq!(served(&routed, &routed), "127.0.0.1:9641");
}
