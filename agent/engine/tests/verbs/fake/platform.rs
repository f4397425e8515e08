//! The verbs' steps on the machine in memory.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use identity::Intent;
use jiff::Timestamp;
use model::cluster::Connection;
use model::components::{Desired, Inputs};
use model::config::{Config, GroupSettings};
use model::group::NodeState;
use model::health::{Finding, Health, Outcome};
use model::ledger::{Goal, Ledger, OwnCordon};
use model::plan::Change;
use model::removal;
use model::repair::History;
use model::resource::{Id, Kind};
use model::runtime::fragments::Fragment;
use model::self_test::{CLUSTER_DNS, CONTAINER, SERVICES};
use model::uninstall::Removal;
use model::upgrade::Pins;
use model::{Digest, Problem, Result, Version, VersionRequest, paths};
use nodegraft_engine::discover::{Discovered, Mode, SoftwareRequest, UpgradeRequest};
use nodegraft_engine::ops::Platform;
use nodegraft_engine::ops::install::InstallSteps;
use nodegraft_engine::ops::join::JoinSteps;
use nodegraft_engine::ops::repair::RepairSteps;
use nodegraft_engine::ops::request::RequestSteps;
use nodegraft_engine::ops::self_test_gate::{SelfTestRun, SelfTestSteps};
use nodegraft_engine::ops::uninstall::UninstallSteps;
use nodegraft_engine::ops::upgrade::{Setback, UpgradeSteps};
use nodegraft_engine::resources::Backend;
use nodegraft_engine::state::{ClusterApi, LedgerStore, NodeSnapshot, StateDir, not_joined};

use super::backend::FakeBackend;
use super::cluster::FakeCluster;
use super::process::Process;
use super::world::{HARMFUL_SETTING, NODE_NAME, OLD, World, problem};
use crate::samples;

type Node = Discovered<FakeBackend>;

impl Process {
    async fn look(&self, config: Config, ledger: Arc<LedgerStore>) -> Result<Node> {
        if self.world().faults.facts_are_unreadable {
            return Err(problem("cannot look at the machine"));
        }
        let facts = self.world().facts.clone();
        let mut inputs = Inputs { config: Some(config), ..samples::inputs(facts, "") };
        let first = samples::manifest().release(VersionRequest::Exact(OLD), inputs.facts.arch)?;
        inputs.release = ledger.read(|ledger| ledger.release.clone()).or(Some(first));
        inputs.first_join = !ledger.read(Ledger::has_joined);
        let snapshot = Some(FakeCluster(self.clone()).node().await);
        Ok(Node { inputs, backend: FakeBackend { process: self.clone(), ledger, snapshot } })
    }

    async fn stop(&self, unit: &str) {
        let stop = |world: &mut World| {
            world.resources.remove(&Id::unit(unit));
            world.resources.remove(&Id::new(Kind::Autostart, unit));
        };
        self.effect(format!("stop {unit}"), stop).await;
    }
}

impl Platform for Process {
    type Backend = FakeBackend;
    type Cluster = FakeCluster;

    fn state(&self) -> &StateDir {
        &self.state
    }

    fn in_daemon(&self) -> bool {
        self.in_daemon
    }

    fn now(&self) -> Timestamp {
        self.world().now + self.began.elapsed()
    }

    fn backend(&self, ledger: Arc<LedgerStore>) -> Result<FakeBackend> {
        Ok(FakeBackend { process: self.clone(), ledger, snapshot: None })
    }

    fn cluster(&self) -> Result<FakeCluster> {
        self.state.ledger()?.profile.ok_or_else(not_joined)?;
        Ok(FakeCluster(self.clone()))
    }

    async fn load_saved(
        &self,
        ledger: Arc<LedgerStore>,
        _: Option<NodeSnapshot>,
        _: Mode,
    ) -> Result<Node> {
        let saved = ledger.read(Ledger::clone);
        let pins = saved.pins().ok_or_else(not_joined)?;
        let mut node = self.look(samples::config(""), ledger).await?.pinned_to(&pins)?;
        node.inputs.facts.agent = saved.entries[&Id::file(paths::AGENT)].digest.clone().unwrap();
        Ok(node)
    }
}

impl InstallSteps for Process {
    async fn discover_software(
        &self,
        _: &SoftwareRequest<'_>,
        ledger: Arc<LedgerStore>,
    ) -> Result<Node> {
        let inputs = self.look(samples::config(""), ledger.clone()).await?.inputs;
        let inputs = Inputs {
            goal: Goal::Installed,
            config: None,
            profile: None,
            cluster: None,
            first_join: false,
            ..inputs
        };
        Ok(Node { inputs, backend: self.backend(ledger)? })
    }
}

impl JoinSteps for Process {
    async fn discover_node(
        &self,
        config: &Config,
        _: Intent,
        ledger: Arc<LedgerStore>,
        mode: Mode,
    ) -> Result<Node> {
        if self.world().faults.aws_is_down {
            return Err(problem("cannot reach AWS"));
        }
        if mode == Mode::Real && !self.world().is_registered {
            std::fs::create_dir_all(self.state.path(paths::IDENTITY_DIR)).unwrap();
            self.effect("register".into(), |world| world.is_registered = true).await;
        }
        self.look(config.clone(), ledger).await
    }

    async fn refresh_optional(&self, node: &Node) -> Result<Node> {
        Ok(node.clone())
    }

    async fn begin_adoption(&self, _: &Node) -> Result<()> {
        Ok(())
    }

    async fn finish_adoption(&self, _: &Node) -> Result<()> {
        Ok(())
    }

    fn adoption_removals(&self, _: &Node) -> Vec<Change> {
        Vec::new()
    }

    async fn install_client_cert(&self, _: &Node) -> Result<bool> {
        Ok(false)
    }

    async fn share_credentials(&self, _: &Node) -> Result<()> {
        Ok(())
    }

    async fn clear_removal_mark(&self, _: &Node) -> Result<()> {
        Ok(())
    }
}

impl SelfTestSteps for Process {
    async fn self_test(&self, _: &Node) -> Result<SelfTestRun> {
        let world = self.world();
        let container = if world.faults.pods_do_not_work {
            Outcome::Fail(problem("no container starts"))
        } else {
            Outcome::pass("")
        };
        let dns = if world.kubelet_config.contains(HARMFUL_SETTING) {
            Outcome::Warn(problem("the cluster's DNS does not answer"))
        } else {
            Outcome::pass("")
        };
        let may_change = world.faults.kube_proxy_is_starting;
        let services = if may_change {
            Outcome::skip("kube-proxy is starting")
        } else if world.faults.kube_proxy_has_no_rules {
            Outcome::Warn(problem("this machine cannot reach the kubernetes Service"))
        } else {
            Outcome::pass("")
        };
        let findings = [(CONTAINER, container), (CLUSTER_DNS, dns), (SERVICES, services)];
        Ok(SelfTestRun {
            findings: findings.map(|(check, outcome)| Finding::new(check, outcome)).into(),
            may_change,
        })
    }
}

impl UpgradeSteps for Process {
    async fn discover_destination(
        &self,
        node: &Node,
        from: &Pins,
        request: &UpgradeRequest,
        _: Mode,
    ) -> Result<Pins> {
        let release = samples::manifest().release(request.version, node.inputs.facts.arch)?;
        let config = request.config.as_ref().unwrap_or(node.config()?).clone();
        Ok(Pins { release, config: config.text, flags: config.flags, ..from.clone() })
    }

    async fn download(&self, _: &Node, _: &Node) -> Result<BTreeMap<String, Digest>> {
        let seconds = std::mem::take(&mut self.world().faults.download_seconds);
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        self.effect("download".into(), |_| ()).await;
        Ok(BTreeMap::new())
    }

    async fn try_kubelet(&self, _: &Node, _: &BTreeMap<String, Digest>) -> Result<()> {
        Ok(())
    }

    async fn await_healthy(&self, node: &Node, _: Duration) -> Result<(), Setback> {
        let wanted = node.inputs.release.as_ref().unwrap().version;
        let is_ready = self
            .world()
            .node
            .as_ref()
            .is_some_and(|node| node.readiness == cluster::Readiness::Ready);
        if self.world().running_kubelet() != Some(wanted) || !is_ready {
            return Err(Setback::Failed(problem("kubelet has exited")));
        }
        FakeCluster(self.clone()).node().await.map(drop).map_err(Setback::Inconclusive)
    }

    async fn await_packages(&self) -> Result<()> {
        let seconds = std::mem::take(&mut self.world().faults.package_manager_seconds);
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        Ok(())
    }

    async fn reboot(&self) -> Result<()> {
        let is_refused = self.world().faults.reboot_is_inhibited;
        if is_refused {
            return Err(problem("systemd does not reboot"));
        }
        self.effect("reboot".into(), |world| world.is_shutting_down = true).await;
        Ok(())
    }

    fn node_state(&self, node: &Node) -> Result<NodeState> {
        let config = node.config()?;
        let world = self.world();
        let installed = world.installed_binary().unwrap();
        Ok(NodeState {
            management: self.state.management(config),
            settings: config.group.as_ref().map(GroupSettings::digest),
            agent_version: Version(0, 2, u32::from(installed == Digest::of("nodegraft=0.2.1"))),
            agent_sha256: installed,
            packaged: world.facts.packaged,
            reboot_needed: Vec::from_iter(world.needs_reboot.then(|| "a new kernel".into())),
            is_kept_cordoned: self.state.ledger()?.cordon == Some(OwnCordon::Kept),
        })
    }

    fn without_spent_code(&self, config: &Config) -> Config {
        config.clone()
    }

    fn prune_downloads(&self, _: &Ledger) {}
}

impl UninstallSteps for Process {
    fn check_is_ours(&self) -> Result<()> {
        Ok(())
    }

    fn node_name(&self, _: &Ledger) -> Option<String> {
        Some(NODE_NAME.into())
    }

    fn has_pods(&self, _: &Ledger) -> bool {
        !self.world().pods.is_empty()
    }

    async fn running_workloads(&self) -> Result<Vec<String>> {
        Ok(self.world().pods.iter().map(ToString::to_string).collect())
    }

    async fn deregister(&self) -> Result<()> {
        if self.world().faults.aws_is_down {
            return Err(problem("cannot reach AWS"));
        }
        self.effect("deregister".into(), |world| world.is_registered = false).await;
        Ok(())
    }

    async fn revive_runtime(&self) {}

    async fn runtime_is_shared(&self, _: &Ledger) -> Option<bool> {
        Some(false)
    }

    async fn stop_node(&self, _: &Ledger, _: &Removal) -> Result<()> {
        self.stop(paths::KUBELET_UNIT).await;
        self.effect("stop pods".into(), |world| world.pods.clear()).await;
        Ok(())
    }

    async fn remove_residue(&self, _: &Ledger, _: &Removal) -> Result<()> {
        Ok(())
    }

    async fn remove_self(&self, backend: &FakeBackend) -> Result<bool> {
        let last = backend.ledger.read(|ledger| removal::plan(ledger, false));
        for change in last {
            backend.revert(&change).await?;
        }
        self.remove_state()
    }

    fn remove_state(&self) -> Result<bool> {
        drop(std::fs::remove_dir_all(self.state.path(paths::STATE_DIR)));
        Ok(false)
    }

    fn empty_cache(&self) -> Result<()> {
        Ok(())
    }
}

impl RepairSteps for Process {
    async fn rediscover(&self, node: &Node, config: &Config) -> Result<Node> {
        let ledger = node.backend.ledger.clone();
        self.discover_node(config, Intent::Unstated, ledger, Mode::Real).await
    }

    async fn await_registration(&self, node: Node) -> Result<Node> {
        Ok(node)
    }

    async fn stop_if_copy(&self, _: &Node) -> Result<()> {
        Ok(())
    }

    async fn check_removal(&self, _: &Node) -> Result<()> {
        if self.world().faults.hub_refuses { Err(problem("the hub refuses")) } else { Ok(()) }
    }

    async fn check_deregistration(&self) -> Result<()> {
        Ok(())
    }

    async fn keep_out(&self) -> Result<()> {
        self.stop(paths::KUBELET_UNIT).await;
        Ok(())
    }

    fn containerd_fragments(&self, _: &Node) -> Result<Vec<Fragment>> {
        Ok(Vec::new())
    }

    async fn held_for_edit(&self) -> Option<Id> {
        None
    }

    fn expired_client_cert(&self, _: &Node) -> Option<Problem> {
        None
    }

    async fn renew_client_cert(&self, _: &Node, _: &mut History) -> Result<Option<Node>> {
        Ok(None)
    }

    async fn changed_connection(&self, node: &Node, _: &mut History) -> Result<Option<Connection>> {
        let known = &node.inputs.cluster.as_ref().unwrap().connection;
        let ca = self.world().ca.clone();
        Ok((ca != known.ca).then(|| Connection { ca, ..known.clone() }))
    }

    fn with_connection(&self, node: &Node, connection: Connection) -> Result<Node> {
        let mut inputs = node.inputs.clone();
        inputs.cluster.as_mut().unwrap().connection = connection;
        Ok(node.with_inputs(inputs))
    }

    async fn renew_enrolment(&self, _: &Node) -> Result<Option<Node>> {
        Ok(None)
    }

    fn enrolment_due(&self, _: &Node) -> Option<Timestamp> {
        None
    }

    fn watched_paths(&self, _: &Node, _: &Desired) -> Vec<PathBuf> {
        Vec::new()
    }

    async fn assess(&self, _: &Node, _: &mut Health, _: Option<&mut History>) -> Result<()> {
        Ok(())
    }
}

impl RequestSteps for Process {
    async fn start_agent_upgrade(&self) -> Result<()> {
        self.effect("start agent upgrade".into(), |world| world.agent_upgrade_is_started = true)
            .await;
        Ok(())
    }

    async fn agent_upgrade_is_running(&self) -> Result<bool> {
        let world = self.world();
        Ok(world.agent_upgrade_is_started || world.previous_binary.is_some())
    }
}
