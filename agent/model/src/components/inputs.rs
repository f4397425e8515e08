//! What a component takes and returns.

use std::net::IpAddr;

use crate::cluster::Cluster;
use crate::config::Config;
use crate::facts::Facts;
use crate::firewall::Inherited;
use crate::ledger::Goal;
use crate::profile::Profile;
use crate::release::Release;
use crate::resource::{Resource, Tunnel};
use crate::runtime::Runtime;
use crate::skips::Skip;
use crate::{Problem, Result, checks};

pub(super) type Built = Result<Vec<Resource>, Stop>;

/// All that components may look at. Each `None` is the output of a step that has not finished.
#[derive(Debug, Clone)]
pub struct Inputs {
    pub goal: Goal,
    pub facts: Facts,
    pub config: Option<Config>,
    pub profile: Option<Profile>,
    pub cluster: Option<Cluster>,
    pub release: Option<Release>,
    pub runtime: Option<Runtime>,
    pub overlay: Option<OverlayAssignment>,
    /// No join has succeeded on this machine yet.
    pub first_join: bool,
    /// The facts hold all of containerd's drop-ins, as they do after `init`.
    pub reads_drop_ins: bool,
    /// The earlier choice of node IP, for a repair while the machine's link is down.
    pub last_node_ip: Option<Option<IpAddr>>,
    pub inherited: Inherited,
}

/// What the hub has assigned to the node.
#[derive(Debug, Clone)]
pub struct OverlayAssignment {
    pub tunnel: Tunnel,
    /// The input of the overlay's service.
    pub enrolment: crate::Secret,
}

pub(super) enum Stop {
    Waiting(&'static str),
    Contested(Problem),
    Refused(Problem),
}

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Self::Refused(problem)
    }
}

impl Inputs {
    /// On a routed network. A lost link or default route is no reason to choose again.
    pub fn node_ip(&self, config: &Config, cluster: &Cluster) -> Result<Option<IpAddr>> {
        if self.facts.default_address.is_none() && self.last_node_ip == Some(None) {
            return Ok(None);
        }
        match checks::node_address(&self.facts, &config.kubelet, &cluster.connection) {
            Ok(address) => Ok(address),
            Err(_) if config.skips.contains(&Skip::NodeIp) => Ok(None),
            Err(refusal) => self.last_node_ip.ok_or(refusal),
        }
    }

    /// For what the earlier binary could not undo after a rollback.
    pub(super) fn wait_for_confirmed_agent(&self) -> Result<(), Stop> {
        if self.facts.agent_is_unconfirmed && !self.first_join {
            return Err(Stop::Waiting("the end of `upgrade --agent`"));
        }
        Ok(())
    }

    pub(super) fn config(&self) -> Result<&Config, Stop> {
        self.config.as_ref().ok_or(Stop::Waiting("a configuration"))
    }

    pub(super) fn profile(&self) -> Result<&Profile, Stop> {
        self.profile.as_ref().ok_or(Stop::Waiting("the node's identity"))
    }

    pub(super) fn cluster(&self) -> Result<&Cluster, Stop> {
        self.cluster.as_ref().ok_or(Stop::Waiting("the cluster's details"))
    }

    pub(super) fn release(&self) -> Result<&Release, Stop> {
        self.release.as_ref().ok_or(Stop::Waiting("the cluster's version"))
    }

    /// `None` on a routed network.
    pub(super) fn overlay(&self) -> Result<Option<&OverlayAssignment>, Stop> {
        if self.config()?.hubs.is_empty() {
            return Ok(None);
        }
        self.overlay.as_ref().map(Some).ok_or(Stop::Waiting("enrolment at the hub"))
    }

    pub(super) fn runtime(&self) -> Result<&Runtime, Stop> {
        self.runtime.as_ref().ok_or(Stop::Waiting("the choice of containerd"))
    }
}
