//! What a repair is given, and what it gives.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use jiff::Timestamp;
use model::cluster::Connection;
use model::components::Desired;
use model::config::Config;
use model::health::Health;
use model::repair::History;
use model::resource::Id;
use model::runtime::fragments::Fragment;
use model::{Problem, Result};
use serde::{Deserialize, Serialize};

use crate::ops::join::JoinSteps;
use crate::ops::platform::Node;
use crate::ops::request::RequestSteps;
use crate::ops::uninstall::UninstallSteps;
use crate::state::NodeSnapshot;

/// A repair finishes any other verb that was cut off, so it needs their steps too.
pub trait RepairSteps: JoinSteps + RequestSteps + UninstallSteps {
    /// Discovers anew all that does not come from the machine itself.
    async fn rediscover(&self, node: &Node<Self>, config: &Config) -> Result<Node<Self>>;

    /// Gives a kubelet that has only just started its time to register.
    async fn await_registration(&self, node: Node<Self>) -> Result<Node<Self>>;

    /// Stops a machine that turns out to be a copy of the node's disk, and then fails.
    async fn stop_if_copy(&self, node: &Node<Self>) -> Result<()>;

    /// Asks the hub and AWS whether the node has been removed, where there is cause to, and records a
    /// removal. Fails with the reason why a missing Node must not be registered yet.
    async fn check_removal(&self, node: &Node<Self>) -> Result<()>;

    /// Asks AWS whether a deregistration is why a join has failed, and records it.
    async fn check_deregistration(&self) -> Result<()>;

    /// Stops and disables kubelet, and stops the pods. Their volumes stay.
    async fn keep_out(&self) -> Result<()>;

    /// The containerd settings that may be taken up unasked, as the disk has them now.
    fn containerd_fragments(&self, node: &Node<Self>) -> Result<Vec<Fragment>>;

    /// What stays as it is until a pending edit is applied.
    async fn held_for_edit(&self) -> Option<Id>;

    /// For a node that has joined with a token, and cannot authenticate any more.
    fn expired_client_cert(&self, node: &Node<Self>) -> Option<Problem>;

    /// Gives the node with a new client certificate, if one was due.
    async fn renew_client_cert(
        &self,
        node: &Node<Self>,
        history: &mut History,
    ) -> Result<Option<Node<Self>>>;

    /// The cluster's CA and addresses as they are now, where those have changed.
    async fn changed_connection(
        &self,
        node: &Node<Self>,
        history: &mut History,
    ) -> Result<Option<Connection>>;

    fn with_connection(&self, node: &Node<Self>, connection: Connection) -> Result<Node<Self>>;

    /// Gives the node with a new enrolment in the overlay, if one was due.
    async fn renew_enrolment(&self, node: &Node<Self>) -> Result<Option<Node<Self>>>;

    /// When the enrolment is next to be renewed.
    fn enrolment_due(&self, node: &Node<Self>) -> Option<Timestamp>;

    /// The paths whose change calls for a reconcile.
    fn watched_paths(&self, node: &Node<Self>, desired: &Desired) -> Vec<PathBuf>;

    /// Adds all that is wrong with the node beyond its drift. With a `history`, the caller holds the
    /// converge lock, and the cluster is told.
    async fn assess(
        &self,
        node: &Node<Self>,
        health: &mut Health,
        history: Option<&mut History>,
    ) -> Result<()>;
}

pub enum Caller {
    /// Changes nothing, and takes no lock.
    ReadOnly,
    /// Is held back by no mode, pause or backoff.
    Operator,
    /// Brings the Node that it watches, if it has that, so that a reconcile needs no call.
    Daemon(Option<Box<NodeSnapshot>>),
}

impl Caller {
    /// How it names itself in a lock, if it takes any.
    pub(super) fn holder(&self) -> Option<&'static str> {
        match self {
            Self::ReadOnly => None,
            Self::Operator => Some("nodegraft repair"),
            Self::Daemon(_) => Some("nodegraft.service"),
        }
    }

    pub(super) fn is_daemon(&self) -> bool {
        matches!(self, Self::Daemon(_))
    }
}

/// The outcome, with what the daemon needs for the time until its next reconcile.
#[derive(Default, Serialize, Deserialize)]
pub struct RepairReport {
    pub health: Health,
    pub watched: Vec<PathBuf>,
    /// Known once the configuration has been read.
    pub metrics: Option<Metrics>,
    pub totals: BTreeMap<String, u64>,
    /// When a renewal calls for the next reconcile, at the latest.
    pub due: Option<Timestamp>,
    /// The daemon's own files have changed.
    pub restart: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Metrics {
    pub listen: Option<SocketAddr>,
}
