//! Gives a session its inputs from what is saved, so that it needs no network.

use std::sync::Arc;
use std::time::Duration;

use cluster::NodeClient;
use host::detect;
use host::units::Unit;
use identity::Identity;
use identity::certificate::ClientCert;
use model::cluster::Connection;
use model::config::Config;
use model::ledger::{Goal, Ledger};
use model::resource::Id;
use model::upgrade::Pins;
use model::{ErrorKind, Problem, Result, paths};

use crate::admission::{self, ClusterAccess, NodeSnapshot};
use crate::book::{self, Book};
use crate::observe::REGISTRATION;
use crate::session::{Options, Session};
use crate::{activation, enrolment, saved_config};

/// How long work that does not need the API server waits for it.
pub const GLANCE: Duration = Duration::from_secs(3);

pub fn not_joined() -> Problem {
    Problem::new(
        "this machine is not a node yet",
        "it has not joined a cluster, or its join has not finished",
        "Run `nodegraft init -c SOURCE`.",
    )
    .with_kind(ErrorKind::NotJoined)
}

fn pins(ledger: &Ledger) -> Option<Pins> {
    let accepted = ledger.last_known_good.clone()?;
    Some(Pins {
        release: ledger.release.clone()?,
        runtime: ledger.runtime.clone()?,
        cluster: ledger.cluster.clone()?,
        config: accepted.config,
        flags: accepted.flags,
        containerd_fragments: accepted.containerd_fragments,
    })
}

fn member(ledger: &Ledger) -> Result<(Arc<Identity>, NodeClient)> {
    let (profile, cluster) =
        ledger.profile.clone().zip(ledger.cluster.as_ref()).ok_or_else(not_joined)?;
    let identity = Arc::new(Identity::of(profile)?);
    admission::api(&identity, &cluster.connection, None).map(|api| (identity, api))
}

/// The cluster that the machine has joined, or has begun to.
pub fn saved_api() -> Result<NodeClient> {
    Ok(member(&book::peek()?)?.1)
}

pub fn saved_connection() -> Option<Connection> {
    Some(book::peek().ok()?.cluster?.connection)
}

pub async fn glance(api: &NodeClient) -> NodeSnapshot {
    tokio::time::timeout(GLANCE, api.node()).await.unwrap_or_else(|_| {
        Err(Problem::new(
            "the API server does not answer",
            format!("the Node did not come in {} s", GLANCE.as_secs()),
            "`nodegraft debug` finds out why.",
        ))
    })
}

impl Session {
    /// The inputs are the last that worked. Without a `sight`, the API server is asked briefly.
    pub async fn recall(
        holder: Option<&str>,
        sight: Option<NodeSnapshot>,
        options: &Options,
    ) -> Result<Self> {
        let lock = Self::lock(holder).await?;
        let book = Book::on_this_machine()?;
        if lock.is_some() && book.read(Ledger::has_joined) {
            activation::erase_spent_code(&book).await;
        }
        let ledger = book.read(Ledger::clone);
        let (pins, (identity, api)) = (pins(&ledger).ok_or_else(not_joined)?, member(&ledger)?);
        let look = async {
            match sight {
                // That the Node is gone leads to a restart, so it is not taken on hearsay.
                None | Some(Ok(None)) => glance(&api).await,
                Some(sight) => sight,
            }
        };
        let agent = ledger.entries.get(&Id::file(paths::AGENT)).and_then(|one| one.digest.clone());
        let (facts, sight) = tokio::join!(detect::facts(agent), look);
        let mut session = Self::assemble(Goal::Joined, facts?, book, lock, options)?;
        session.spares_config = true;
        session.pin(&pins)?;
        let hubs = session.inputs.config.iter().flat_map(|config| config.hubs.clone());
        session.inputs.overlay = enrolment::recall(hubs.collect(), &identity.profile().node_name);
        session.inputs.profile = ledger.profile;
        session.inputs.last_node_ip = ledger.last_known_good.map(|accepted| accepted.node_ip);
        let name = Some(&identity.profile().node_name).filter(|_| !identity.uses_iam());
        let pair = name.and_then(|name| ClientCert::latest(name)).map(|(pair, _)| pair);
        session.machine.membership =
            Some(ClusterAccess { identity, api, cluster: pins.cluster, sight, pair });
        Ok(session)
    }

    /// A kubelet that has only just started is not restarted for a missing Node. This waits until
    /// it has registered, or has had its time.
    pub async fn await_registration(&mut self) -> Result<()> {
        let member = self.machine.membership.as_mut();
        let Some(member) = member.filter(|one| matches!(one.sight, Ok(None))) else {
            return Ok(());
        };
        let age = Unit::look_up(paths::KUBELET_UNIT).await?.running_for();
        let registered = member.api.watch(|news| news.is_ok());
        if let Ok(node) = tokio::time::timeout(REGISTRATION.saturating_sub(age), registered).await {
            member.sight = Ok(Some(node));
        }
        Ok(())
    }

    pub fn pin(&mut self, pins: &Pins) -> Result<()> {
        let (inputs, pins) = (&mut self.inputs, pins.clone());
        inputs.config =
            Some(saved_config::parse(pins.config.expose().as_bytes(), pins.flags.as_ref())?);
        inputs.facts.containerd_fragments = pins.containerd_fragments;
        (inputs.release, inputs.runtime) = (Some(pins.release), Some(pins.runtime));
        // The authority and the addresses may have changed since an upgrade took its pins.
        let now = self.machine.book.read(|ledger| ledger.cluster.clone());
        let mut cluster = pins.cluster;
        if let Some(now) = now.filter(|now| now.connection.endpoint == cluster.connection.endpoint)
        {
            (cluster.connection.ca, cluster.connection.tunnelled) =
                (now.connection.ca, now.connection.tunnelled);
        }
        inputs.cluster = Some(cluster);
        Ok(())
    }

    pub fn pins(&self) -> Result<Pins> {
        self.machine.book.read(pins).ok_or_else(not_joined)
    }

    pub fn config(&self) -> Result<&Config> {
        self.inputs.config.as_ref().ok_or_else(not_joined)
    }
}
