//! When the service runs a round, and the process that runs one.

use std::cell::RefCell;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cluster::Node;
use engine::discover::api_route;
use engine::ops::repair::{self, Caller, RepairReport as Round};
use engine::state::{NodeSnapshot, RemovedBy, StateDir};
use host::watch::Watcher;
use jiff::Timestamp;
use model::health::{NO_COMPLAINT, RETIRED, ROUND_FAILED, State};
use model::rollout::REQUEST;
use model::{ErrorKind, Problem, Result};
use sd_notify::NotifyState;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{LONGEST_PAUSE, Retries, notify};
use crate::failure::Failure;
use crate::{commands, output};

/// Changes come in bursts, and an editor may take a moment to put its file in place.
const SETTLE: Duration = Duration::from_secs(2);

pub struct Finished {
    pub round: Round,
    pub at: Timestamp,
    pub took: Duration,
}

pub struct Rounds {
    pub last: watch::Sender<Option<Finished>>,
    /// Marked by each change of a file, a unit or the Node.
    stirred: Arc<watch::Sender<()>>,
    sight: RefCell<NodeSnapshot>,
}

impl Default for Rounds {
    fn default() -> Self {
        let unseen = Problem::new(
            "the Node has not been seen",
            "the service has just started",
            "Wait a moment.",
        );
        Self {
            last: watch::Sender::new(None),
            stirred: Arc::default(),
            sight: RefCell::new(Err(unseen)),
        }
    }
}

impl Rounds {
    /// Returns when the service has to start anew.
    pub async fn keep_going(&self) {
        let (stirred, mut changes) = (self.stirred.clone(), self.stirred.subscribe());
        let watcher = Watcher::new(move || stirred.send_replace(()));
        let watcher = watcher.inspect_err(|problem| tracing::warn!("{}", problem.one_line())).ok();
        let (mut retries, mut told) = (Retries::default(), Vec::new());
        loop {
            changes.mark_unchanged();
            let (began, sight) = (Instant::now(), self.sight.borrow().clone());
            let round = spawn(&sight).await.unwrap_or_else(|problem| {
                let mut failed = Round::default();
                failed.health.problems.push(problem);
                failed
            });
            if round.restart {
                return;
            }
            watcher.iter().for_each(|watcher| watcher.follow(&round.watched));
            report(&round, &mut told);
            let pause = match round.health.state {
                State::Joined => {
                    retries = Retries::default();
                    let left = round.due.map(|due| due.duration_since(Timestamp::now()));
                    let left = left.and_then(|left| Duration::try_from(left).ok());
                    left.map_or(LONGEST_PAUSE, |left| left.min(LONGEST_PAUSE))
                }
                _ => retries.longer(),
            };
            self.last.send_replace(Some(Finished {
                round,
                at: Timestamp::now(),
                took: began.elapsed(),
            }));
            if timeout(pause, changes.changed()).await.is_ok() {
                sleep(SETTLE).await;
            }
        }
    }

    /// The cluster's details are read anew for each connection, since a round may have changed them.
    pub async fn follow_node(&self) {
        let mut retries = Retries::default();
        loop {
            let see = |node: Option<&Node>| {
                retries = Retries::default();
                self.see(Ok(node.cloned()));
                false
            };
            if let Err(problem) = async { StateDir::system().client()?.follow(see).await }.await {
                self.see(Err(problem));
            }
            sleep(retries.longer()).await;
        }
    }

    /// kubelet is cut off from the moment that a tunnelled endpoint moves, so its name is watched.
    pub async fn follow_endpoint(&self) {
        let mut last = None;
        loop {
            let connection =
                StateDir::system().connection().filter(|one| !one.tunnelled.is_empty());
            let Some(connection) = connection else {
                sleep(LONGEST_PAUSE).await;
                continue;
            };
            let found = api_route::private_addresses(&connection).await.ok();
            if found.as_ref().is_some_and(|found| *found != connection.tunnelled) && found != last {
                self.stirred.send_replace(());
            }
            last = found;
            sleep(Duration::from_secs(5)).await;
        }
    }

    fn see(&self, sight: NodeSnapshot) {
        if matches!(&sight, Ok(Some(node)) if node.annotations.contains_key(RETIRED))
            && let Err(problem) = StateDir::system().retire(RemovedBy::Cluster)
        {
            tracing::warn!("{}", problem.one_line());
        }
        if let Err(problem) = StateDir::system().record_seen_taints(&sight) {
            tracing::warn!("{}", problem.one_line());
        }
        let gist = |sight: &NodeSnapshot| {
            let of = |node: &Node| {
                let condition =
                    node.condition.as_ref().map(|(condition, _)| condition.reason.clone());
                let orders = [REQUEST, RETIRED].map(|key| node.annotations.get(key).cloned());
                (node.labels.clone(), node.taints.clone(), orders, condition)
            };
            let is_untrusted = |problem: &Problem| problem.kind == ErrorKind::UntrustedCertificate;
            sight.as_ref().map(|node| node.as_ref().map(of)).map_err(is_untrusted)
        };
        if gist(&self.sight.replace(sight.clone())) != gist(&sight) {
            self.stirred.send_replace(());
        }
    }
}

/// A complaint is logged when it is new.
fn report(Round { health, .. }: &Round, told: &mut Vec<String>) {
    // The command that started this service is still at work.
    if health.state == State::Joining
        && matches!(&health.problems[..], [only] if only.kind == ErrorKind::NotJoined)
    {
        return;
    }
    let complaints = health
        .problems
        .iter()
        .chain(&health.warnings)
        .map(|one| (one.what.clone(), one.one_line()));
    let drift = health.drift.iter().map(|step| (step.to_string(), format!("not repaired: {step}")));
    let (standing, lines): (Vec<_>, Vec<_>) = complaints.chain(drift).unzip();
    for (_, line) in standing.iter().zip(lines).filter(|(what, _)| !told.contains(what)) {
        tracing::warn!("{line}");
    }
    notify(NotifyState::Status(standing.first().map_or(NO_COMPLAINT, String::as_str)));
    *told = standing;
}

async fn spawn(sight: &NodeSnapshot) -> Result<Round> {
    let exchange = async {
        let mut command = tokio::process::Command::new(host::detect::own_binary());
        command.arg0("nodegraft").args(["daemon", "--round"]).env_remove("NOTIFY_SOCKET");
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        if let Some(mut input) = child.stdin.take() {
            input.write_all(&serde_json::to_vec(sight)?).await?;
        }
        let output = child.wait_with_output().await?;
        serde_json::from_slice(&output.stdout)
            .map_err(|_| std::io::Error::other(output.status.to_string()))
    };
    exchange.await.map_err(|error| {
        Problem::new(ROUND_FAILED, error.to_string(), "Run `nodegraft repair --verbose`.")
    })
}

/// `daemon --round`.
pub async fn round() -> Result<(), Failure> {
    host::detect::require_root("daemon")?;
    let sight: Box<NodeSnapshot> =
        serde_json::from_reader(std::io::stdin().lock()).map_err(|error| {
            Problem::new(
                "standard input holds no Node",
                error.to_string(),
                "Run `nodegraft repair` instead.",
            )
        })?;
    let machine = commands::this_machine_in_daemon(LONGEST_PAUSE);
    Ok(output::json(&repair::run(&machine, &Caller::Daemon(Some(sight))).await)?)
}
