//! The `OverlayPeer` objects: one for each node and each hub.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, ListParams, PartialObjectMeta, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use mesh::frame::Exclusion;
use mesh::map::{Key, Member, Role};
use model::config::HubConfig;
use model::pool::Capacity;
use model::recipes::overlay::is_marked;
use model::{Digest, Problem, Result};
use serde::{Deserialize, Serialize};

use crate::account::Account;
use crate::api::{self, Record, explain, is_conflict};
use crate::backup::{self, Live};
use crate::claims::{self, Claims};
use crate::login::Login;
use crate::storage::SharedBackup;

pub const KIND: &str = "OverlayPeer";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    pub role: Role,
    pub key: Option<Key>,
    pub tls_key: Option<Digest>,
    /// The `tls_key` of the machine that was last removed, which may never enrol again.
    pub retired_key: Option<Digest>,
    /// The same for the machines that were removed before it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_retired_keys: Vec<Digest>,
    pub address: Option<Ipv4Addr>,
    pub pod_range: Option<Ipv4Net>,
    pub pool: Option<String>,
    /// What it counts against its pool's limits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Capacity>,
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

impl Peer {
    pub fn blank(role: Role) -> Self {
        Self {
            role,
            key: None,
            tls_key: None,
            retired_key: None,
            earlier_retired_keys: Vec::new(),
            address: None,
            pod_range: None,
            pool: None,
            capacity: None,
            advertise: None,
            interfaces: Vec::new(),
            revoked: false,
            revocation: None,
            checkpoint: None,
            unknown: serde_json::Map::new(),
        }
    }

    /// Its entry in the map, while it is enrolled.
    pub fn member(&self, name: &str) -> Option<Member> {
        let (key, address) = self.key.zip(self.address).filter(|_| !self.revoked)?;
        Some(Member {
            name: name.to_owned(),
            role: self.role,
            key,
            address,
            pod_range: self.pod_range,
        })
    }

    /// Its address and its pod range, while it is enrolled.
    pub fn ranges_in_use(&self) -> Vec<Ipv4Net> {
        if self.revoked || self.key.is_none() {
            return Vec::new();
        }
        self.ranges()
    }

    /// Its address and its pod range, or those that it last had.
    pub fn ranges(&self) -> Vec<Ipv4Net> {
        self.address.map(Ipv4Net::from).into_iter().chain(self.pod_range).collect()
    }

    pub fn uses_part_of(&self, range: Ipv4Net) -> bool {
        self.ranges_in_use().iter().any(|own| claims::overlap(own, &range))
    }

    pub fn has_retired(&self, tls_key: &Digest) -> bool {
        self.retired_key.as_ref() == Some(tls_key) || self.earlier_retired_keys.contains(tls_key)
    }

    fn revoked_key(&self) -> Option<&Digest> {
        self.revocation.as_ref()?.tls_key.as_ref()
    }

    /// Whether an administrator has shut out the machine that has this key. A revocation that names
    /// another key says nothing of it: it may be a replacement, and the record an old backup's.
    pub fn exclusion(&self, tls_key: &Digest) -> Option<Exclusion> {
        if self.has_retired(tls_key) {
            return Some(Exclusion::Removed);
        }
        if !self.revoked || self.revoked_key().is_some_and(|revoked| revoked != tls_key) {
            return None;
        }
        let removed = self.revocation.as_ref().is_some_and(|why| why.removed);
        Some(if removed { Exclusion::Removed } else { Exclusion::Revoked })
    }

    /// The tombstone of this peer. `node_uid` is the Node that its name has now.
    fn shut_out(mut self, node_uid: Option<String>, removed: bool) -> Self {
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

/// What a hub tells the holder of a key. A provisional record speaks only to a key that it names.
pub(crate) fn exclusion_by(
    record: &Record<Peer>,
    tls_key: &Digest,
    now: Timestamp,
) -> Option<Exclusion> {
    let peer = &record.spec;
    let names_key = peer.has_retired(tls_key) || peer.revoked_key() == Some(tls_key);
    if !names_key && backup::is_provisional(record, now) {
        return None;
    }
    peer.exclusion(tls_key)
}

/// A line of `hub peers`.
#[derive(Serialize)]
pub struct Listed {
    pub name: String,
    pub role: Role,
    pub address: Option<Ipv4Addr>,
    pub pod_range: Option<Ipv4Net>,
    pub pool: Option<String>,
    /// `enrolled`, `revoked`, or `allowed` to enrol again.
    pub state: &'static str,
}

/// What a cluster's overlay knows of a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Known {
    /// Also for a caller who may not list the records.
    NoHub,
    /// The backup has its record, which is lost and has yet to be restored.
    Lost,
    Unknown,
    Node,
}

#[derive(Clone)]
pub struct Records {
    pub(crate) client: kube::Client,
    pub(crate) api: Api<Record<Peer>>,
}

impl Records {
    pub async fn open(config: &HubConfig) -> Result<Self> {
        Ok(Self::new(Login::open(config, Account::of(config)?.as_ref()).await?.client))
    }

    pub fn new(client: kube::Client) -> Self {
        Self { api: Api::all_with(client.clone(), &api::resource(KIND)), client }
    }

    /// Fails for a hub's name.
    pub async fn look_up(&self, name: &str) -> Result<Known> {
        match self.api.get(name).await {
            Ok(record) if record.spec.role == Role::Hub => {
                return Err(Problem::new(
                    format!("{name} is not a node"),
                    "it is one of the overlay's hubs",
                    "To retire a hub, stop it and delete its OverlayPeer.",
                ));
            }
            Ok(_) => return Ok(Known::Node),
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            Err(error) => return Err(explain(error)),
        }
        let live = match self.api.list(&ListParams::default()).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => Live::new(),
            listed => by_name(listed.map_err(explain)?.items),
        };
        let backup = SharedBackup::new(self.client.clone()).load().await?.unwrap_or_default();
        if backup.peers.contains_key(name) && backup.is_lost(&live) {
            return Ok(Known::Lost);
        }
        let has_hub = live.values().any(|record| record.spec.role == Role::Hub);
        Ok(if has_hub { Known::Unknown } else { Known::NoHub })
    }

    pub(crate) async fn all(&self) -> Result<Vec<(String, Peer)>> {
        let (live, _) = self.live().await?;
        Ok(live.into_iter().map(|(name, record)| (name, record.spec)).collect())
    }

    /// With the list's resource version.
    pub(crate) async fn live(&self) -> Result<(Live, String)> {
        let list = self.api.list(&ListParams::default()).await.map_err(explain)?;
        Ok((by_name(list.items), list.metadata.resource_version.unwrap_or_default()))
    }

    pub async fn list(&self) -> Result<Vec<Listed>> {
        let listed = |(name, peer): (String, Peer)| {
            let state = match peer.key {
                _ if peer.revoked => "revoked",
                Some(_) => "enrolled",
                None => "allowed",
            };
            Listed {
                name,
                role: peer.role,
                address: peer.address,
                pod_range: peer.pod_range,
                pool: peer.pool,
                state,
            }
        };
        Ok(self.all().await?.into_iter().map(listed).collect())
    }

    /// Reads, changes and writes one record, and starts over if another writer came between.
    pub(crate) async fn change<F>(
        &self,
        name: &str,
        change: impl Fn(Option<Peer>) -> F,
    ) -> Result<Peer>
    where
        F: Future<Output = Result<Peer>>,
    {
        loop {
            let before = self.api.get_opt(name).await.map_err(explain)?;
            let spec = change(before.as_ref().map(|record| record.spec.clone())).await?;
            let options = PostParams::default();
            let written = match before {
                Some(record) if record.spec == spec => return Ok(spec),
                Some(record) => self.api.replace(name, &options, &Record { spec, ..record }).await,
                None => {
                    self.api.create(&options, &Record::new(name, &api::resource(KIND), spec)).await
                }
            };
            match written {
                Err(error) if is_conflict(&error) => {}
                written => return Ok(written.map_err(explain)?.spec),
            }
        }
    }

    /// Forgets the node's keys and leaves a tombstone. Its addresses rest in quarantine.
    pub async fn revoke(&self, name: &str) -> Result<()> {
        self.shut_out(name, false, |peer| known(name, peer)).await
    }

    /// Like [`Self::revoke`], and tells the machine to leave. The name need not have a record.
    pub async fn remove(&self, name: &str) -> Result<()> {
        self.shut_out(name, true, |peer| Ok(peer.unwrap_or(Peer::blank(Role::Node)))).await
    }

    async fn shut_out(
        &self,
        name: &str,
        removed: bool,
        existing: impl Fn(Option<Peer>) -> Result<Peer>,
    ) -> Result<()> {
        let revoked = async |peer| {
            let peer = existing(peer)?;
            let node_uid = self.node(name).await?.and_then(|node| node.uid());
            Ok(peer.shut_out(node_uid, removed))
        };
        self.change(name, revoked).await?;
        self.refresh_backup().await;
        Ok(())
    }

    async fn nodes(&self, which: &ListParams) -> Result<Vec<PartialObjectMeta<Node>>> {
        let nodes = Api::<Node>::all(self.client.clone()).list_metadata(which).await;
        Ok(nodes.map_err(explain)?.items)
    }

    /// A hub may list Nodes, but not get one.
    pub(crate) async fn node(&self, name: &str) -> Result<Option<PartialObjectMeta<Node>>> {
        let only = ListParams::default().fields(&format!("metadata.name={name}"));
        Ok(self.nodes(&only).await?.pop())
    }

    pub(crate) async fn node_names(&self) -> Result<BTreeSet<String>> {
        let nodes = self.nodes(&ListParams::default().match_any()).await?;
        Ok(nodes.iter().map(ResourceExt::name_any).collect())
    }

    /// Whether any Node says that it is in the overlay, which outlasts a loss of the records.
    pub(crate) async fn has_overlay_nodes(&self) -> Result<bool> {
        let nodes = self.nodes(&ListParams::default().match_any()).await?;
        Ok(nodes.iter().any(|node| is_marked(node.labels(), node.annotations())))
    }

    pub(crate) async fn complete_revocation(
        &self,
        name: &str,
        revocation: Revocation,
    ) -> Result<()> {
        let completed = async |peer| {
            let mut peer = known(name, peer)?;
            if peer.revoked {
                peer.revocation.get_or_insert_with(|| revocation.clone());
            }
            Ok(peer)
        };
        self.change(name, completed).await.map(drop)
    }

    /// Deletes the record of a node that leaves, unless the name has passed to other keys or has
    /// been revoked meanwhile.
    pub(crate) async fn forget(&self, member: &Member) -> Result<()> {
        let record = self.api.get_opt(&member.name).await.map_err(explain)?;
        let Some(record) = record.filter(|record| record.spec.key == Some(member.key)) else {
            return Ok(());
        };
        if record.spec.retired_key.is_some() {
            // The record goes on keeping the removed machine out.
            let spec = Peer { key: None, tls_key: None, ..record.spec.clone() };
            let (options, emptied) = (PostParams::default(), Record { spec, ..record });
            return self
                .api
                .replace(&member.name, &options, &emptied)
                .await
                .map(drop)
                .map_err(explain);
        }
        // Emptied first, so that no hub takes its deletion for the start of a loss.
        let emptied = Record { spec: Peer::blank(member.role), ..record };
        let record = self.api.replace(&member.name, &PostParams::default(), &emptied).await;
        let resource_version = record.map_err(explain)?.resource_version();
        let unchanged = Preconditions { resource_version, uid: None };
        let options = DeleteParams::default().preconditions(unchanged);
        self.api.delete(&member.name, &options).await.map(drop).map_err(explain)
    }

    /// Gives a node another WireGuard key, unless its record has changed since it connected.
    pub(crate) async fn rekey(&self, member: &Member, key: Key) -> Result<()> {
        let (name, claims) = (&member.name, Claims::new(self.client.clone()));
        let refuse = |cause| {
            Problem::new(format!("{name} keeps its key"), cause, "It asks again by itself.")
        };
        let rekeyed = async |peer| {
            let peer = known(name, peer)?;
            if ![Some(member.key), Some(key)].contains(&peer.key) {
                return Err(refuse("its record has changed"));
            }
            match claims.hold(&claims::of_key(key), name).await? {
                true => Ok(Peer { key: Some(key), ..peer }),
                false => Err(refuse("another name holds the new one")),
            }
        };
        self.change(name, rekeyed).await?;
        if member.key != key {
            claims.release(&claims::of_key(member.key)).await;
        }
        Ok(())
    }

    /// Keeps a few earlier ones too: a machine may have been replaced while routes led to it.
    pub(crate) async fn note_interface(&self, name: &str, interface: &str) -> Result<()> {
        let noted = async |peer| {
            let peer = known(name, peer)?;
            let earlier =
                peer.interfaces.iter().map(String::as_str).filter(|one| *one != interface);
            let interfaces =
                [interface].into_iter().chain(earlier).take(8).map(Into::into).collect();
            Ok(Peer { interfaces, ..peer })
        };
        self.change(name, noted).await.map(drop)
    }

    pub(crate) async fn note_checkpoint(&self, name: &str) -> Result<()> {
        let checkpoint = Some(Timestamp::now());
        self.change(name, async |peer| Ok(Peer { checkpoint, ..known(name, peer)? }))
            .await
            .map(drop)
    }

    /// Frees the name. The keys of a removed machine stay retired.
    pub async fn allow(&self, name: &str) -> Result<()> {
        let allowed =
            async |peer| Ok(Peer { revoked: false, revocation: None, ..known(name, peer)? });
        self.change(name, allowed).await?;
        self.refresh_backup().await;
        Ok(())
    }

    /// No hub may be running to note an administrator's change. One that is does so anyway.
    async fn refresh_backup(&self) {
        let shared = SharedBackup::new(self.client.clone());
        let refresh = async {
            let Some(mut backup) = shared.load().await? else { return Ok(()) };
            let (live, _) = self.live().await?;
            if backup.is_ahead_of(&live) {
                return Ok(());
            }
            backup.update(&live, Timestamp::now());
            shared.save(&backup).await
        };
        if let Err(problem) = refresh.await {
            tracing::debug!("{}", problem.one_line());
        }
    }
}

fn by_name(records: Vec<Record<Peer>>) -> Live {
    records.into_iter().map(|record| (record.name_any(), record)).collect()
}

pub(crate) fn lost() -> Problem {
    Problem::new(
        "the overlay's records are lost",
        "the cluster lacks what the hubs' backup has",
        "Run `nodegraft hub manifest | kubectl apply -f -`, and start a hub, which restores them. Then try again.",
    )
}

fn known(name: &str, peer: Option<Peer>) -> Result<Peer> {
    peer.ok_or_else(|| {
        Problem::new(
            format!("there is no peer {name:?}"),
            "it has never enrolled",
            "`nodegraft hub peers` lists the names.",
        )
    })
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::*;

    fn enrolled(key: &str, before: Peer) -> Peer {
        let allowed = Peer { revoked: false, revocation: None, ..before };
        Peer { key: Some(Key([1; 32])), tls_key: Some(Digest::of(key)), ..allowed }
    }

    fn first() -> Peer {
        enrolled("first", Peer::blank(Role::Node))
    }

    fn told(peer: &Peer, key: &str) -> Option<Exclusion> {
        peer.exclusion(&Digest::of(key))
    }

    #[test]
    fn only_an_administrators_word_excludes_a_machine() {
        assert_eq!(told(&Peer::blank(Role::Node), "first"), None);
        let revoked = first().shut_out(None, false);
        assert_eq!(told(&revoked, "first"), Some(Exclusion::Revoked));
        assert_eq!(told(&enrolled("first", revoked), "first"), None);
        assert_eq!(told(&first().shut_out(None, true), "first"), Some(Exclusion::Removed));
    }

    #[test]
    fn every_removed_machine_stays_out_when_its_name_passes_on() {
        let revoked_then_removed = first().shut_out(None, false).shut_out(None, true);
        let second = enrolled("second", revoked_then_removed);
        let third = enrolled("third", second.shut_out(None, true).shut_out(None, true));
        assert_eq!(told(&third, "first"), Some(Exclusion::Removed));
        assert_eq!(told(&third, "second"), Some(Exclusion::Removed));
        assert_eq!(told(&third, "third"), None);
        assert_eq!(third.earlier_retired_keys.len(), 1);
    }

    #[test]
    fn an_old_tombstone_does_not_put_a_replacement_out() {
        for removed in [false, true] {
            assert_eq!(told(&first().shut_out(None, removed), "replacement"), None);
        }
        let now = Timestamp::now();
        let of_unknown_key = Peer::blank(Role::Node).shut_out(None, true);
        let mut record = Record::new("a", &api::resource(KIND), of_unknown_key);
        record.metadata.generation = Some(1);
        record.metadata.creation_timestamp = Some(Time(now));
        assert_eq!(exclusion_by(&record, &Digest::of("any"), now), Some(Exclusion::Removed));
        record.annotations_mut().insert(backup::RESTORED_FROM.into(), now.to_string());
        assert_eq!(exclusion_by(&record, &Digest::of("any"), now), None);
        record.spec = first().shut_out(None, true);
        assert_eq!(exclusion_by(&record, &Digest::of("first"), now), Some(Exclusion::Removed));
    }

    #[test]
    fn only_an_enrolled_peer_uses_its_range() {
        let peer = Peer { pod_range: "10.0.0.0/22".parse().ok(), ..first() };
        let inside = "10.0.1.0/24".parse().unwrap();
        assert!(peer.uses_part_of(inside));
        assert!(!peer.uses_part_of("10.0.4.0/24".parse().unwrap()));
        assert!(!peer.shut_out(None, false).uses_part_of(inside));
    }

    #[test]
    fn what_was_stored_opens_whole() {
        kit::formats::assert_kept::<super::Peer>("1/overlay-peer.json");
    }
}
