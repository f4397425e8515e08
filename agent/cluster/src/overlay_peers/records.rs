//! The client of the `OverlayPeer` records.

use std::fmt;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, PartialObjectMeta};
use kube::{Api, ResourceExt};
use mesh::frame::Exclusion;
use mesh::map::Role;
use model::config::HubConfig;
use model::{Problem, Result};
use net::ProxyConfig;
use serde::Serialize;

use super::api::{RecordApi, explain};
use super::aws_role::AwsRole;
use super::backup::BackupConfigMap;
use super::hub_client::HubClient;
use super::peer::{PeerRecord, PeerRecords, PeerSpec};
use crate::api_error::status_code;

/// A line of `hub peers`.
#[derive(Debug, Serialize)]
pub struct PeerSummary {
    pub name: String,
    pub role: Role,
    pub address: Option<Ipv4Addr>,
    #[serde(rename = "pod_range")]
    pub pod_cidr: Option<Ipv4Net>,
    pub pool: Option<String>,
    pub state: PeerState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PeerState {
    Enrolled,
    Revoked,
    /// To enrol again.
    Allowed,
}

impl PeerState {
    fn of(peer: &PeerSpec) -> Self {
        if peer.revoked {
            Self::Revoked
        } else if peer.key.is_some() {
            Self::Enrolled
        } else {
            Self::Allowed
        }
    }
}

impl fmt::Display for PeerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Enrolled => "enrolled",
            Self::Revoked => "revoked",
            Self::Allowed => "allowed",
        })
    }
}

/// What a cluster's overlay knows of a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    /// Also for a caller who may not list the records.
    NoHub,
    /// The backup has its record, which is lost and has yet to be restored.
    Lost,
    Unknown,
    Node,
}

#[derive(Clone)]
pub struct Records {
    pub client: kube::Client,
    pub api: RecordApi<PeerSpec>,
}

impl Records {
    /// With the credentials of the hub that has this configuration.
    pub async fn open(config: &HubConfig, proxy: &ProxyConfig) -> Result<Self> {
        let role = AwsRole::of(config, proxy)?;
        Ok(Self::new(HubClient::connect(config, role.as_ref(), proxy).await?.client))
    }

    pub fn new(client: kube::Client) -> Self {
        Self { api: RecordApi::new(client.clone()), client }
    }

    pub async fn list(&self) -> Result<PeerRecords> {
        Ok(self.list_with_version().await?.0)
    }

    /// Also gives the resource version to watch from.
    pub async fn list_with_version(&self) -> Result<(PeerRecords, String)> {
        let list = self.api.list(&ListParams::default()).await.map_err(explain)?;
        Ok((by_name(list.items), list.metadata.resource_version.unwrap_or_default()))
    }

    pub async fn hubs(&self) -> Result<PeerRecords> {
        self.enrolled(Role::Hub).await
    }

    pub async fn nodes(&self) -> Result<PeerRecords> {
        self.enrolled(Role::Node).await
    }

    /// A cluster without the manifest has none.
    async fn enrolled(&self, role: Role) -> Result<PeerRecords> {
        let mut records = match self.api.list(&ListParams::default()).await {
            Err(error) if status_code(&error) == Some(404) => PeerRecords::new(),
            listed => by_name(listed.map_err(explain)?.items),
        };
        records.retain(|_, record| record.spec.role == role && record.spec.is_enrolled());
        Ok(records)
    }

    pub async fn summaries(&self) -> Result<Vec<PeerSummary>> {
        let summary = |(name, record): (String, PeerRecord)| PeerSummary {
            name,
            state: PeerState::of(&record.spec),
            role: record.spec.role,
            address: record.spec.address,
            pod_cidr: record.spec.pod_cidr,
            pool: record.spec.pool,
        };
        Ok(self.list().await?.into_iter().map(summary).collect())
    }

    /// Fails for a hub's name.
    pub async fn look_up(&self, name: &str) -> Result<Lookup> {
        match self.api.get(name).await {
            Ok(record) if record.spec.role == Role::Hub => {
                return Err(Problem::new(
                    format!("{name} is not a node"),
                    "it is one of the overlay's hubs",
                    format!("To retire it, stop it and run `nodegraft hub revoke {name}`."),
                ));
            }
            Ok(_) => return Ok(Lookup::Node),
            Err(error) if status_code(&error) == Some(404) => {}
            Err(error) => return Err(explain(error)),
        }
        let live = match self.api.list(&ListParams::default()).await {
            Err(error) if matches!(status_code(&error), Some(403 | 404)) => PeerRecords::new(),
            listed => by_name(listed.map_err(explain)?.items),
        };
        let backup = BackupConfigMap::new(self.client.clone()).load().await?.unwrap_or_default();
        if backup.peers.contains_key(name) && backup.is_lost(&live) {
            return Ok(Lookup::Lost);
        }
        let has_hub = live.values().any(|record| record.spec.role == Role::Hub);
        Ok(if has_hub { Lookup::Unknown } else { Lookup::NoHub })
    }

    /// A hub may list Nodes, but not get one.
    pub async fn node(&self, name: &str) -> Result<Option<PartialObjectMeta<Node>>> {
        let params = ListParams::default().fields(&format!("metadata.name={name}"));
        let nodes = Api::<Node>::all(self.client.clone()).list_metadata(&params).await;
        Ok(nodes.map_err(explain)?.items.pop())
    }

    /// Changes a record that must exist.
    pub async fn update(&self, name: &str, change: impl Fn(PeerSpec) -> PeerSpec) -> Result<()> {
        let changed = async |peer: Option<PeerSpec>| Ok(change(peer.ok_or_else(|| unknown(name))?));
        self.api.compare_and_swap(name, changed).await.map(drop)
    }

    /// Forgets the node's keys and leaves a tombstone. Its addresses go into quarantine.
    pub async fn revoke(&self, name: &str) -> Result<()> {
        self.exclude(name, Exclusion::Revoked).await
    }

    /// Like [`Self::revoke`], and tells the machine to leave. The name need not have a record.
    pub async fn remove(&self, name: &str) -> Result<()> {
        self.exclude(name, Exclusion::Removed).await
    }

    async fn exclude(&self, name: &str, exclusion: Exclusion) -> Result<()> {
        let tombstone = async |peer: Option<PeerSpec>| {
            let peer = match peer {
                Some(peer) => peer,
                None if exclusion == Exclusion::Removed => PeerSpec::blank(Role::Node),
                None => return Err(unknown(name)),
            };
            let node_uid = self.node(name).await?.and_then(|node| node.uid());
            Ok(peer.into_tombstone(node_uid, exclusion))
        };
        self.api.compare_and_swap(name, tombstone).await?;
        self.refresh_backup().await;
        Ok(())
    }

    /// Frees the name. The keys of a removed machine stay retired.
    pub async fn allow(&self, name: &str) -> Result<()> {
        self.update(name, |peer| PeerSpec { revoked: false, revocation: None, ..peer }).await?;
        self.refresh_backup().await;
        Ok(())
    }

    /// No hub may be running to back an administrator's change up. One that is does so anyway.
    async fn refresh_backup(&self) {
        let config_map = BackupConfigMap::new(self.client.clone());
        let refresh = async {
            let Some(mut backup) = config_map.load().await? else { return Ok(()) };
            let live = self.list().await?;
            if backup.is_ahead_of(&live) {
                return Ok(());
            }
            backup.update(&live, Timestamp::now());
            config_map.save(&backup).await
        };
        if let Err(problem) = refresh.await {
            tracing::debug!("{}", problem.one_line());
        }
    }
}

fn by_name(records: Vec<PeerRecord>) -> PeerRecords {
    records.into_iter().map(|record| (record.name_any(), record)).collect()
}

fn unknown(name: &str) -> Problem {
    Problem::new(
        format!("there is no peer {name:?}"),
        "it has never enrolled",
        "`nodegraft hub peers` lists the names.",
    )
}
