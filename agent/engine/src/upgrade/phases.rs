//! Takes a saved upgrade from whatever phase it is in to its end. Each phase may be repeated.

use std::collections::BTreeSet;
use std::time::Duration;

use cluster::NodeClient;
use host::{kernel, units};
use jiff::Timestamp;
use model::health::Event;
use model::ledger::Operation;
use model::resource::{Id, Kind, Resource};
use model::rollout::{PROGRESS, Progress, REQUEST};
use model::upgrade::{Phase, Pins, Upgrade};
use model::{Problem, Result, Version, paths, recipes};
use tokio::time::timeout;

use super::Upgraded;
use crate::ready::{self, Awaited};
use crate::session::{Options, Session};
use crate::{book, drain, recall};

/// How long the services must go on running once the Node is Ready.
const STEADY: Duration = Duration::from_secs(3);

pub(super) async fn save(upgrade: &Upgrade) -> Result<()> {
    book::amend(|ledger| ledger.operation = Some(Operation::Upgrading(upgrade.clone().into())))
        .await
}

/// The caller holds the driver lock.
pub async fn finish(options: &Options) -> Result<Upgraded> {
    let (ledger, api) = (book::peek()?, recall::saved_api()?);
    let mut upgrade = ledger.upgrade().cloned().ok_or_else(recall::not_joined)?;
    let (from, to) = (upgrade.from.release.version, upgrade.to.release.version);
    let remote = upgrade.remote;
    let tell = async |phase: &str, message: &str| {
        if remote {
            let progress = [(PROGRESS, Some(Progress::annotation(phase, message)))];
            let _ = timeout(recall::GLANCE, api.annotate(&progress)).await;
        }
    };
    let mut phase = upgrade.phase.clone();
    let (failure, usable) = loop {
        phase = match phase {
            Phase::Draining => {
                tell("draining", "").await;
                let saved = upgrade.clone();
                let keep = async |drain| save(&Upgrade { drain, ..saved.clone() }).await;
                let report = async |obstacle: &str| tell("draining", obstacle).await;
                match drain::run(&api, &mut upgrade.drain, keep, report).await {
                    Ok(()) => Phase::Switching,
                    Err(problem) => {
                        let failure = problem.during(format!(
                            "the upgrade to {to} has stopped, with the node still at {from}"
                        ));
                        Phase::Closing { failure: Some(failure), usable: true }
                    }
                }
            }
            Phase::Switching => {
                tell("switching", "").await;
                tracing::info!("switching to Kubernetes {to}");
                match switch(&upgrade, &upgrade.to, options).await {
                    Ok(()) => Phase::Closing { failure: None, usable: true },
                    Err(Setback::Unseen(problem)) => return Err(problem),
                    Err(Setback::Failed(why)) => Phase::RollingBack { why },
                }
            }
            Phase::RollingBack { why } => {
                tell("rolling-back", &why.what).await;
                tracing::warn!("rolling back to Kubernetes {from}, because {}", why.what);
                let back = match switch(&upgrade, &upgrade.from, options).await {
                    Ok(()) => Ok(()),
                    Err(Setback::Unseen(problem)) => return Err(problem),
                    Err(Setback::Failed(problem)) => Err(problem),
                };
                Phase::Closing {
                    usable: back.is_ok(),
                    failure: Some(rolled_back(why, back, from, to)),
                }
            }
            Phase::Closing { failure, usable } => break (failure, usable),
        };
        save(&Upgrade { phase: phase.clone(), ..upgrade.clone() }).await?;
    };
    upgrade.drain.cordon &= usable;
    close(&api, &upgrade, failure.as_ref()).await?;
    let name = ledger.profile.map(|profile| profile.node_name).unwrap_or_default();
    failure.map_or(Ok(Upgraded { name, from, to, changed: true }), Err)
}

enum Setback {
    Failed(Problem),
    /// kubelet runs, but the API server was away. That says nothing about the software, so the
    /// phase is tried again later.
    Unseen(Problem),
}

impl From<Problem> for Setback {
    fn from(problem: Problem) -> Self {
        Self::Failed(problem)
    }
}

/// The resources that differ between the two sides.
fn affected(session: &mut Session, upgrade: &Upgrade) -> Result<BTreeSet<Id>> {
    let mut desire = |pins| {
        session.pin(pins)?;
        // A side that cannot be planned must not keep the rollback from the other.
        Result::<_>::Ok(recipes::desire(&session.inputs).unwrap_or_default().resources)
    };
    let (from, to) = (desire(&upgrade.from)?, desire(&upgrade.to)?);
    let differing = from
        .iter()
        .chain(&to)
        .filter(|resource| !(from.contains(resource) && to.contains(resource)));
    Ok(differing.map(Resource::id).collect())
}

/// Gives the failure, if any, of a unit or an `affected` resource. Other drift that cannot be put
/// right is left to repair, since it is no better on the other side.
async fn apply(session: &Session, affected: &BTreeSet<Id>) -> Result<Option<Problem>> {
    let mut left_to_repair = BTreeSet::new();
    loop {
        let mut survey = session.survey().await?;
        survey.desired.hold_gpus();
        if kernel::check_swap_fits().is_err() {
            survey.desired.hold_swap();
        }
        survey.desired.held.extend(left_to_repair.iter().cloned());
        let outcome = session.carry_out(&session.changes(&survey)).await?;
        let counts =
            |id: &Id| id.kind == Kind::Unit || affected.contains(id) || left_to_repair.contains(id);
        if let Some((_, problem)) = outcome.failures.iter().find(|(id, _)| counts(id)) {
            return Ok(Some(problem.clone()));
        }
        if outcome.failures.is_empty() {
            return Ok(outcome.first_failure);
        }
        for (id, problem) in outcome.failures {
            tracing::warn!("going on in spite of drift: {}", problem.one_line());
            left_to_repair.insert(id);
        }
    }
}

async fn switch(upgrade: &Upgrade, pins: &Pins, options: &Options) -> Result<(), Setback> {
    let mut session = Session::recall(Some("nodegraft upgrade"), None, options).await?;
    session.spares_config = !upgrade.saves_config;
    let affected = affected(&mut session, upgrade)?;
    session.pin(pins)?;
    let failure = apply(&session, &affected).await?;
    // Whatever has failed, repair must go on from this side and not from the other.
    session.accept().await?;
    failure.map_or(Ok(()), Err)?;
    let membership = session.machine.membership()?;
    let (api, name) = (membership.api.clone(), membership.identity.profile().node_name.clone());
    let (machine_id, kubelet) =
        (session.inputs.facts.machine_id.clone(), session.config()?.kubelet.clone());
    let (outage, local) = (membership.sight.clone().err(), session.machine.local.clone());
    drop(session);

    let version = Some(pins.release.version);
    tracing::info!("waiting for the node {name} to be Ready at {}", pins.release.version);
    let healthy = async {
        let awaited = Awaited {
            api: &api,
            name: &name,
            machine_id: &machine_id,
            restarted: Some(&kubelet),
            version,
        };
        if let Err(problem) = awaited.wait(upgrade.ready_timeout).await {
            let runs = ready::kubelet_health(&local, &kubelet).await.is_ok();
            return Err(match recall::glance(&api).await.err().or(outage).filter(|_| runs) {
                Some(outage) => Setback::Unseen(
                    outage
                        .during(format!(
                            "cannot see whether the node is Ready at {}",
                            pins.release.version
                        ))
                        .fixed_by(
                            "The service goes on with the upgrade once the API server answers.",
                        ),
                ),
                None => problem.into(),
            });
        }
        let exit = timeout(STEADY, units::exit_of(paths::KUBELET_UNIT)).await;
        exit.map_or(Ok(()), |problem| Err(problem.into()))
    };
    tokio::select! {
        healthy = healthy => healthy,
        problem = units::exit_of(paths::CONTAINERD_UNIT) => Err(problem.into()),
    }
}

fn rolled_back(why: Problem, back: Result<()>, from: Version, to: Version) -> Problem {
    let cause = format!("{}: {}", why.what, why.cause);
    match back {
        Ok(()) => Problem::new(
            format!("the upgrade to {to} failed, and was rolled back to {from}"),
            cause,
            "The node works as before. See `journalctl -u kubelet -u containerd`, remove the cause, and upgrade again.",
        ),
        Err(second) => Problem::new(
            format!(
                "the upgrade to {to} failed, and the node is not healthy back at {from} either"
            ),
            format!("{cause}\nAfter the rollback, {}: {}", second.what, second.cause),
            "Run `nodegraft debug`. The node stays cordoned until you run `kubectl uncordon`.",
        ),
    }
}

pub(super) fn event(outcome: Result<&str, &Problem>) -> Event {
    match outcome {
        Ok(message) => Event::new(Timestamp::now(), false, "Upgraded", message),
        Err(problem) => Event::new(Timestamp::now(), true, "UpgradeFailed", &problem.one_line()),
    }
}

async fn close(api: &NodeClient, upgrade: &Upgrade, failure: Option<&Problem>) -> Result<()> {
    let done = format!(
        "Upgraded from {} to {}.",
        upgrade.from.release.version, upgrade.to.release.version
    );
    let event = event(failure.map_or(Ok(&done), Err));
    let tell = async {
        if upgrade.drain.has_cordoned() {
            api.cordon(false).await?;
            tracing::info!("uncordoned the node");
        }
        if upgrade.remote {
            let progress = Progress::annotation(
                if event.warning { "failed" } else { "upgraded" },
                &event.message,
            );
            api.annotate(&[(REQUEST, None), (PROGRESS, Some(progress))]).await?;
        }
        Result::<()>::Ok(())
    };
    tell.await.map_err(|problem| {
        let outcome = failure.map_or(done.clone(), Problem::one_line);
        problem
            .during("cannot reopen the node after its upgrade")
            .fixed_by(format!("The service does so once it can. {outcome}"))
    })?;
    let _ = timeout(recall::GLANCE, api.post(&event)).await;
    book::amend(|ledger| {
        (ledger.operation, ledger.failed_upgrade) = (None, failure.cloned());
        // After a failure the downloads stay, for the next try.
        if failure.is_none() {
            crate::prune::after_upgrade(ledger);
        }
    })
    .await
}
