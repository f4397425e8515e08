//! What is wrong with a node beyond its drift, and telling the cluster of it.

use cluster::Readiness;
use host::detect;
use host::units::Unit;
use jiff::{SignedDuration, Timestamp};
use model::health::{self, Event, Health};
use model::recipes::overlay::ANNOTATION;
use model::repair::History;
use model::{Problem, Result, paths};
use overlay::control::Status;
use tokio::time::timeout;

use crate::admission::ClusterAccess;
use crate::recall::GLANCE;
use crate::{enrolment, ready};

/// An unchanged condition is confirmed this often, which shows that the service is alive.
const HEARTBEAT: SignedDuration = SignedDuration::from_mins(10);
const REMINDER: SignedDuration = SignedDuration::from_hours(24);

/// `None` unless its service runs: asking would start one that someone has stopped.
pub async fn overlay() -> Option<Status> {
    let sign = host::watch::sign_of_unit(paths::OVERLAY_UNIT);
    let running = sign.is_symlink() || Unit::look_up(paths::OVERLAY_UNIT).await.ok()?.is_running();
    if running { ready::overlay_status().await.ok() } else { None }
}

/// The overlay's word only prompts an enrolment, which then asks the hub for itself.
pub fn enrolment_is_due(name: &str, overlay: Option<&Status>) -> bool {
    let hubs = overlay.map_or(&[][..], |status| &status.hubs);
    let disputed = hubs.iter().any(|hub| hub.rejected || hub.outdated)
        && !hubs.iter().any(|hub| hub.connected && !hub.outdated);
    disputed || enrolment::renewal(name).is_none_or(|due| due <= Timestamp::now())
}

/// A hub that has not been tried yet is no complaint.
pub fn hubs(overlay: &Status) -> Result<()> {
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

pub fn certificate(membership: &ClusterAccess) -> Option<Problem> {
    let (path, until) = membership.identity.certificate()?;
    health::expiring(path, until, Timestamp::now())
}

/// What a person is told, and the cluster either knows already or cannot be told.
pub fn seen_from_outside(membership: &ClusterAccess, health: &mut Health) {
    const FIX: &str = "`nodegraft debug` finds out why.";
    if let Some(until) = health.credentials_until.filter(|&until| until < Timestamp::now()) {
        let cause = format!("they ended at {until}, and have not been renewed");
        health.problems.push(Problem::new("the AWS credentials have expired", cause, FIX));
    }
    let problem = match &membership.sight {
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
pub fn queue_events(history: &mut History, health: &Health, certificate: Option<&Problem>) {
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
pub async fn mark_overlay(membership: &ClusterAccess, has_overlay: bool) {
    let Some(node) = membership.node() else { return };
    if node.annotations.contains_key(ANNOTATION) == has_overlay {
        return;
    }
    let mark = [(ANNOTATION, has_overlay.then(|| "true".to_owned()))];
    if let Ok(Err(problem)) = timeout(GLANCE, membership.api.annotate(&mark)).await {
        tracing::debug!("{}", problem.one_line());
    }
}

/// What cannot be sent now stays in the history for the next pass.
pub async fn announce(membership: &ClusterAccess, health: &Health, history: &mut History) {
    let Some(node) = membership.node() else { return };
    let (api, condition) = (&membership.api, health.condition());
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
    if let Ok(Err(problem)) = timeout(2 * GLANCE, send).await {
        tracing::debug!("{}", problem.one_line());
    }
}
