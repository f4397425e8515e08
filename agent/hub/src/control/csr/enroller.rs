//! Decides whether a peer may enrol, and writes its record.

use std::sync::Arc;

use cluster::overlay_peers::{PeerSpec, Records};
use ipnet::Ipv4Net;
use k8s_openapi::api::certificates::v1::CertificateSigningRequestSpec;
use mesh::map::{Key, Member, Role};
use model::config::HubConfig;
use model::firewall::allow;
use model::pool::AllocationRequest;
use model::{Digest, Result};

use super::request::EnrolmentRequest;
use super::requester;
use crate::control::backup::RecordSync;
use crate::control::denial::{denied, is_denial};
use crate::control::ipam::{self, Claims, PreviousBlock, SubnetUse};
use crate::control::peer_cache::PeerCache;
use crate::control::pools::{Pools, Reservation};
use crate::control::records;

pub struct Enroller<'a> {
    pub config: Arc<HubConfig>,
    pub records: &'a Records,
    pub claims: &'a Claims,
    pub pools: &'a Pools,
    pub peers: &'a PeerCache,
    pub sync: &'a RecordSync,
}

/// A peer that is to have a record. A hub has neither a TLS key nor an allocation request.
struct NewPeer<'a> {
    name: &'a str,
    role: Role,
    key: Key,
    tls_key: Option<Digest>,
    allocation: Option<&'a AllocationRequest>,
    /// Some machine is connected under the name.
    is_connected: bool,
}

impl NewPeer<'_> {
    fn check_may_replace(&self, before: &PeerSpec) -> Result<()> {
        let name = self.name;
        if before.revoked {
            return Err(denied(
                format!("{name} is revoked"),
                format!("On the hub, run `nodegraft hub allow {name}`."),
            ));
        }
        if self.tls_key.as_ref().is_some_and(|key| before.has_retired(key)) {
            return Err(denied(
                format!("the machine with these keys was removed as {name}"),
                "To join it again with new keys, run `nodegraft uninstall` and then `nodegraft init` on it.",
            ));
        }
        if before.role != self.role {
            return Err(denied(
                format!("a hub and a node cannot share the name {name}"),
                "Rename one of them.",
            ));
        }
        if self.is_connected && before.tls_key.is_some() && before.tls_key != self.tls_key {
            return Err(denied(
                format!("a machine with other keys is connected as {name}"),
                "Stop that machine, and try again in half a minute.",
            ));
        }
        Ok(())
    }
}

impl Enroller<'_> {
    pub async fn enrol_hub(&self, name: &str, key: Key) -> Result<Member> {
        let hub = NewPeer {
            name,
            role: Role::Hub,
            key,
            tls_key: None,
            allocation: None,
            is_connected: false,
        };
        self.upsert_peer(&hub).await
    }

    pub(super) async fn enrol_node(
        &self,
        csr: &CertificateSigningRequestSpec,
    ) -> Result<(Member, EnrolmentRequest)> {
        let name = requester::node_name(csr).ok_or_else(|| {
            denied("only a node may enrol", "Ask as system:node:NAME, in the group system:nodes.")
        })?;
        let request = EnrolmentRequest::parse(&csr.request.0).ok_or_else(|| {
            denied(
                "the CSR holds no WireGuard key, or is malformed",
                "Enrol with `nodegraft init`.",
            )
        })?;
        let allocation = &request.allocation;
        let node = NewPeer {
            name,
            role: Role::Node,
            key: request.wireguard_key,
            tls_key: Some(request.tls_key()),
            allocation: Some(allocation),
            is_connected: self.peers.is_connected(name),
        };
        let Some(pool) = allocation.pool_name() else {
            return Ok((self.upsert_peer(&node).await?, request));
        };
        if let Some(rules) = allocation.hub_pool(&self.config.pools) {
            requester::check_may_join(csr, rules)?;
        }
        self.check_selectors(allocation)?;
        let reservation = Reservation {
            pool,
            node: name,
            tls_key: request.tls_key(),
            capacity: allocation.capacity,
            limits: allocation.limits(&self.config.pools),
        };
        self.pools.reserve(&reservation, self.sync).await?;
        let upserted = self.upsert_peer(&node).await;
        // After any other failure the record may still come, so its room stays reserved.
        if upserted.as_ref().err().is_none_or(is_denial) {
            self.pools.settle(pool, name).await?;
        }
        Ok((upserted?, request))
    }

    fn check_selectors(&self, allocation: &AllocationRequest) -> Result<()> {
        let groups = &self.config.security_groups;
        let mut selectors = allocation.pool.iter().flat_map(|pool| &pool.group_selectors);
        let Some((name, _)) =
            selectors.find(|(_, terms)| allow::selected(groups, terms).next().is_none())
        else {
            return Ok(());
        };
        let names = Vec::from_iter(groups.iter().map(|group| group.name.as_str()));
        let known = if names.is_empty() { "none".into() } else { names.join(", ") };
        Err(denied(
            format!("{} matches no security group; the hub has {known}", name.escape_debug()),
            "Correct the selector, add the group to the hub's securityGroups, or name the selector in spec.ignoreFields.",
        ))
    }

    async fn upsert_peer(&self, peer: &NewPeer<'_>) -> Result<Member> {
        let upserted = |before| self.new_spec(peer, before);
        let spec = self.records.api.compare_and_swap(peer.name, upserted).await?;
        spec.member(peer.name).ok_or_else(|| {
            denied("the cluster did not keep the record", "Apply `nodegraft hub manifest` again.")
        })
    }

    /// The peer keeps the addresses that its name had, or gets new ones.
    async fn new_spec(&self, peer: &NewPeer<'_>, before: Option<PeerSpec>) -> Result<PeerSpec> {
        // The record has gone a moment ago, and it is not yet known whether it was lost.
        if before.is_none() && self.sync.backup().is_revoked(peer.name) {
            return Err(records::lost().transient());
        }
        let before = before.unwrap_or(PeerSpec::blank(peer.role));
        peer.check_may_replace(&before)?;
        if !self.claims.hold(&ipam::key_claim(peer.key), peer.name).await? {
            return Err(denied(
                "another name holds this WireGuard key",
                "Give each machine its own keys.",
            ));
        }
        let (address, pod_cidr) = self.allocate(peer, &before).await?;
        let pooled = peer.allocation.filter(|allocation| allocation.pool.is_some());
        let rules = pooled.and_then(|allocation| allocation.hub_pool(&self.config.pools));
        Ok(PeerSpec {
            key: Some(peer.key),
            tls_key: peer.tls_key.clone(),
            address: Some(address.addr()),
            pod_cidr,
            pool: pooled.and_then(AllocationRequest::pool_name).map(str::to_owned),
            admitted: rules.is_some_and(|rules| !rules.allow.is_empty()),
            capacity: pooled.map(|allocation| allocation.capacity),
            advertise: if peer.role == Role::Hub { self.config.advertise.clone() } else { None },
            revocation: None,
            ..before
        })
    }

    /// Its address, and its pod CIDR if it is to have one.
    async fn allocate(
        &self,
        peer: &NewPeer<'_>,
        before: &PeerSpec,
    ) -> Result<(Ipv4Net, Option<Ipv4Net>)> {
        let was_enrolled = before.key.is_some();
        // The same machine renews, and its pods must keep their addresses whatever it asks for now.
        let renews = was_enrolled && before.tls_key == peer.tls_key;
        let select = |usage, had: Option<Ipv4Net>| {
            let kept = if renews { had } else { None };
            ipam::select_subnets(&self.config, usage, peer.allocation, kept)
        };
        let allocate = async |subnets: ipam::SubnetSelection, had: Option<Ipv4Net>| {
            let previous =
                had.map(if was_enrolled { PreviousBlock::InUse } else { PreviousBlock::Freed });
            // These are taken even if their claims are lost.
            let reserved = self.sync.backup().cidrs_of_others(peer.name);
            ipam::allocate(self.claims, &subnets, peer.name, previous, &reserved).await
        };
        let had_address = before.address.map(Ipv4Net::from);
        // Selected first, so that a denial for this leaves no claim on a pod CIDR behind.
        let node_subnets = select(SubnetUse::Node, had_address)?;
        let mut pod_cidr = None;
        if peer.role == Role::Node && self.config.builtin_pod_network {
            let pod_subnets = select(SubnetUse::Pod, before.pod_cidr)?;
            pod_cidr = Some(allocate(pod_subnets, before.pod_cidr).await?);
        }
        Ok((allocate(node_subnets, had_address).await?, pod_cidr))
    }
}
