//! The spec of an `OverlayPeer`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use jiff::Timestamp;
use mesh::frame::Exclusion;
use mesh::map::{Key, Member, Role};
use model::Digest;
use model::pool::Capacity;
use serde::{Deserialize, Serialize};

use super::api::{Record, RecordSpec};

pub type PeerRecord = Record<PeerSpec>;
/// The records in the cluster, by name.
pub type PeerRecords = BTreeMap<String, PeerRecord>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PeerSpec {
    pub role: Role,
    pub key: Option<Key>,
    pub tls_key: Option<Digest>,
    /// The `tls_key` of the machine that was last removed, which may never enrol again.
    pub retired_key: Option<Digest>,
    /// The same for the machines that were removed before it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_retired_keys: Vec<Digest>,
    pub address: Option<Ipv4Addr>,
    #[serde(rename = "podRange")]
    pub pod_cidr: Option<Ipv4Net>,
    pub pool: Option<String>,
    /// The pool had an `allow` when the node enrolled, and that names the node.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub admitted: bool,
    /// What it counts against its pool's limits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Capacity>,
    /// The nodes of its zone that a node with autonomy has reached on its LAN.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub neighbours: BTreeSet<String>,
    pub advertise: Option<String>,
    /// A hub's network interfaces in EC2, the latest first. Routes to them are the hubs' to move.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub interfaces: Vec<String>,
    #[serde(default)]
    pub revoked: bool,
    /// Counts only while it is `revoked`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revocation: Option<Revocation>,
    /// When a hub last saw a node's record change. Only the generation that this raises is read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<Timestamp>,
    /// What a later version has written, and this one keeps.
    #[serde(flatten)]
    pub unknown: serde_json::Map<String, serde_json::Value>,
}

impl RecordSpec for PeerSpec {
    const KIND: &str = "OverlayPeer";
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Revocation {
    /// The Node that the name had at the time. Any other has registered since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_uid: Option<String>,
    /// The key of the machine that had the name at the time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls_key: Option<Digest>,
    /// By `remove --node`, so the machine is to leave the cluster too.
    #[serde(default)]
    pub removed: bool,
}

impl PeerSpec {
    pub fn blank(role: Role) -> Self {
        Self {
            role,
            key: None,
            tls_key: None,
            retired_key: None,
            earlier_retired_keys: Vec::new(),
            address: None,
            pod_cidr: None,
            pool: None,
            admitted: false,
            capacity: None,
            neighbours: BTreeSet::new(),
            advertise: None,
            interfaces: Vec::new(),
            revoked: false,
            revocation: None,
            checkpoint: None,
            unknown: serde_json::Map::new(),
        }
    }

    pub fn is_enrolled(&self) -> bool {
        self.key.is_some() && !self.revoked
    }

    /// Its entry in the map, while it is enrolled.
    pub fn member(&self, name: &str) -> Option<Member> {
        if self.revoked {
            return None;
        }
        Some(Member {
            name: name.to_owned(),
            role: self.role,
            key: self.key?,
            address: self.address?,
            pod_cidr: self.pod_cidr,
        })
    }

    /// Its address and its pod CIDR, while it is enrolled.
    pub fn cidrs_in_use(&self) -> Vec<Ipv4Net> {
        if self.is_enrolled() { self.cidrs() } else { Vec::new() }
    }

    /// Its address and its pod CIDR, or those that it last had.
    pub fn cidrs(&self) -> Vec<Ipv4Net> {
        self.address.map(Ipv4Net::from).into_iter().chain(self.pod_cidr).collect()
    }

    pub fn uses_part_of(&self, cidr: Ipv4Net) -> bool {
        self.cidrs_in_use().iter().any(|own| model::cidr::overlap(*own, cidr))
    }

    pub fn has_retired(&self, tls_key: &Digest) -> bool {
        self.retired_key.as_ref() == Some(tls_key) || self.earlier_retired_keys.contains(tls_key)
    }

    pub fn revoked_key(&self) -> Option<&Digest> {
        self.revocation.as_ref()?.tls_key.as_ref()
    }

    /// Whether an administrator has excluded the machine that has this key. A revocation that names
    /// another key says nothing of it: it may be a replacement, and the record an old backup's.
    pub fn exclusion(&self, tls_key: &Digest) -> Option<Exclusion> {
        if self.has_retired(tls_key) {
            return Some(Exclusion::Removed);
        }
        if !self.revoked || self.revoked_key().is_some_and(|revoked| revoked != tls_key) {
            return None;
        }
        let removed = self.revocation.as_ref().is_some_and(|revocation| revocation.removed);
        Some(if removed { Exclusion::Removed } else { Exclusion::Revoked })
    }

    /// `node_uid` is the Node that its name has now.
    #[must_use]
    pub fn into_tombstone(mut self, node_uid: Option<String>, exclusion: Exclusion) -> Self {
        let removed = exclusion == Exclusion::Removed;
        let tls_key = self.tls_key.take();
        let mut revocation = match self.revocation.take() {
            Some(earlier) if self.revoked => earlier,
            _ => Revocation { node_uid, tls_key, removed },
        };
        revocation.removed |= removed;
        if let Some(key) = &revocation.tls_key
            && removed
            && !self.has_retired(key)
        {
            self.earlier_retired_keys.extend(self.retired_key.replace(key.clone()));
        }
        Self { key: None, revoked: true, revocation: Some(revocation), ..self }
    }
}
