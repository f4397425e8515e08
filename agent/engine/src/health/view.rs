//! What the checks of every reconcile judge.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use artifacts::store;
use cluster::Readiness;
use host::{detect, images};
use jiff::Timestamp;
use model::autonomy::AutonomyStatus;
use model::firewall::allow::AllowRule;
use model::firewall::obstacles::{Obstacle, OwnersTable};
use model::health::{Finding, Outcome};
use model::nvidia::NvidiaFacts;
use model::skips::Skip;
use model::{Problem, Result};
use overlay::control::Status;

use super::{self_test, serving_certificate};
use crate::discover::{self, Discovered};
use crate::resources::HostContext;
use crate::services::probe;
use crate::state::StateDir;

/// Plain data, gathered with no call to AWS or the API server.
pub struct NodeView {
    pub now: Timestamp,
    /// `Ok(None)` if the cluster has no Node. This is from before the reconcile.
    pub readiness: Result<Option<Readiness>>,
    /// The reconcile has changed the machine since `readiness` was seen.
    pub has_repaired: bool,
    pub has_cni_config: bool,
    pub credentials_until: Option<Timestamp>,
    /// The Roles Anywhere certificate's path, and when it expires.
    pub certificate: Option<(String, Timestamp)>,
    /// `None` unless the overlay is configured and running.
    pub overlay: Option<Status>,
    /// `None` unless the node is on the overlay, and its firewall service answers.
    pub firewall: Option<firewall::control::Status>,
    /// In the owner's firewalls.
    pub obstacles: Vec<Obstacle>,
    /// `None` where it is switched off.
    pub self_test: Option<Vec<Finding>>,
    pub serving_certificate: Outcome,
    pub inherited_ssh_rule: Option<AllowRule>,
    pub inherited_ignored_fields: BTreeSet<String>,
    /// The hub has taken the built-in pod network away since they were checked.
    pub unhonoured_fields: Option<Problem>,
    /// Whether containerd can use each `caFile`, by its path.
    pub registry_cas: BTreeMap<String, Result<()>>,
    /// `None` unless `spec.nvidia` is set.
    pub nvidia: Option<NvidiaFacts>,
    /// `None` unless it is on, and its service runs.
    pub autonomy: Option<AutonomyStatus>,
    pub failed_upgrade: Option<Problem>,
    /// Why the daemon's latest reconcile has not finished.
    pub daemon_failure: Option<Problem>,
    /// An administrator has removed the node.
    pub retirement: Option<Problem>,
}

impl NodeView {
    pub(crate) async fn of(
        node: &Discovered<HostContext>,
        tables: &[OwnersTable],
        has_repaired: bool,
    ) -> Result<Self> {
        let access = node.backend.access()?;
        let overlay = match node.inputs.overlay {
            Some(_) => probe::running_overlay().await,
            None => None,
        };
        let inputs = &node.inputs;
        let mut firewall = match inputs.overlay {
            Some(_) => firewall::control::status().await.ok(),
            None => None,
        };
        let mut obstacles = Vec::new();
        // Neither the owner's rules nor a stray packet may fail the trial of a new binary.
        if inputs.facts.agent_is_unconfirmed {
            firewall.iter_mut().for_each(|status| status.refusals.clear());
        } else if let Some(traffic) = inputs.traffic() {
            obstacles = traffic.obstacles(tables);
        }
        let inherited = inputs.inherited_in_force();
        let tunnel = inputs.overlay.as_ref().map(|overlay| &overlay.tunnel);
        let nvidia = match node.config()?.nvidia {
            Some(_) if has_repaired => Some(discover::gpus::find(&node.backend).await),
            Some(_) => Some(node.inputs.facts.nvidia.clone()),
            None => None,
        };
        let config = node.config()?;
        let address = access.node().and_then(|node| node.address);
        let ca_files = config.containerd.registries.values().flat_map(|entry| &entry.ca_file);
        Ok(Self {
            now: Timestamp::now(),
            readiness: access.snapshot.clone().map(|node| node.map(|node| node.readiness)),
            // The daemon sees the Node again as soon as it changes, and until then says what it knows.
            has_repaired: has_repaired && !node.backend.in_daemon,
            has_cni_config: detect::has_cni_config(),
            credentials_until: access.identity.credentials_until(),
            certificate: access.identity.certificate().map(|(path, until)| (path.into(), until)),
            overlay,
            firewall,
            obstacles,
            self_test: (!config.skips.contains(&Skip::SelfTest)).then(self_test::findings),
            serving_certificate: serving_certificate::inspect(
                &access.cluster,
                &config.kubelet,
                address,
            ),
            inherited_ssh_rule: tunnel
                .and_then(|tunnel| inherited.ssh_rule(&tunnel.gateway_networks)),
            inherited_ignored_fields: inherited.ignored_fields,
            unhonoured_fields: inputs.class_fields().check_honoured(inputs.node_network()).err(),
            registry_cas: ca_files
                .map(|path| (path.clone(), images::check_registry_ca(path)))
                .collect(),
            nvidia,
            autonomy: store::load(Path::new(AutonomyStatus::PATH), AutonomyStatus::FORMAT)
                .unwrap_or_default(),
            failed_upgrade: node.backend.ledger.read(|ledger| ledger.failed_upgrade.clone()),
            daemon_failure: None,
            retirement: StateDir::system().retirement(),
        })
    }
}
