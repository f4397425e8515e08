//! What is stored in the cluster's objects.
#![allow(clippy::unwrap_used)]

use nodegraft_cluster::node_groups::{NodeGroupSpec, NodeGroupStatus};
use nodegraft_cluster::node_report::NodeReport;
use nodegraft_cluster::overlay_peers::PeerSpec;
use test_support::formats::{assert_kept, documents};

#[test]
fn what_was_stored_opens_whole() {
    assert_kept::<NodeGroupSpec>("2/node-group-spec.json");
    assert_kept::<NodeGroupStatus>("2/node-group-status.json");
    assert_kept::<NodeReport>("2/node-report.json");
}

/// It also keeps the fields that it does not know, and so would hide one that was renamed.
#[test]
fn every_stored_field_of_a_peer_is_known() {
    for name in ["1/overlay-peer.json", "2/overlay-peer.json"] {
        assert_kept::<PeerSpec>(name);
        for document in documents(name) {
            let peer: PeerSpec = serde_json::from_value(document).unwrap();
            assert!(peer.unknown.is_empty(), "{name}: {:?}", peer.unknown);
        }
    }
}
