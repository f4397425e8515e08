//! Starts the parts of `control`, and runs them side by side.

use std::path::Path;
use std::sync::Arc;

use cluster::overlay_peers::backup::BackupConfigMap;
use cluster::overlay_peers::{HubClient, PeerSpec, Records};
use futures::FutureExt;
use mesh::map::{Key, Member};
use model::Result;
use model::config::HubConfig;

use super::backup::{BackupWriter, RecordSync};
use super::ca::{CaKeys, OverlayCa};
use super::ca_secret::CaSecret;
use super::csr::{CsrSigner, Enroller};
use super::gc::GarbageCollector;
use super::ipam::Claims;
use super::peer_cache::{PeerCache, PeerConnections};
use super::policy::PolicyFeed;
use super::pools::Pools;
use super::services::ServiceFeed;
use super::state_dir::StateDir;
use super::{holding, policy, pool_labels, records, reloadable, revoked_nodes};
use crate::live_config::LiveConfig;

pub struct Controller {
    name: String,
    config: LiveConfig,
    records: Records,
    claims: Arc<Claims>,
    pools: Pools,
    peers: Arc<PeerCache>,
    sync: RecordSync,
    state_dir: StateDir,
    ca_secret: CaSecret,
    ca_keys: CaKeys,
    ca: Arc<OverlayCa>,
    policy: Arc<PolicyFeed>,
    services: Arc<ServiceFeed>,
}

impl Controller {
    /// Restores the records and the CA if they were lost while this hub was not running.
    pub async fn start(
        name: &str,
        config: &HubConfig,
        cluster: &HubClient,
        state_dir: &Path,
        connections: Arc<dyn PeerConnections>,
    ) -> Result<Self> {
        let records = Records::new(cluster.client.clone());
        let claims = Arc::new(Claims::new(cluster.client.clone()));
        let peers = Arc::new(PeerCache::new(connections));
        let state_dir = StateDir::open(state_dir, cluster).await?;
        let live = LiveConfig::new(config.clone());
        let sync = RecordSync::start(name, &records, &claims, &peers, &state_dir, &live).await?;

        let ca_secret = CaSecret::new(cluster.client.clone(), state_dir.clone());
        let has_replicas = peers.hub_names().iter().any(|hub| hub != name);
        let has_run_before =
            async || Ok(has_replicas || records::has_overlay_nodes(&records).await?);
        let ca_keys = ca_secret.obtain(has_run_before).await?;
        let ca = Arc::new(OverlayCa::new(&ca_keys, config.certificate_lifetime)?);
        // Keys that cannot serve a connection must not displace the copy on disk.
        ca.server_config()?;
        ca_secret.keep_copy(&ca_keys);
        Ok(Self {
            name: name.to_owned(),
            config: live,
            pools: Pools::new(&records),
            records,
            claims,
            peers,
            sync,
            state_dir,
            ca_secret,
            ca_keys,
            ca,
            policy: Arc::new(PolicyFeed::new(config.security_groups.clone())),
            services: Arc::default(),
        })
    }

    pub fn config(&self) -> &LiveConfig {
        &self.config
    }

    /// Fails for a configuration that only a restart can put in force.
    pub fn check_reloadable(&self, config: &HubConfig) -> Result<()> {
        reloadable::check(&self.config.current(), config, &self.peers.enrolled())
    }

    /// Puts a configuration in force that [`Self::check_reloadable`] has passed, or else changes nothing.
    pub async fn reconfigure(&self, config: HubConfig) -> Result<()> {
        let old = self.config.current();
        if config.advertise != old.advertise {
            let moved = |hub| PeerSpec { advertise: config.advertise.clone(), ..hub };
            self.records.update(&self.name, moved).await?;
        }
        if config.security_groups != old.security_groups {
            self.policy.set_security_groups(config.security_groups.clone());
        }
        self.ca.set_lifetime(config.certificate_lifetime);
        self.config.replace(config);
        Ok(())
    }

    pub fn records(&self) -> &Records {
        &self.records
    }

    pub fn peers(&self) -> &Arc<PeerCache> {
        &self.peers
    }

    pub fn ca(&self) -> &Arc<OverlayCa> {
        &self.ca
    }

    pub fn policy(&self) -> &Arc<PolicyFeed> {
        &self.policy
    }

    pub fn services(&self) -> &Arc<ServiceFeed> {
        &self.services
    }

    /// Writes this replica's own record.
    pub async fn register_hub(&self, key: Key) -> Result<Member> {
        self.enroller().enrol_hub(&self.name, key).await
    }

    /// Takes in the changes that this replica has made while it started. Call it before [`Self::run`].
    pub async fn resync(&self) -> Result<()> {
        self.sync.resync().await?;
        // An administrator's change is backed up only onto a copy that knows of the last restore.
        // The writer reports a failure.
        let backup = self.sync.backup().clone();
        let _ = BackupConfigMap::new(self.records.client.clone()).save(&backup).await;
        Ok(())
    }

    /// Runs a task that watches the cluster, and starts it anew after a loss or an outage.
    pub async fn keep_watching(&self, task: impl AsyncFn()) {
        self.sync.restart_after_recovery(task).await;
    }

    /// Fails once another cluster answers at the same address.
    pub async fn run(&self) -> Result<()> {
        let signer = CsrSigner { enroller: &|| self.enroller(), ca: &self.ca };
        let collect_garbage = async |config: &HubConfig| {
            let gc = GarbageCollector {
                records: &self.records,
                claims: &self.claims,
                peers: &self.peers,
                sync: &self.sync,
                quarantine: config.quarantine,
            };
            gc.run().await;
        };
        let backup_writer = self.backup_writer();
        let delete_revoked =
            async || revoked_nodes::delete_returned(&self.records, &self.peers).await;
        let hold_pods = async || holding::run(&self.records, &self.peers).boxed_local().await;
        let compile_policies = async {
            if self.config.current().builtin_pod_network {
                policy::follow_cluster(&self.records.client, &self.policy, self.sync.recoveries())
                    .await;
            }
            self.policy.serve_only_security_groups().await
        };
        let restricts_pools =
            |config: &HubConfig| config.pools.iter().any(|pool| !pool.allow.is_empty());
        let label_pools = async |config: &HubConfig| {
            if restricts_pools(config) {
                let keep = async || pool_labels::keep(&self.records.client, &self.peers).await;
                self.sync.restart_after_recovery(keep).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            () = self.sync.run() => {}
            () = backup_writer.run() => {}
            () = self.sync.restart_after_recovery(async || signer.run().await) => {}
            () = self.sync.restart_after_recovery(delete_revoked) => {}
            () = self.sync.restart_after_recovery(hold_pods) => {}
            () = self.ca_secret.guard(&self.ca_keys) => {}
            () = self.config.follow(|config| config.quarantine, collect_garbage) => {}
            () = compile_policies => {}
            never = self.services.follow_cluster(&self.records.client, self.sync.recoveries()) => never,
            () = self.config.follow(restricts_pools, label_pools) => {}
            problem = self.state_dir.until_cluster_is_replaced() => return Err(problem),
        }
        Ok(())
    }

    /// For a hub that stops, so that the last moment's changes are not missed.
    pub fn save_backup(&self) -> Result<()> {
        self.backup_writer().save_now()
    }

    fn backup_writer(&self) -> BackupWriter<'_> {
        BackupWriter {
            own_name: &self.name,
            records: &self.records,
            state_dir: &self.state_dir,
            sync: &self.sync,
        }
    }

    fn enroller(&self) -> Enroller<'_> {
        Enroller {
            config: self.config.current(),
            records: &self.records,
            claims: &self.claims,
            pools: &self.pools,
            peers: &self.peers,
            sync: &self.sync,
        }
    }
}
