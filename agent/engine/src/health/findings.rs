//! What is wrong with a node beyond its drift, and telling the cluster of it.

use cluster::Readiness;
use host::detect;
use jiff::{SignedDuration, Timestamp};
use model::components::overlay::ANNOTATION;
use model::health::{self, Event, Health};
use model::repair::History;
use model::{Problem, Result};
use overlay::control::Status;
use tokio::time::timeout;

use super::gpus;
use crate::discover::Discovered;
use crate::resources::{HostContext, probe};
use crate::state::{API_TIMEOUT, ClusterAccess, StateDir};

/// An unchanged condition is confirmed this often, which shows that the service is alive.
const HEARTBEAT: SignedDuration = SignedDuration::from_mins(10);
const REMINDER: SignedDuration = SignedDuration::from_hours(24);

/// Adds all that is wrong with the node beyond its drift. With a `history`, the caller holds the
/// converge lock, and the cluster is told.
pub async fn assess(
    node: &Discovered<HostContext>,
    health: &mut Health,
    history: Option<&mut History>,
) -> Result<()> {
    let state = StateDir::system();
    let access = node.backend.access()?;
    if node.inputs.overlay.is_some()
        && let Some(overlay) = probe::running_overlay().await
    {
        health.problems.extend(hubs(&overlay).err());
    }
    gpus::report(node, health).await;
    // Whatever else is wrong follows from that.
    let retired = state.retirement();
    if let Some(retired) = &retired {
        health.problems = vec![retired.clone()];
        health.drift.clear();
    }
    let pending_taints = match history {
        Some(_) => state.record_seen_taints(&access.snapshot)?,
        None => state.pending_taints(&access.snapshot),
    };
    health.drift.extend(pending_taints.drift(access.node_name()));
    let certificate = certificate(access);
    health.warnings.extend(certificate.clone());
    health.warnings.extend(node.backend.ledger.read(|ledger| ledger.failed_upgrade.clone()));
    health.credentials_until = access.identity.credentials_until();
    health.node = access.snapshot.as_ref().ok().map(|node| match node {
        Some(node) if node.readiness == Readiness::Ready => "Ready".into(),
        Some(_) => "NotReady".into(),
        None => "Missing".into(),
    });
    if let Some(history) = history {
        queue_events(history, health, certificate.as_ref());
        mark_overlay(access, !node.config()?.hubs.is_empty()).await;
        announce(access, health, history).await;
    }
    if !node.backend.in_daemon && retired.is_none() {
        seen_from_outside(access, health);
    }
    Ok(())
}

/// A hub that has not been tried yet is no complaint.
fn hubs(overlay: &Status) -> Result<()> {
    let is_stranger = |name: &&String| {
        overlay.hubs.iter().all(|hub| hub.connected)
            && !overlay.peers.iter().any(|peer| peer.name == **name)
    };
    if let Some(gateway) = overlay.gateway.as_ref().filter(is_stranger) {
        return Err(Problem::new(
            "the VPC cannot reach this node",
            format!("its routes lead to {gateway}, which the node does not dial"),
            "List every replica in spec.overlay.hub, each by a name of its own.",
        ));
    }
    let errors = overlay.hubs.iter().map(|hub| hub.error.clone().filter(|_| !hub.connected));
    errors.collect::<Option<Vec<_>>>().map_or(Ok(()), |errors| {
        Err(Problem::new(
            "the overlay has no hub",
            errors.join("; "),
            "Check that a hub runs and can be reached. Direct paths go on working meanwhile.",
        ))
    })
}

fn certificate(access: &ClusterAccess) -> Option<Problem> {
    let (path, until) = access.identity.certificate()?;
    health::expiring(path, until, Timestamp::now())
}

/// What a person is told, and the cluster either knows already or cannot be told.
fn seen_from_outside(access: &ClusterAccess, health: &mut Health) {
    const FIX: &str = "`nodegraft debug` finds out why.";
    if let Some(until) = health.credentials_until.filter(|&until| until < Timestamp::now()) {
        let cause = format!("they ended at {until}, and have not been renewed");
        health.problems.push(Problem::new("the AWS credentials have expired", cause, FIX));
    }
    let problem = match &access.snapshot {
        Err(problem) => problem.clone().during("cannot ask the cluster about this node"),
        // What was seen before a repair says nothing of the node after it.
        _ if !health.repaired.is_empty() => return,
        Ok(None) => Problem::new(
            "the cluster has no Node for this machine",
            "kubelet has not registered it",
            FIX,
        ),
        Ok(Some(node)) => match &node.readiness {
            Readiness::Ready => return,
            Readiness::LacksNetwork if !detect::has_cni_config() => {
                let fix = "Install a CNI, such as Cilium.";
                return health.warnings.push(Problem::new(
                    "the node is not Ready",
                    "it has no pod network",
                    fix,
                ));
            }
            Readiness::LacksNetwork => {
                Problem::new("the node is not Ready", "its pod network does not work", FIX)
            }
            Readiness::NotReady(why) => Problem::new("the node is not Ready", why, FIX),
        },
    };
    health.problems.push(problem);
}

/// Turns the pass into Events. A standing complaint makes one a day.
fn queue_events(history: &mut History, health: &Health, certificate: Option<&Problem>) {
    for step in &health.repaired {
        history.queue(Event::new(Timestamp::now(), false, "Repaired", &step.to_string()));
    }
    let problems = health.problems.iter().map(|problem| ("NeedsAttention", problem));
    let standing: Vec<_> =
        problems.chain(certificate.map(|one| ("CertificateExpiring", one))).collect();
    history.announced.retain(|what, at| {
        Timestamp::now() < *at + REMINDER && standing.iter().any(|(_, one)| one.what == *what)
    });
    for (reason, problem) in standing {
        if !history.announced.contains_key(&problem.what) {
            history.announced.insert(problem.what.clone(), Timestamp::now());
            history.queue(Event::new(Timestamp::now(), true, reason, &problem.one_line()));
        }
    }
}

/// Tells `remove --node` and the hubs of the node's membership, even when the hub's records are lost.
async fn mark_overlay(access: &ClusterAccess, has_overlay: bool) {
    let Some(node) = access.node() else { return };
    if node.annotations.contains_key(ANNOTATION) == has_overlay {
        return;
    }
    let mark = [(ANNOTATION, has_overlay.then(|| "true".to_owned()))];
    if let Ok(Err(problem)) = timeout(API_TIMEOUT, access.api.annotate(&mark)).await {
        tracing::debug!("{}", problem.one_line());
    }
}

/// What cannot be sent now stays in the history for the next pass.
async fn announce(access: &ClusterAccess, health: &Health, history: &mut History) {
    let Some(node) = access.node() else { return };
    let (api, condition) = (&access.api, health.condition());
    let send = async {
        let told = node.condition.as_ref();
        if !told.is_some_and(|(told, at)| *told == condition && Timestamp::now() < *at + HEARTBEAT)
        {
            api.set_condition(
                &condition,
                told.is_none_or(|(told, _)| told.status != condition.status),
            )
            .await?;
        }
        while let Some(event) = history.unsent.first() {
            api.post(event).await?;
            history.unsent.remove(0);
        }
        Result::<()>::Ok(())
    };
    if let Ok(Err(problem)) = timeout(2 * API_TIMEOUT, send).await {
        tracing::debug!("{}", problem.one_line());
    }
}
