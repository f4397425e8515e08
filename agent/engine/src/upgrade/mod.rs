//! `upgrade`: everything that can be checked and fetched comes before the first change.

pub mod agent;
mod phases;
mod request;
mod trial;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use futures::future::try_join_all;
use host::detect;
use host::files::Staged;
use model::config::{Artifacts, Config};
use model::drain::{self, Deletions, Drain};
use model::ledger::Operation;
use model::plan::Step;
use model::recipes::{self, Inputs};
use model::resource::Id;
use model::runtime::Leeway;
use model::upgrade::{self, Phase, Pins, Upgrade};
use model::workload;
use model::{Digest, Problem, Result, Version, VersionRequest, paths, repair};
use tokio::time::Instant;

pub(crate) use self::phases::finish;
pub(crate) use self::request::answer_request;
use crate::repair::{edit, notes};
use crate::session::{self, Options, Session};
use crate::{activation, book, saved_config, software};

pub const READY_TIMEOUT: Duration = Duration::from_secs(3 * 60);

pub struct Order {
    pub version: VersionRequest,
    pub config: Option<Config>,
    pub cordon: bool,
    pub evict: bool,
    pub may_delete: Deletions,
    pub downgrade: bool,
    /// Stands in for the configuration's `artifacts`.
    pub manifest: Option<String>,
    pub containerd: Leeway,
    /// For the downloads and the drain together.
    pub timeout: Duration,
    pub ready_timeout: Duration,
}

pub struct Upgraded {
    pub name: String,
    pub from: Version,
    pub to: Version,
    pub changed: bool,
}

/// What an upgrade would do.
pub struct Planned {
    pub outcome: Upgraded,
    pub changes: Vec<Step>,
    /// Each `namespace/name`.
    pub evictions: Vec<String>,
}

impl Planned {
    pub fn summary(&self) -> String {
        let Upgraded { from, to, .. } = &self.outcome;
        match &self.evictions[..] {
            [] => format!("would move from {from} to {to}, and evict no pod"),
            pods => format!("would move from {from} to {to}, and evict {}", workload::names(pods)),
        }
    }
}

/// Makes the checks that need no download, and fails if the drain could not begin now.
pub async fn preview(order: &Order, options: &Options) -> Result<Planned> {
    if let Some(other) = book::peek()?.operation {
        return Err(session::unfinished(&other));
    }
    let mut session = Session::recall(None, None, options).await?;
    let to = destination(&session, order, true).await?;
    let outcome = compare(&session, &to, order)?;
    if !outcome.changed {
        return Ok(Planned { outcome, changes: Vec::new(), evictions: Vec::new() });
    }
    session.pin(&to)?;
    let mut evictions = Vec::new();
    if order.evict {
        let pods = crate::drain::preview(&session.machine.membership()?.api, order.may_delete);
        evictions.extend(pods.await?.iter().map(ToString::to_string));
    } else {
        session.check_labels().await?;
    }
    session.spares_config = order.config.is_none();
    let mut survey = session.survey().await?;
    survey.desired.hold_gpus();
    let changes = session.changes(&survey).iter().map(Step::from).collect();
    Ok(Planned { outcome, changes, evictions })
}

pub async fn upgrade(order: Order, options: &Options) -> Result<Upgraded> {
    let _driver = session::take(paths::DRIVER_LOCK, "nodegraft upgrade").await?;
    match book::peek()?.operation {
        Some(Operation::Upgrading(earlier)) => {
            let version = earlier.to.release.version;
            tracing::info!("going on with the upgrade to {version} that was cut off");
            let was_failing = matches!(
                earlier.phase,
                Phase::RollingBack { .. } | Phase::Closing { failure: Some(_), .. }
            );
            let is_ours = order.version.accepts(version) && !was_failing;
            let has_its_config = order.config.as_ref().is_none_or(|given| {
                let given = activation::without_spent_code(given);
                given.text == earlier.to.config && given.flags == earlier.to.flags
            });
            if is_ours {
                if earlier.phase == Phase::Draining && earlier.drain.evict && !order.evict {
                    check_pods_survive(&earlier.from, &earlier.to)?;
                }
                // The limits of this command count, and not those of the one that was cut off.
                let Order { evict, timeout, may_delete, .. } = order;
                let drain = Drain { evict, timeout, may_delete, ..earlier.drain };
                phases::save(&Upgrade { drain, ready_timeout: order.ready_timeout, ..*earlier })
                    .await?;
            }
            match finish(options).await {
                Err(problem) if is_ours => return Err(problem),
                Ok(done) if is_ours && has_its_config => return Ok(done),
                Err(problem) if book::peek()?.operation.is_some() => return Err(problem),
                Err(problem) => tracing::warn!("{}", problem.one_line()),
                Ok(_) => {}
            }
        }
        Some(other) => return Err(session::unfinished(&other)),
        None => {}
    }
    match begin(&order, false, options).await? {
        Some(unchanged) => Ok(unchanged),
        None => finish(options).await,
    }
}

fn check_pods_survive(from: &Pins, to: &Pins) -> Result<()> {
    let config =
        |pins: &Pins| saved_config::parse(pins.config.expose().as_bytes(), pins.flags.as_ref());
    let before = (&config(from)?, &from.containerd_fragments[..]);
    repair::check_edit(before, (&config(to)?, &to.containerd_fragments)).map_err(|problem| {
        problem.fixed_by("Leave out --skip pod-validation, so that the upgrade drains the node.")
    })
}

fn compare(session: &Session, to: &Pins, order: &Order) -> Result<Upgraded> {
    let from = session.pins()?;
    let same_software = to.release.kubelet == from.release.kubelet && to.runtime == from.runtime;
    let same_config =
        order.config.is_none() || (to.config == from.config && to.flags == from.flags);
    Ok(Upgraded {
        name: session.machine.membership()?.identity.profile().node_name.clone(),
        from: from.release.version,
        to: to.release.version,
        changed: !(same_software && same_config),
    })
}

/// Saves the upgrade, unless there is nothing to do. A failure here leaves the node as it was.
async fn begin(order: &Order, remote: bool, options: &Options) -> Result<Option<Upgraded>> {
    let deadline = Instant::now() + order.timeout;
    let mut session = Session::recall(Some("nodegraft upgrade"), None, options).await?;
    let (from, old) = (session.pins()?, session.inputs.clone());
    let to = destination(&session, order, false).await?;
    let outcome = compare(&session, &to, order)?;
    if !outcome.changed {
        session.machine.book.update(|ledger| ledger.failed_upgrade = None).await?;
        return Ok(Some(outcome));
    }
    session.pin(&to)?;
    if order.evict {
        // The drain asks again. This spares the downloads.
        let pods = session.machine.membership()?.api.workloads().await?;
        drain::check_deletions(&pods, order.may_delete)?;
    } else {
        session.check_labels().await?;
    }
    let fetched = tokio::time::timeout_at(deadline, fetch(&session, &old)).await.map_err(|_| {
        Problem::new(
            "the upgrade has timed out",
            "the downloads did not finish, and the node is unchanged",
            "Run it again with a longer --timeout. Downloads go on from where they stopped.",
        )
    });
    let digests = fetched??;
    if let Some(digest) = digests.get(&to.release.kubelet.url) {
        let trial = Staged::copy(
            Path::new(paths::KUBELET),
            0o755,
            None,
            &session.machine.cache.path(digest),
        )?;
        detect::try_kubelet(
            trial.waiting(),
            session.config()?.kubelet.flags.iter().map(ToString::to_string),
        )
        .await?;
    }
    if to.runtime == from.runtime {
        edit::check_containerd(&session.inputs).await?;
    }
    tracing::info!("downloaded and verified Kubernetes {}", to.release.version);
    let upgrade = Upgrade {
        phase: Phase::Draining,
        saves_config: order.config.is_some(),
        drain: Drain {
            cordon: order.cordon,
            evict: order.evict,
            timeout: deadline - Instant::now(),
            may_delete: order.may_delete,
            waiting: true,
        },
        ready_timeout: order.ready_timeout,
        from,
        to,
        digests,
        remote,
    };
    let operation = Some(Operation::Upgrading(upgrade.into()));
    session.machine.book.update(|ledger| ledger.operation = operation).await.map(|()| None)
}

async fn destination(session: &Session, order: &Order, dry_run: bool) -> Result<Pins> {
    notes::retirement().map_or(Ok(()), Err)?;
    let (from, machine, facts) = (session.pins()?, &session.machine, &session.inputs.facts);
    // An edit that the service holds back must not come in with the version.
    let (config, containerd_fragments) = match &order.config {
        Some(given) => {
            (activation::without_spent_code(given), crate::containerd::read_fragments(facts)?)
        }
        None => (session.config()?.clone(), from.containerd_fragments),
    };
    if !config.same_membership(session.config()?) {
        return Err(Problem::new(
            "cannot upgrade with this configuration",
            "it changes spec.cluster, spec.hybrid, spec.overlay or spec.proxy, and an upgrade keeps those",
            "Apply it with `nodegraft init` first, or leave -c out.",
        ));
    }
    let mut cluster = from.cluster;
    cluster.version = machine.membership()?.api.version().await?;
    upgrade::check_versions(
        from.release.version,
        order.version.minor(),
        cluster.version,
        order.downgrade,
    )?;
    let artifacts = order.manifest.clone().map_or(config.artifacts, Artifacts::Manifest);
    let supplier =
        software::ArtifactSource::open(machine, &artifacts, &cluster.region, dry_run).await?;
    let release = supplier.release(&machine.http, order.version, facts.arch).await?;
    let runtime = software::RuntimeUpgrade {
        from: &from.runtime,
        kubernetes: order.version.minor(),
        source: config.containerd.source,
        bundled: supplier.containerd(),
        leeway: order.containerd,
    };
    let runtime = runtime.settle(facts).await?;
    let to = Pins {
        release,
        runtime,
        cluster,
        config: config.text,
        flags: config.flags,
        containerd_fragments,
    };
    if !order.evict {
        check_pods_survive(&session.pins()?, &to)?;
    }
    Ok(to)
}

/// Fills the cache with both sides, so that a rollback needs no network.
async fn fetch(session: &Session, old: &Inputs) -> Result<BTreeMap<String, Digest>> {
    let resources =
        [recipes::desire(&session.inputs)?.resources, recipes::desire(old)?.resources].concat();
    let downloads: Vec<(Id, _)> =
        resources.iter().filter_map(|one| Some((one.id(), one.spec.download()?))).collect();
    let fetches = downloads.iter().map(async |(id, download)| {
        Result::<_>::Ok((download.url.clone(), session.machine.fetch(id, download).await?))
    });
    Ok(try_join_all(fetches).await?.into_iter().collect())
}
