//! What a release has stored or accepted means the same to this one.
#![allow(clippy::unwrap_used)]

use nodegraft_model::config::{self, Overrides};
use nodegraft_model::{bundle, firewall, ledger, nvidia, profile, proxy, taints, upgrade};
use test_support::formats::{assert_kept, fixture};

#[test]
fn what_was_stored_opens_whole() {
    assert_kept::<ledger::StoredLedger>("1/ledger.json");
    assert_kept::<upgrade::Phase>("1/upgrade-phases.json");
    assert_kept::<profile::Profile>("1/profile.json");
    assert_kept::<proxy::Proxy>("1/proxy.json");
    assert_kept::<bundle::Index>("1/bundle.json");
    assert_kept::<nvidia::inventory::Inventory>("1/gpus.json");
    assert_kept::<ledger::StoredLedger>("2/ledger.json");
    assert_kept::<ledger::StoredLedger>("2/ledger-entries.json");
    assert_kept::<nodegraft_model::group::NodeState>("2/node-state.json");
    assert_kept::<nodegraft_model::autonomy::AutonomySettings>("2/autonomy.json");
    assert_kept::<ledger::StoredLedger>("2/ledger-rebooting.json");
    assert_kept::<nodegraft_model::autonomy::AutonomyStatus>("2/run-autonomy-status.json");
    assert_kept::<nodegraft_model::repair::History>("2/run-history.json");
    assert_kept::<Overrides>("2/flags.json");
    assert_kept::<taints::PendingTaints>("2/taints.json");
    assert_kept::<firewall::FirewallSettings>("1/firewall-settings.json");
    assert_kept::<firewall::chains::Chains>("1/iptables.json");
    assert_kept::<firewall::allow::SecurityGroup>("1/security-groups.json");
}

#[test]
fn released_configuration_keys_are_accepted() {
    for name in ["1/node.yaml", "1/node-ssm.yaml", "1/node-token.yaml"] {
        assert_eq!(config::read(&fixture(name), &Overrides::default()).errors, [], "{name}");
    }
    config::read_hub(&fixture("1/hub.yaml")).unwrap();
}

#[test]
fn a_newer_bundle_is_refused() {
    assert!(bundle::Index::parse(br#"{"format": 2}"#).unwrap_err().contains("format 2"));
}
