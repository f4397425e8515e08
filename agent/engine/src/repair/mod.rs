//! `status`, `repair` and the service's rounds: go on with what was cut off, then converge again.

pub(crate) mod disk_copy;
pub(crate) mod edit;
mod findings;
mod mend;
pub mod notes;
mod rediscover;
pub(crate) mod removal;
mod steps;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cluster::Readiness;
use host::lock::Lock;
use identity::Intent;
use jiff::Timestamp;
use model::health::{Health, State};
use model::ledger::Ledger;
use model::nvidia::inventory;
use model::rollout::REQUEST;
use model::upgrade::Phase;
use model::{Result, paths};
use serde::{Deserialize, Serialize};

pub use self::findings::overlay;
use self::steps::Pass;
use crate::admission::NodeSnapshot;
use crate::session::{self, Options, Session};
use crate::{book, gpus, join, recall, saved_config, taints, uninstall, upgrade};

pub enum Caller {
    /// Changes nothing, and takes no lock.
    Onlooker,
    /// Is held back by no mode, pause or backoff.
    Operator,
    /// Brings the Node that it watches, so that a pass needs no call.
    Service(Box<NodeSnapshot>),
}

/// The outcome, with what the service needs for the time until its next round.
#[derive(Default, Serialize, Deserialize)]
pub struct Round {
    pub health: Health,
    pub watched: Vec<PathBuf>,
    /// Known once the configuration has been read.
    pub metrics: Option<Metrics>,
    pub totals: BTreeMap<String, u64>,
    /// When a renewal calls for the next round, at the latest.
    pub due: Option<Timestamp>,
    /// The service's own files have changed.
    pub restart: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Metrics {
    pub listen: Option<SocketAddr>,
}

/// Whatever goes wrong ends up among the problems.
pub async fn run(caller: Caller, options: &Options) -> Round {
    let mut round = Round::default();
    let went_on = match caller {
        Caller::Onlooker => Ok(()),
        Caller::Operator => go_on(&caller, options).await,
        Caller::Service(_) => tokio::select! {
            went_on = go_on(&caller, options) => went_on,
            never = Box::pin(look_after_a_drain(options)) => never,
        },
    };
    let outcome = look_after(&caller, is_at_rest, options, &mut round).await;
    let (health, in_service) = (&mut round.health, options.in_service);
    let errors = match health.state {
        State::Joined | State::Upgrading => vec![went_on.err(), outcome.err()],
        _ => vec![went_on.err().or(outcome.err())],
    };
    health.problems.extend(errors.into_iter().flatten());
    if !in_service && health.state == State::Upgrading && health.problems.is_empty() {
        let closing = book::peek().ok().filter(|ledger| !is_draining(ledger));
        health
            .problems
            .extend(closing.and_then(|one| one.operation).as_ref().map(session::unfinished));
    }
    round.health = round.health.judged();
    round.watched.extend([paths::CONFIG, notes::PAUSE, inventory::PATH].map(PathBuf::from));
    if in_service
        && book::peek().is_ok_and(|ledger| {
            is_at_rest(&ledger) && ledger.restarts_owed.contains(paths::AGENT_UNIT)
        })
    {
        let paid =
            book::amend(|ledger| round.restart = ledger.restarts_owed.remove(paths::AGENT_UNIT))
                .await;
        round.restart &= paid.is_ok();
    }
    round
}

/// While an upgrade only waits for its drain or for the API server, the node is still looked after.
fn is_at_rest(ledger: &Ledger) -> bool {
    State::of(ledger) == State::Joined
        || is_draining(ledger)
        || ledger.upgrade().is_some_and(|one| matches!(one.phase, Phase::Closing { .. }))
}

fn is_draining(ledger: &Ledger) -> bool {
    ledger.upgrade().is_some_and(|one| one.phase == Phase::Draining)
}

/// A drain by the service itself holds up its round, and cannot end while kubelet or containerd is down.
async fn look_after_a_drain(options: &Options) -> Result<()> {
    loop {
        tokio::time::sleep(Duration::from_secs(30)).await;
        look_after_meanwhile(is_draining, options).await;
    }
}

async fn look_after_meanwhile(when: fn(&Ledger) -> bool, options: &Options) {
    let caller = match options.in_service {
        true => Caller::Service(Box::new(Ok(None))),
        false => Caller::Operator,
    };
    if let Err(problem) = look_after(&caller, when, options, &mut Round::default()).await {
        tracing::debug!("{}", problem.one_line());
    }
}

/// An upgrade that has switched and cannot see the API server may need a new authority, address or
/// certificate first. The caller holds the driver lock, so the side that it has switched to stands.
async fn finish_upgrade(options: &Options) -> Result<()> {
    let outcome = upgrade::finish(options).await.map(drop);
    if outcome.is_err() {
        let is_stalled = |ledger: &Ledger| ledger.upgrade().is_some() && !is_at_rest(ledger);
        Box::pin(look_after_meanwhile(is_stalled, options)).await;
    }
    outcome
}

/// Takes up a goal that nobody else is driving toward.
async fn go_on(caller: &Caller, options: &Options) -> Result<()> {
    let asked = matches!(caller, Caller::Service(sight)
        if matches!(&**sight, Ok(Some(node)) if node.annotations.contains_key(REQUEST)));
    let is_due = |state| match state {
        State::Absent | State::Installed => options.in_service && Path::new(paths::CONFIG).exists(),
        State::Joined => asked,
        State::Joining | State::Upgrading | State::Removing => true,
    };
    let state = || book::peek().map(|ledger| State::of(&ledger));
    if !is_due(state()?) {
        return Ok(());
    }
    let holder = if options.in_service { "nodegraft.service" } else { "nodegraft repair" };
    let Some(_driver) = Lock::if_free(Path::new(paths::DRIVER_LOCK), holder)? else {
        return Ok(());
    };
    match state()? {
        state if !is_due(state) => Ok(()),
        State::Joined => upgrade::answer_request(options).await,
        State::Upgrading => finish_upgrade(options).await,
        State::Removing => uninstall::finish(options).await.map(drop),
        State::Absent | State::Installed | State::Joining => finish_join(options).await,
    }
}

/// kubelet may have registered before the join was cut off, so the node may have been removed.
async fn finish_join(options: &Options) -> Result<()> {
    removal::keep_out_if_retired().await?;
    let config = saved_config::from_file()?.ok_or_else(recall::not_joined)?;
    let joined = join::drive(config, Intent::Unstated, options).await;
    if joined.is_err() {
        removal::note_deregistration().await?;
        removal::keep_out_if_retired().await?;
    }
    joined.map(drop)
}

async fn look_after(
    caller: &Caller,
    when: fn(&Ledger) -> bool,
    options: &Options,
    round: &mut Round,
) -> Result<()> {
    let mut note_state = |ledger: &Ledger| {
        round.health = Health::of(ledger);
        match &ledger.operation {
            _ if when(ledger) => Ok(()),
            Some(operation) => Err(session::unfinished(operation)),
            None => Err(notes::retirement().unwrap_or_else(recall::not_joined)),
        }
    };
    note_state(&book::peek()?)?;
    let (holder, sight) = match caller {
        Caller::Onlooker => (None, None),
        Caller::Operator => (Some("nodegraft repair"), None),
        Caller::Service(sight) => (Some("nodegraft.service"), Some(NodeSnapshot::clone(sight))),
    };
    let mut session = Session::recall(holder, sight, options).await?;
    session.machine.book.read(note_state)?;
    if holder.is_some() {
        disk_copy::give_way_to_original(session.machine.membership()?).await?;
    }

    let mut history = notes::history();
    if matches!(caller, Caller::Operator) {
        history.start_over();
        session.await_registration().await?;
    }
    let mut pass =
        Pass { session: &mut session, history: &mut history, round, caller, may_register: true };
    if let Err(problem) = pass.run().await {
        round.health.problems.push(problem);
    }

    gpus::report(&session, &mut round.health).await;
    // Whatever else is wrong follows from that.
    let retired = notes::retirement();
    if let Some(retired) = &retired {
        round.health.problems = vec![retired.clone()];
        round.health.drift.clear();
    }

    let (health, membership) = (&mut round.health, session.machine.membership()?);
    let pending_taints = match holder {
        Some(_) => taints::note(&membership.sight)?,
        None => taints::pending(&membership.sight),
    };
    health.drift.extend(pending_taints.drift(&membership.identity.profile().node_name));
    let certificate = findings::certificate(membership);
    health.warnings.extend(certificate.clone());
    health.warnings.extend(session.machine.book.read(|ledger| ledger.failed_upgrade.clone()));
    health.credentials_until = membership.identity.credentials_until();
    health.node = membership.sight.as_ref().ok().map(|node| match node {
        Some(node) if node.readiness == Readiness::Ready => "Ready".into(),
        Some(_) => "NotReady".into(),
        None => "Missing".into(),
    });
    if holder.is_some() {
        findings::queue_events(&mut history, health, certificate.as_ref());
        findings::mark_overlay(membership, !session.config()?.hubs.is_empty()).await;
        findings::announce(membership, health, &mut history).await;
        notes::keep(&history)?;
        crate::prune::after_pass(&session.machine, health);
    }
    if !options.in_service && retired.is_none() {
        findings::seen_from_outside(membership, health);
    }
    round.totals = history.totals;
    Ok(())
}
