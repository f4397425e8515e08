//! `upgrade --selector`: asks each node's service through its Node, a few at a time.

use std::cell::Cell;
use std::time::Duration;

use cluster::Node;
use cluster::admin::Admin;
use engine::ops::upgrade::READY_TIMEOUT;
use futures::StreamExt;
use model::rollout::{PROGRESS, Progress, REQUEST, Request};
use model::{Problem, Result, VersionRequest};
use tokio::time::{Instant, sleep};

use super::upgrade::{Outcome, Outcomes};
use crate::cli::Upgrade;
use crate::failure::Failure;
use crate::output;

/// A service that is running takes a request within seconds, or at the end of its pass.
const PICK_UP: Duration = Duration::from_secs(120);
/// What a node may need after its drain: the switch, and a rollback.
const AFTER_DRAIN: Duration = READY_TIMEOUT.saturating_mul(3);
const DRY_RUNS_AT_ONCE: usize = 16;

pub async fn run(
    version: VersionRequest,
    selector: &str,
    arguments: &Upgrade,
) -> Result<(), Failure> {
    let login = &arguments.login;
    let admin = Admin::log_in(login.kubeconfig.as_deref(), login.context.clone()).await?;
    let mut nodes = admin.nodes(selector).await?;
    check(&nodes, selector)?;
    // Those that an earlier command has started are unavailable already.
    nodes.sort_by_key(|node| !node.annotations.contains_key(REQUEST));

    let request = Request {
        version,
        timeout: arguments.timeout,
        may_delete: arguments.deletions.allowed(),
        dry_run: arguments.dry_run,
    };
    let rollout = Rollout { admin, request };
    let stopped = Cell::new(false);
    let turns = futures::stream::iter(nodes).map(async |node| {
        let outcome = if stopped.get() {
            let message = "another node has failed".into();
            Outcome { to: node.kubelet(), result: "skipped".into(), message, ..Outcome::default() }
        } else {
            rollout.upgrade(&node.name).await.unwrap_or_else(|problem| Outcome {
                result: "failed".into(),
                message: problem.one_line(),
                ..Outcome::default()
            })
        };
        if outcome.result == "failed" && !request.dry_run {
            stopped.set(true);
        }
        Outcome { from: node.kubelet(), name: node.name, ..outcome }
    });
    let at_once = if request.dry_run {
        DRY_RUNS_AT_ONCE
    } else {
        arguments.max_unavailable.map_or(1, usize::from)
    };
    let mut nodes: Vec<Outcome> = turns.buffer_unordered(at_once).collect().await;
    nodes.sort_by(|one, other| one.name.cmp(&other.name));
    let failure = nodes.iter().find(|node| node.result == "failed").map(|node| {
        let stops = if request.dry_run { "would stop" } else { "has stopped" };
        Problem::new(
            format!("the upgrade {stops} at the node {}", node.name),
            &node.message,
            "Remove the cause, and run the command again. Nodes that are done are passed over.",
        )
    });
    output::report(&Outcomes { nodes }, arguments.to.output_format)?;
    failure.map_or(Ok(()), |problem| Err(problem.into()))
}

fn check(nodes: &[Node], selector: &str) -> Result<()> {
    let refuse = |cause: String, fix| {
        Err(Problem::new(format!("cannot upgrade the nodes with {selector}"), cause, fix))
    };
    let named = |test: fn(&Node) -> bool| {
        let names: Vec<_> =
            nodes.iter().filter(|node| test(node)).map(|node| node.name.as_str()).collect();
        Some(names.join(", ")).filter(|names| !names.is_empty())
    };
    if nodes.is_empty() {
        return refuse(
            "no Node has those labels".into(),
            "Check them with `kubectl get nodes --show-labels`.",
        );
    }
    if let Some(names) = named(|node| node.condition.is_none()) {
        return refuse(
            format!("nodegraft's service has never reported from {names}"),
            "Leave those out of the selector.",
        );
    }
    match named(|node| !node.reporting && !node.annotations.contains_key(REQUEST)) {
        Some(names) => refuse(
            format!("the cluster has lost touch with {names}, which count as unavailable"),
            "Bring them back, or leave them out of the selector.",
        ),
        None => Ok(()),
    }
}

struct Rollout {
    admin: Admin,
    request: Request,
}

impl Rollout {
    async fn upgrade(&self, name: &str) -> Result<Outcome> {
        self.ask(name).await?;
        let (node, answer) = self.follow(name).await?;
        if self.request.dry_run {
            self.admin.annotate(name, &[(PROGRESS, None)]).await?;
        }
        if answer.phase == "failed" && !answer.reads_options {
            return Err(Problem::new(
                format!("{name} has not taken the request"),
                "its nodegraft is too old to check what a drain would delete",
                "Upgrade nodegraft on it first.",
            ));
        }
        let is_planned = answer.phase == "planned";
        Ok(Outcome {
            to: if is_planned { None } else { node.kubelet() },
            result: answer.phase,
            message: printable(&answer.message),
            ..Outcome::default()
        })
    }

    /// A node that an earlier command has asked for the same version is only followed.
    async fn ask(&self, name: &str) -> Result<()> {
        let is_same = |earlier: Request| {
            earlier.version == self.request.version && earlier.dry_run == self.request.dry_run
        };
        match self.admin.node(name).await?.and_then(|mut node| node.annotations.remove(REQUEST)) {
            Some(earlier) if Request::parse(&earlier).is_ok_and(is_same) => {}
            Some(_) => {
                return Err(Problem::new(
                    format!("{name} is busy"),
                    "it has another request",
                    format!(
                        "Wait for that to end, or run `kubectl annotate node {name} {REQUEST}-`."
                    ),
                ));
            }
            None => {
                let annotations = [(REQUEST, Some(self.request.annotation())), (PROGRESS, None)];
                self.admin.annotate(name, &annotations).await?;
            }
        }
        tracing::info!("{name}: asked for {}", self.request.version);
        Ok(())
    }

    /// Gives the Node as it is in the end, and its last word.
    async fn follow(&self, name: &str) -> Result<(Node, Progress)> {
        let began = Instant::now();
        let mut limit = PICK_UP;
        let mut state = String::new();
        while began.elapsed() < limit {
            sleep(Duration::from_millis(500)).await;
            // An API server that is away for a moment does not stop the node either.
            let Ok(node) = self.admin.node(name).await else { continue };
            let node = node.ok_or_else(|| {
                Problem::new(
                    format!("{name} is gone"),
                    "its Node was deleted",
                    "Check the machine.",
                )
            })?;
            let progress = node.annotations.get(PROGRESS);
            let progress = progress.and_then(|text| serde_json::from_str::<Progress>(text).ok());
            if !node.annotations.contains_key(REQUEST) {
                let answer = progress.filter(Progress::is_final).ok_or_else(|| {
                    Problem::new(
                        format!("{name} has no outcome"),
                        "someone withdrew the request",
                        "Run the command again.",
                    )
                })?;
                tracing::info!("{name}: {}", answer.phase);
                return Ok((node, answer));
            }
            if let Some(now) = progress.as_ref().map(describe).filter(|now| *now != state) {
                tracing::info!("{name}: {now}");
                state = now;
                limit = self.request.timeout + PICK_UP + AFTER_DRAIN;
            }
        }
        let cause = if state.is_empty() {
            self.admin.annotate(name, &[(REQUEST, None)]).await?;
            "its service has not taken the request, which is now withdrawn".into()
        } else {
            format!("it is still {state}, and goes on by itself")
        };
        Err(Problem::new(
            format!("{name} has not finished in time"),
            cause,
            "See `journalctl -u nodegraft` on it.",
        ))
    }
}

fn describe(Progress { phase, message, .. }: &Progress) -> String {
    if message.is_empty() { printable(phase) } else { printable(&format!("{phase} ({message})")) }
}

/// A node's words must not steer the administrator's terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
