//! `upgrade --selector` and `--node`: asks each node's daemon through its Node, a few at a time.

use std::cell::Cell;
use std::fmt;
use std::num::NonZeroUsize;
use std::time::Duration;

use cluster::admin::Admin;
use cluster::{Node, node_names};
use futures::StreamExt;
use model::plan::Step;
use model::rollout::{PROGRESS, REQUEST, Request, RolloutPhase, RolloutProgress, RolloutRequest};
use model::{Problem, Result, Version};
use serde::{Serialize, Serializer};
use tokio::time::{Instant, sleep};

use crate::terminal::printable_line;

/// A daemon that is running takes a request within seconds, or at the end of its reconcile.
const PICK_UP_TIMEOUT: Duration = Duration::from_secs(120);
const DRY_RUNS_AT_ONCE: usize = 16;

#[derive(Clone, Copy)]
pub enum Selection<'a> {
    Labels(&'a str),
    /// Each is a Node's name or its host name.
    Names(&'a [String]),
}

pub struct RolloutOptions<'a> {
    pub selection: Selection<'a>,
    pub request: RolloutRequest,
    pub max_unavailable: NonZeroUsize,
    /// How long a node waits for a version to become Ready.
    pub ready_timeout: Duration,
}

/// The result of `upgrade`, on a workstation and on a node.
#[derive(Serialize)]
pub struct UpgradeReport {
    pub nodes: Vec<NodeUpgrade>,
}

#[derive(Serialize)]
pub struct NodeUpgrade {
    pub name: String,
    pub from: Option<Version>,
    pub to: Option<Version>,
    pub result: UpgradeResult,
    pub message: String,
    /// These two are known only to a dry run on the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Step>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evictions: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UpgradeResult {
    Upgraded,
    Rebooted,
    /// `reboot` on the node itself ends before the machine does.
    Rebooting,
    Unchanged,
    Planned,
    Skipped,
    Failed,
}

impl UpgradeResult {
    /// `None` for a phase that is not the last.
    fn of(phase: &RolloutPhase) -> Option<Self> {
        match phase {
            RolloutPhase::Upgraded => Some(Self::Upgraded),
            RolloutPhase::Unchanged => Some(Self::Unchanged),
            RolloutPhase::Planned => Some(Self::Planned),
            RolloutPhase::Failed => Some(Self::Failed),
            _ => None,
        }
    }
}

impl fmt::Display for UpgradeResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Upgraded => "upgraded",
            Self::Rebooted => "rebooted",
            Self::Rebooting => "rebooting",
            Self::Unchanged => "unchanged",
            Self::Planned => "planned",
            Self::Skipped => "skipped",
            Self::Failed => "failed",
        })
    }
}

impl Serialize for UpgradeResult {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl NodeUpgrade {
    /// With no versions yet.
    pub fn new(name: &str, result: UpgradeResult, message: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            from: None,
            to: None,
            result,
            message: message.into(),
            changes: None,
            evictions: None,
        }
    }
}

impl UpgradeReport {
    /// Fails if a node has.
    pub fn verdict(&self, dry_run: bool) -> Result<()> {
        let Some(node) = self.nodes.iter().find(|node| node.result == UpgradeResult::Failed) else {
            return Ok(());
        };
        let stops = if dry_run { "would stop" } else { "has stopped" };
        Err(Problem::new(
            format!("the upgrade {stops} at the node {}", node.name),
            &node.message,
            "Remove the cause, and run the command again. Nodes that are done are skipped.",
        ))
    }
}

/// No node is started after one has failed, except in a dry run.
pub async fn run(admin: &Admin, options: &RolloutOptions<'_>) -> Result<UpgradeReport> {
    let RolloutOptions { selection, ref request, max_unavailable, ready_timeout } = *options;
    let mut nodes = match selection {
        Selection::Labels(selector) => admin.nodes(selector).await?,
        Selection::Names(names) => pick(admin.nodes("").await?, names)?,
    };
    check(&nodes, selection)?;
    // Those that an earlier command has started are unavailable already.
    nodes.sort_by_key(|node| !node.annotations.contains_key(REQUEST));

    let rollout = Rollout { admin, request, ready_timeout };
    let has_stopped = Cell::new(false);
    let upgrades = futures::stream::iter(nodes).map(async |node| {
        let name = &node.name;
        let upgrade = if has_stopped.get() {
            let skipped = NodeUpgrade::new(name, UpgradeResult::Skipped, "another node has failed");
            NodeUpgrade { to: node.kubelet(), ..skipped }
        } else {
            let result = rollout.upgrade(name).await;
            result.unwrap_or_else(|problem| {
                NodeUpgrade::new(name, UpgradeResult::Failed, problem.one_line())
            })
        };
        if upgrade.result == UpgradeResult::Failed && !request.dry_run {
            has_stopped.set(true);
        }
        NodeUpgrade { from: node.kubelet(), ..upgrade }
    });
    let at_once = if request.dry_run { DRY_RUNS_AT_ONCE } else { max_unavailable.get() };
    let mut nodes: Vec<NodeUpgrade> = upgrades.buffer_unordered(at_once).collect().await;
    nodes.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(UpgradeReport { nodes })
}

fn pick(mut nodes: Vec<Node>, names: &[String]) -> Result<Vec<Node>> {
    let mut picked = Vec::new();
    for given in names {
        let node = node_names::find(&nodes, given)?.ok_or_else(|| {
            Problem::new(
                format!("cannot upgrade the node {given:?}"),
                "no Node has that name or host name",
                node_names::LIST_NAMES,
            )
        })?;
        if node.name != *given {
            tracing::info!("{given} is the Node {}", node.name);
        }
        picked.push(node.name.clone());
    }
    nodes.retain(|node| picked.contains(&node.name));
    Ok(nodes)
}

fn check(nodes: &[Node], selection: Selection<'_>) -> Result<()> {
    let (which, argument) = match selection {
        Selection::Labels(selector) => (format!("the nodes with {selector}"), "selector"),
        Selection::Names(names) => (names.join(", "), "command"),
    };
    let refuse =
        |cause: String, fix: &str| Err(Problem::new(format!("cannot upgrade {which}"), cause, fix));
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
            format!("nodegraft's daemon has never reported from {names}"),
            &format!("Leave those out of the {argument}."),
        );
    }
    match named(|node| !node.reporting && !node.annotations.contains_key(REQUEST)) {
        Some(names) => refuse(
            format!("the cluster has lost touch with {names}, which count as unavailable"),
            &format!("Bring them back, or leave them out of the {argument}."),
        ),
        None => Ok(()),
    }
}

struct Rollout<'a> {
    admin: &'a Admin,
    request: &'a RolloutRequest,
    ready_timeout: Duration,
}

impl Rollout<'_> {
    async fn upgrade(&self, name: &str) -> Result<NodeUpgrade> {
        self.ask(name).await?;
        let node = self.follow(name).await?;
        let answer = progress_of(&node);
        let result = answer.as_ref().and_then(|answer| UpgradeResult::of(&answer.phase));
        let Some((answer, result)) = answer.zip(result) else {
            return Err(Problem::new(
                format!("{name} has no outcome"),
                "someone withdrew the request",
                "Run the command again.",
            ));
        };
        tracing::info!("{name}: {result}");
        if self.request.dry_run {
            self.admin.annotate(name, &[(PROGRESS, None)]).await?;
        }
        Ok(NodeUpgrade {
            to: if result == UpgradeResult::Planned { None } else { node.kubelet() },
            ..NodeUpgrade::new(name, result, printable_line(&answer.message))
        })
    }

    /// A node that an earlier command has asked for the same version is only followed.
    async fn ask(&self, name: &str) -> Result<()> {
        let is_same = |earlier: Request| matches!(earlier, Request::Command(earlier) if earlier.action == self.request.action && earlier.dry_run == self.request.dry_run);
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
        tracing::info!("{name}: asked");
        Ok(())
    }

    /// Gives the Node as it is once the request is gone.
    async fn follow(&self, name: &str) -> Result<Node> {
        let began = Instant::now();
        let mut limit = PICK_UP_TIMEOUT;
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
            if !node.annotations.contains_key(REQUEST) {
                return Ok(node);
            }
            if let Some(now) = progress_of(&node).as_ref().map(describe).filter(|now| *now != state)
            {
                tracing::info!("{name}: {now}");
                state = now;
                // After its drain, a node may need the switch and a rollback.
                limit = self.request.timeout + PICK_UP_TIMEOUT + self.ready_timeout * 3;
            }
        }
        let cause = if state.is_empty() {
            self.admin.annotate(name, &[(REQUEST, None)]).await?;
            "its daemon has not taken the request, which is now withdrawn".into()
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

fn progress_of(node: &Node) -> Option<RolloutProgress> {
    serde_json::from_str(node.annotations.get(PROGRESS)?).ok()
}

fn describe(RolloutProgress { phase, message, .. }: &RolloutProgress) -> String {
    let text = if message.is_empty() { phase.to_string() } else { format!("{phase} ({message})") };
    printable_line(&text)
}
