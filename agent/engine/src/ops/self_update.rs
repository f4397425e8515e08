//! `upgrade --agent`: nodegraft replaces itself.
//!
//! The old binary stays beside the new one until that has proved itself. A guard unit runs the old one,
//! now and at each boot, to wait for the driver lock and then take back whatever is unproved. So a
//! rollback depends neither on the new binary nor on this process.
//!
//! That the old binary is there is all the saved state. It cannot be an operation in the ledger: the
//! new daemon has to reconcile freely, and may write a ledger that the old binary cannot read.

use std::time::Duration;

use model::resource::Id;
use model::{Digest, ErrorKind, Problem, Result, Version, paths};

use super::platform::Platform;
use crate::reconcile::{OnRefusal, Policy, Reconciler, Target};
use crate::state::{ConvergeLock, not_joined};

const HOLDER: &str = "nodegraft upgrade --agent";
pub const GUARD: &str = "nodegraft-rollback.service";

pub trait SelfUpdateSteps: Platform {
    /// What works on the node.
    type Baseline;

    /// Whether a package owns the installed binary.
    fn is_packaged(&self) -> bool;

    /// Fetches and verifies the new binary. `location` is a path or a URL.
    async fn fetch_binary(&self, location: &str, digest: Option<&Digest>) -> Result<Binary>;

    /// Downloads that version of the package, and keeps the installed one for a rollback. Gives the
    /// name that installs it.
    async fn fetch_package(&self, version: Version) -> Result<String>;

    /// Its scripts restart the units that run.
    async fn install_package(&self, name: &str) -> Result<()>;

    async fn install_previous_package(&self) -> Result<()>;

    fn discard_fetched(&self, binary: &Binary) -> Result<()>;

    /// Fails if it is no nodegraft that runs here. The caller holds the converge lock.
    async fn version_of(&self, binary: &Binary) -> Result<Version>;

    /// The build that the node runs now, to go back to.
    async fn running_binary(&self) -> Result<(Binary, Option<Version>)>;

    /// Keeps a copy, which lasts until it is discarded.
    async fn keep_previous(&self, binary: &Binary) -> Result<()>;

    async fn previous_binary(&self) -> Result<Option<Binary>>;

    fn discard_previous(&self) -> Result<()>;

    async fn baseline(&self) -> Self::Baseline;

    /// Returns once all that worked before works again, the self-test included.
    async fn await_baseline(&self, baseline: &Self::Baseline, limit: Duration) -> Result<()>;

    async fn start_guard(&self) -> Result<()>;

    async fn stop_guard(&self) -> Result<()>;

    async fn remove_guard(&self) -> Result<()>;

    async fn stop_daemon(&self) -> Result<()>;

    async fn start_daemon(&self) -> Result<()>;
}

pub struct SelfUpdateOptions {
    pub source: AgentSource,
    pub timeout: Duration,
}

pub enum AgentSource {
    /// At a path or a URL.
    Binary { location: String, digest: Option<Digest> },
    /// In the machine's repositories.
    Package(Version),
}

/// A build of nodegraft on the machine's disk.
pub struct Binary {
    pub path: String,
    pub digest: Digest,
}

impl Binary {
    fn target(&self) -> Target<'_> {
        Target::Binary { digest: &self.digest, source: &self.path }
    }
}

pub struct Replaced {
    pub name: String,
    pub from: Option<Version>,
    pub to: Version,
    pub changed: bool,
}

pub async fn replace(
    platform: &impl SelfUpdateSteps,
    options: &SelfUpdateOptions,
) -> Result<Replaced> {
    replace_if(platform, options, async || Ok(())).await
}

/// `may_switch` has the last word before the first change.
pub async fn replace_if(
    platform: &impl SelfUpdateSteps,
    options: &SelfUpdateOptions,
    may_switch: impl AsyncFnOnce() -> Result<()>,
) -> Result<Replaced> {
    if platform.is_packaged() && matches!(options.source, AgentSource::Binary { .. }) {
        return Err(Problem::new(
            format!("cannot replace {}", paths::AGENT),
            "a package owns it",
            "Upgrade the package nodegraft with apt or dnf.",
        ));
    }
    let state = platform.state();
    let _driver = state.lock_idle_driver(HOLDER).await?;
    let ledger = state.ledger()?;
    let name = match &ledger.profile {
        Some(profile) if ledger.has_joined() => profile.node_name.clone(),
        _ => return Err(not_joined()),
    };
    take_back(platform).await?;
    match &options.source {
        AgentSource::Binary { location, digest } => {
            let new = platform.fetch_binary(location, digest.as_ref()).await?;
            let outcome = switch_to(platform, &new, name, options.timeout, may_switch).await;
            let discarded = platform.discard_fetched(&new);
            outcome.and_then(|replaced| discarded.map(|()| replaced))
        }
        &AgentSource::Package(to) => {
            let package = platform.fetch_package(to).await?;
            let (old, from) = platform.running_binary().await?;
            let install = async || platform.install_package(&package).await;
            try_out(platform, &old, to, options.timeout, may_switch, install).await?;
            Ok(Replaced { name, from, to, changed: true })
        }
    }
}

/// What the guard's unit runs.
pub async fn restore(platform: &impl SelfUpdateSteps) -> Result<()> {
    let _driver = platform.state().lock_driver(GUARD).await?;
    take_back(platform).await
}

async fn switch_to(
    platform: &impl SelfUpdateSteps,
    new: &Binary,
    name: String,
    limit: Duration,
    may_switch: impl AsyncFnOnce() -> Result<()>,
) -> Result<Replaced> {
    let state = platform.state();
    let lock = state.lock_converge(HOLDER).await?;
    let to = platform.version_of(new).await?;
    let (old, from) = platform.running_binary().await?;
    if is_installed(platform, &lock, new).await? {
        return Ok(Replaced { name, from, to, changed: false });
    }
    drop(lock);
    let put_in_place = async || install(platform, &state.lock_converge(HOLDER).await?, new).await;
    try_out(platform, &old, to, limit, may_switch, put_in_place).await?;
    Ok(Replaced { name, from, to, changed: true })
}

/// Installs the new agent under a guard, and goes back to the `old` one unless it proves itself.
async fn try_out(
    platform: &impl SelfUpdateSteps,
    old: &Binary,
    to: Version,
    limit: Duration,
    may_switch: impl AsyncFnOnce() -> Result<()>,
    install: impl AsyncFnOnce() -> Result<()>,
) -> Result<()> {
    let baseline = platform.baseline().await;
    may_switch().await?;
    platform.state().keep_previous_ledger()?;
    platform.keep_previous(old).await?;
    let trial = async {
        platform.start_guard().await?;
        tracing::info!("switching to nodegraft {to}");
        install().await?;
        platform.await_baseline(&baseline, limit).await
    };
    if let Err(why) = trial.await {
        tracing::warn!("rolling back, because {}", why.what);
        let back = take_back(platform).await;
        // While the old binary is not back, the guard goes on trying.
        if platform.previous_binary().await?.is_none() {
            platform.stop_guard().await?;
        }
        return Err(rolled_back(why, back, to));
    }
    platform.discard_previous()?;
    platform.stop_guard().await?;
    dismiss_guard(platform).await
}

/// In its place, and recorded, so that repair keeps it.
async fn is_installed(
    platform: &impl Platform,
    lock: &ConvergeLock,
    binary: &Binary,
) -> Result<bool> {
    let backend = platform.backend(lock.ledger.clone())?;
    let policy = Policy { on_refusal: OnRefusal::Defer, ..Policy::default() };
    let plan = Reconciler::new(&backend).plan(binary.target(), &policy).await?;
    let drift = plan.drift.iter().map(|change| &change.id);
    let mut lacking = drift.chain(plan.unobserved.iter().map(|failure| &failure.id));
    Ok(!lacking.any(|id| *id == Id::file(paths::AGENT)))
}

/// Puts the binary in place, and restarts the units that run it.
async fn install(platform: &impl Platform, lock: &ConvergeLock, binary: &Binary) -> Result<()> {
    let backend = platform.backend(lock.ledger.clone())?;
    let policy = Policy { on_refusal: OnRefusal::Defer, ..Policy::default() };
    Reconciler::new(&backend).run(lock, binary.target(), &policy).await?.check_required()
}

async fn take_back(platform: &impl SelfUpdateSteps) -> Result<()> {
    let mut restarted = Ok(());
    if let Some(previous) = platform.previous_binary().await? {
        // A hung reconcile of the new daemon would hold the converge lock.
        platform.stop_daemon().await?;
        match reinstall(platform, &previous).await {
            Ok(outcome) => restarted = outcome,
            Err(problem) => {
                // Any daemon is better than none until the next try.
                let _ = platform.start_daemon().await;
                return Err(problem);
            }
        }
        platform.discard_previous()?;
        tracing::info!("the earlier nodegraft is back");
    }
    dismiss_guard(platform).await.and(restarted)
}

/// Fails if the binary is not back. The inner result says whether its units have restarted too.
async fn reinstall(platform: &impl SelfUpdateSteps, previous: &Binary) -> Result<Result<()>> {
    let lock = platform.state().lock_converge_for_rollback(HOLDER).await?;
    if platform.is_packaged() {
        platform.install_previous_package().await?;
        return Ok(platform.start_daemon().await);
    }
    match install(platform, &lock, previous).await {
        Err(problem) if !is_installed(platform, &lock, previous).await? => Err(problem),
        outcome => Ok(outcome),
    }
}

async fn dismiss_guard(platform: &impl SelfUpdateSteps) -> Result<()> {
    platform.state().discard_previous_ledger()?;
    platform.remove_guard().await
}

fn rolled_back(why: Problem, back: Result<()>, to: Version) -> Problem {
    // Whatever its cause, it is a failure, and not something to try again.
    let why = why.with_kind(ErrorKind::Other);
    match back {
        Ok(()) => why.during(format!("nodegraft {to} failed, and was rolled back")).fixed_by(
            "The node works as before. See `journalctl -u nodegraft -u nodegraft-overlay`.",
        ),
        Err(second) => why
            .during(format!("nodegraft {to} failed, and so did the rollback"))
            .and_rollback_failed(&second),
    }
}
