//! `add`, `remove --host` and `upgrade --host`: a node's own commands, run over SSH.

use std::path::PathBuf;
use std::time::Duration;

use futures::{StreamExt, stream};
use model::config::{Overrides, Provider};
use model::drain::{EMPTYDIR_FLAG, UNMANAGED_FLAG};
use model::{Problem, Result, paths, skips};
use serde::Serialize;
use serde_json::Value;
use tokio::sync::Mutex;

use crate::cli::{Add, DrainDeletions, Init, Mirror, Skips, Ssh, Uninstall, Upgrade};
use crate::console::{self, Ticker};
use crate::failure::Failure;
use crate::output::{self, Format, Report, or_dash, row};
use crate::ssh::{Ending, Job, Programs, Session, Target};

const FROM_INPUT: &str = "--config-source=-";

#[derive(Serialize)]
struct Outcomes {
    hosts: Vec<Outcome>,
}

#[derive(Default, Serialize)]
struct Outcome {
    host: String,
    name: Option<String>,
    result: String,
    message: String,
    /// What the command printed on that machine.
    report: Option<Value>,
    error: Option<Problem>,
}

impl Outcome {
    /// `about` has the node's name.
    fn new(result: &str, message: String, about: &Value, report: &Value) -> Self {
        let (name, report) = (about["name"].as_str().map(Into::into), Some(report.clone()));
        Self { name, result: result.into(), message, report, ..Self::default() }
    }

    fn plain(result: &str, message: &str) -> Self {
        Self { result: result.into(), message: message.into(), ..Self::default() }
    }

    fn planned(report: &Value) -> Option<Self> {
        let count = report["changes"].as_array()?.len();
        Some(Self::new("planned", format!("{count} changes; `-o json` lists them"), report, report))
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn words<const N: usize>(always: &[&str], switches: [(&str, bool); N]) -> Vec<String> {
    let set = switches.into_iter().filter_map(|(flag, is_set)| is_set.then_some(flag));
    always.iter().copied().chain(set).map(Into::into).collect()
}

fn lasting(flag: &str, length: Duration) -> String {
    format!("--{flag}={}ms", length.as_millis())
}

fn skipping(skips: &Skips) -> impl Iterator<Item = String> {
    skips.names.iter().map(|name| format!("--skip={name}"))
}

/// A path is one on that machine.
fn mirroring(mirror: &Mirror) -> impl Iterator<Item = String> {
    let manifest = mirror.manifest.iter().map(|place| format!("--manifest-override={place}"));
    manifest.chain(mirror.private_mode.then(|| "--private-mode".into()))
}

fn deleting(deletions: &DrainDeletions) -> Vec<String> {
    let allowed = deletions.allowed();
    words(&[], [(EMPTYDIR_FLAG, allowed.empty_dir_data), (UNMANAGED_FLAG, allowed.unmanaged_pods)])
}

/// Runs a shell condition on the host.
async fn holds(session: &Session, condition: &str) -> Result<bool> {
    let script =
        format!("if {condition}; then echo nodegraft holds yes; else echo nodegraft holds no; fi");
    let mut answer = None;
    let hangup = session.run(&script, &[], |_, text| answer = Some(text == "yes")).await?;
    answer.ok_or_else(|| session.explain(&hangup))
}

async fn is_node(session: &Session) -> Result<bool> {
    holds(session, &format!("systemctl is-active --quiet {}", paths::KUBELET_UNIT)).await
}

/// The host's own nodegraft drains it, and one that lacks the flags would delete without asking.
async fn check_drains_safely(session: &Session) -> Result<()> {
    let agent = paths::AGENT;
    let has_flags =
        format!("[ ! -x {agent} ] || {agent} upgrade --help | grep -qe {EMPTYDIR_FLAG}");
    if holds(session, &has_flags).await? {
        return Ok(());
    }
    Err(Problem::new(
        "cannot drain that machine",
        "its nodegraft is too old to check what a drain would delete",
        "Upgrade nodegraft on it first, with its package or with `nodegraft add`.",
    ))
}

/// Logs in, and makes an outcome of whatever then happens.
async fn on(
    target: &Target,
    work: impl AsyncFnOnce(&Session, model::os::Arch, &Ticker) -> Result<Outcome>,
) -> Outcome {
    let ticker = Ticker::new(&target.name);
    let attempt = async {
        ticker.say("connecting");
        let session = Session::prepare(target).await?;
        work(&session, session.architecture().await?, &ticker).await
    };
    let outcome = attempt.await.unwrap_or_else(|problem| Outcome {
        error: Some(problem.clone()),
        ..Outcome::plain("failed", &problem.what)
    });
    ticker.say(&outcome.result);
    Outcome { host: target.name.clone(), ..outcome }
}

pub async fn add(Add { ssh, binaries, parallel, init }: Add) -> Result<(), Failure> {
    let Init { source, place, output_format, .. } = init;
    let targets = Target::all(&ssh)?;
    let flags = place.overrides();
    let config = super::config::load_to_send(&source, &flags).await?;
    let name = match &config.provider {
        Provider::RolesAnywhere { settings, .. } => Some(&settings.node_name),
        Provider::Token(bootstrap) => bootstrap.node_name.as_ref(),
        Provider::Ssm(_) => None,
    };
    if let (Some(name), 2..) = (name, targets.len()) {
        return Err(Problem::new(
            format!("cannot join {} machines with this configuration", targets.len()),
            format!("each would be the node {name}, and two machines must not share a name"),
            "Run `add` once for each, with its own nodeName, or use an SSM activation.",
        )
        .into());
    }
    let programs = Programs::gather(&binaries)?;
    let mut arguments = words(
        &["init", FROM_INPUT, &lasting("wait-timeout", init.wait_timeout)],
        [
            ("--dry-run", init.dry_run),
            ("--no-wait", init.no_wait),
            ("--allow-downgrade", init.allow_downgrade),
            ("--reset-flags", init.reset_flags),
            ("--keep-identity", init.keep_identity),
            ("--new-identity", init.new_identity),
        ],
    );
    arguments.extend(flags.arguments());
    arguments.extend(skipping(&init.skip).chain(mirroring(&init.mirror)));
    let run_init = async |session: &Session, arch, ticker: &Ticker| {
        let program = Some(programs.for_machine(arch)?);
        ticker.say("sending nodegraft, and joining");
        let job = Job { arguments: arguments.clone(), config: Some(&config.text), program };
        let report = job.run(session, ticker).await?.printed()?;
        let joined = || {
            let kubelet = format!("kubelet {}", text(&report["kubelet"]));
            Outcome::new(text(&report["status"]), kubelet, &report, &report)
        };
        Ok(Outcome::planned(&report).unwrap_or_else(joined))
    };
    // Whether the first host that was a node already has taken the change. The other nodes wait for it.
    let canary = Mutex::new(None);
    let join = async |session: &Session, arch, ticker: &Ticker| {
        if !init.dry_run && targets.len() > 1 && is_node(session).await? {
            let mut has_succeeded = canary.lock().await;
            match *has_succeeded {
                Some(true) => {}
                Some(false) => {
                    return Ok(Outcome::plain(
                        "skipped",
                        "another node has failed with this change",
                    ));
                }
                None => {
                    let outcome = run_init(session, arch, ticker).await;
                    *has_succeeded = Some(outcome.is_ok());
                    return outcome;
                }
            }
        }
        run_init(session, arch, ticker).await
    };
    finish(
        side_by_side(targets.iter().map(|target| on(target, join)), parallel.get()).await,
        output_format,
    )
}

pub async fn remove(ssh: &Ssh, binaries: &[PathBuf], order: Uninstall) -> Result<(), Failure> {
    let switches =
        [("--drain", order.drain), ("--force", order.force), ("--dry-run", order.dry_run)];
    let mut arguments = words(&["uninstall", &lasting("timeout", order.timeout)], switches);
    arguments.extend(skipping(&order.skip).chain(deleting(&order.deletions)));
    let uninstall = async |session: &Session, arch, ticker: &Ticker| {
        if order.drain {
            check_drains_safely(session).await?;
        }
        ticker.say("uninstalling");
        let job = Job { arguments: arguments.clone(), config: None, program: None };
        let report = match job.run(session, ticker).await? {
            Ending::Done(report) => report,
            Ending::Absent => return Ok(Outcome::plain("unchanged", "it has no nodegraft")),
            Ending::Unfinished => {
                let programs = Programs::gather(binaries)?;
                let job = Job { program: Some(programs.for_machine(arch)?), ..job };
                job.run(session, ticker).await?.printed()?
            }
        };
        let rest = report["name"]
            .as_str()
            .map(|name| format!("to finish, run `kubectl delete node {name}`"));
        let result = if report["removed"] == true { "removed" } else { "unchanged" };
        let done = || Outcome::new(result, rest.unwrap_or_default(), &report, &report);
        Ok(Outcome::planned(&report).unwrap_or_else(done))
    };
    let targets = Target::all(ssh)?;
    finish(
        side_by_side(targets.iter().map(|target| on(target, uninstall)), 16).await,
        order.to.output_format,
    )
}

/// One machine at a time, and none after a failure.
pub async fn upgrade(order: Upgrade) -> Result<(), Failure> {
    let config = match order.source.config_source {
        Some(_) => {
            Some(super::config::load_to_send(&order.source, &Overrides::default()).await?.text)
        }
        None => None,
    };
    let mut arguments = words(
        &[
            "upgrade",
            order.version.as_deref().unwrap_or_default(),
            &lasting("timeout", order.timeout),
            &lasting("wait-timeout", order.wait_timeout),
        ],
        [
            ("--allow-downgrade", order.allow_downgrade),
            ("--dry-run", order.dry_run),
            (FROM_INPUT, config.is_some()),
        ],
    );
    arguments.extend(skipping(&order.skip).chain(mirroring(&order.mirror)));
    arguments.extend(deleting(&order.deletions));
    let job = Job { arguments, config: config.as_ref(), program: None };
    let move_on = async |session: &Session, _, ticker: &Ticker| {
        if !order.skip.has(skips::PODS) {
            check_drains_safely(session).await?;
        }
        ticker.say("upgrading");
        let report = job.run(session, ticker).await?.printed()?;
        let node = &report["nodes"][0];
        let message = match text(&node["result"]) {
            "planned" => text(&node["message"]).to_owned(),
            _ => format!("{} to {}", text(&node["from"]), text(&node["to"])),
        };
        Ok(Outcome::new(text(&node["result"]), message, node, &report))
    };
    let mut hosts: Vec<Outcome> = Vec::new();
    for target in Target::all(&order.ssh)? {
        let has_failed = hosts.iter().any(|earlier| earlier.error.is_some());
        hosts.push(if has_failed && !order.dry_run {
            Outcome { host: target.name, ..Outcome::plain("skipped", "an earlier host has failed") }
        } else {
            on(&target, move_on).await
        });
    }
    finish(hosts, order.to.output_format)
}

/// In their own order, although a slow one holds no other up.
async fn side_by_side(
    work: impl Iterator<Item = impl Future<Output = Outcome>>,
    limit: usize,
) -> Vec<Outcome> {
    let numbered = work.enumerate().map(async |(number, one)| (number, one.await));
    let mut done: Vec<_> = stream::iter(numbered).buffer_unordered(limit).collect().await;
    done.sort_by_key(|(number, _)| *number);
    done.into_iter().map(|(_, outcome)| outcome).collect()
}

fn finish(hosts: Vec<Outcome>, format: Format) -> Result<(), Failure> {
    console::finish();
    let mut verdict = Ok(());
    for (host, problem) in hosts.iter().filter_map(|one| Some((&one.host, one.error.as_ref()?))) {
        tracing::error!("{host}: {problem}");
        verdict = Err(Failure::Reported);
    }
    output::report(&Outcomes { hosts }, format)?;
    verdict
}

impl Report for Outcomes {
    fn rows(&self) -> Vec<Vec<String>> {
        let hosts = self
            .hosts
            .iter()
            .map(|one| row([&one.host, &or_dash(one.name.as_ref()), &one.result, &one.message]));
        [row([&"HOST", &"NODE", &"RESULT", &"MESSAGE"])].into_iter().chain(hosts).collect()
    }
}
