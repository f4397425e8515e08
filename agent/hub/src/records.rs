//! The `OverlayPeer` objects: one for each node and each hub.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use kube::api::{ListParams, PostParams};
use kube::{Api, ResourceExt};
use mesh::map::{Key, Member, Role};
use model::config::HubConfig;
use model::{Digest, Problem, Result};
use serde::{Deserialize, Serialize};

use crate::api::{self, Record, explain, is_conflict};

pub const KIND: &str = "OverlayPeer";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    pub role: Role,
    pub key: Option<Key>,
    pub tls_key: Option<Digest>,
    pub address: Option<Ipv4Addr>,
    pub pod_range: Option<Ipv4Net>,
    pub advertise: Option<String>,
    #[serde(default)]
    pub revoked: bool,
}

impl Peer {
    pub fn blank(role: Role) -> Self {
        Self {
            role,
            key: None,
            tls_key: None,
            address: None,
            pod_range: None,
            advertise: None,
            revoked: false,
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
}

/// A line of `hub peers`.
#[derive(Serialize)]
pub struct Listed {
    pub name: String,
    pub role: Role,
    pub address: Option<Ipv4Addr>,
    pub pod_range: Option<Ipv4Net>,
    /// `enrolled`, `revoked`, or `allowed` to enrol again.
    pub state: &'static str,
}

#[derive(Clone)]
pub struct Records {
    pub(crate) client: kube::Client,
    pub(crate) api: Api<Record<Peer>>,
}

impl Records {
    pub async fn open(config: &HubConfig) -> Result<Self> {
        let client = api::client(config.kubeconfig.as_deref()).await?;
        Ok(Self { api: Api::all_with(client.clone(), &api::resource(KIND)), client })
    }

    pub(crate) async fn all(&self) -> Result<Vec<(String, Peer)>> {
        let list = self.api.list(&ListParams::default()).await.map_err(explain)?;
        Ok(list.into_iter().map(|record| (record.name_any(), record.spec)).collect())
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
        let revoked = |peer| Peer { key: None, tls_key: None, revoked: true, ..peer };
        self.change(name, async |peer| known(name, peer).map(revoked)).await.map(drop)
    }

    pub async fn allow(&self, name: &str) -> Result<()> {
        self.change(name, async |peer| Ok(Peer { revoked: false, ..known(name, peer)? }))
            .await
            .map(drop)
    }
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
