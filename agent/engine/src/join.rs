//! `init`: everything, up to a running kubelet.

use std::path::Path;

use cluster::NodeClient;
use host::net::proxy;
use host::{detect, timeline};
use identity::Intent;
use model::config::{Artifacts, Config};
use model::facts::Facts;
use model::ledger::{Goal, Operation};
use model::plan::{self, Change, Step};
use model::pool::{self, AllocationRequest};
use model::recipes::{self, Inputs};
use model::release::Release;
use model::resource::{Id, Kind};
use model::{Minor, Result, Version, VersionRequest, checks, paths};

use crate::admission::{self, ClusterAccess};
use crate::session::{self, Options, Session};
use crate::software::{ArtifactSource, RuntimeChoice};
use crate::{activation, adoption, book, bootstrap, containerd, gpus, saved_config, taints};

/// A machine whose pass has succeeded. The converge lock is free again.
pub struct Joined {
    pub node_name: String,
    pub api: NodeClient,
    pub facts: Facts,
    pub config: Config,
    pub kubelet: Option<Version>,
    pub changes: usize,
    /// False where that check was skipped, and has failed.
    pub is_admitted: bool,
    /// kubelet was started under a Node that already existed, whose status is therefore old.
    pub(crate) status_is_old: bool,
}

pub struct Preview {
    /// The machine has no name yet, and gets one by using an activation, or has no certificate yet.
    pub registers: bool,
    pub changes: Vec<Change>,
    /// What only an administrator can add to the Node.
    pub taints: Vec<Step>,
    /// The recipes that cannot be planned before that, each with what it waits for.
    pub pending: Vec<(&'static str, &'static str)>,
}

pub async fn join(config: Config, intent: Intent, options: &Options) -> Result<Joined> {
    let _driver = session::take(paths::DRIVER_LOCK, "nodegraft init").await?;
    match book::peek()?.operation {
        // An upgrade cannot end while the identity does not work.
        Some(Operation::Upgrading(_)) if intent != Intent::Unstated => {}
        Some(other) => return Err(session::unfinished(&other)),
        None => {}
    }
    let joined = drive(config, intent, options).await?;
    if intent == Intent::New {
        book::amend(|ledger| ledger.operation = None).await?;
    }
    Ok(joined)
}

/// The caller holds the driver lock.
pub async fn drive(config: Config, intent: Intent, options: &Options) -> Result<Joined> {
    let mut session = open(&config, Some("nodegraft init"), options).await?;
    learn(&mut session, &config, intent, false).await?;
    session.spares_config = options.in_service;
    session.check_labels().await?;
    adoption::claim(&session).await?;
    let mut changes = session.plan().await?;
    session.clear(&changes).await?;
    if bootstrap::hand_over(&session.machine).await? {
        changes = session.plan().await?;
    }
    let membership = session.machine.membership()?;
    let node_name = membership.identity.profile().node_name.clone();
    let existed = membership.node().is_some();
    membership.identity.share_credentials().await?;
    crate::repair::removal::rejoin(&session).await?;
    crate::rollback::converge(&mut session, &changes).await?;
    adoption::finish(&session).await?;
    let membership = session.machine.membership()?;
    let kubelet_started = changes.iter().any(|change| change.id == Id::unit(paths::KUBELET_UNIT));
    Ok(Joined {
        node_name,
        // The tunnel is up now, so any way round it is left.
        api: admission::api(&membership.identity, &membership.cluster.connection, None)?,
        facts: session.inputs.facts.clone(),
        config,
        kubelet: session.inputs.release.as_ref().map(|release| release.version),
        changes: changes.len(),
        is_admitted: membership.sight.is_ok(),
        status_is_old: kubelet_started && existed,
    })
}

/// All of a join but what starts a service or needs one. Gives what it has changed.
pub async fn configure(config: Config, intent: Intent, options: &Options) -> Result<Vec<Change>> {
    let _driver = session::drive("nodegraft init").await?;
    let mut session = open(&config, Some("nodegraft init"), options).await?;
    learn(&mut session, &config, intent, false).await?;
    session.check_labels().await?;
    adoption::claim(&session).await?;
    bootstrap::hand_over(&session.machine).await?;
    let mut changes = session.plan().await?;
    plan::keep_only(&mut changes, |change| {
        !matches!(
            change.id.kind,
            Kind::Unit | Kind::Autostart | Kind::Image | Kind::Label | Kind::Tunnel
        )
    });
    session.clear(&changes).await?;
    crate::repair::removal::rejoin(&session).await?;
    let outcome = session.carry_out(&changes).await?;
    outcome.first_failure.map_or(Ok(outcome.done), Err)
}

/// What [`join`] would do. It asks AWS and the cluster, but registers nothing and writes nothing.
pub async fn preview(config: Config, intent: Intent, options: &Options) -> Result<Preview> {
    let mut session = open(&config, None, options).await?;
    learn(&mut session, &config, intent, true).await?;
    session.check_labels().await?;
    let survey = session.survey().await?;
    let before = session.machine.book.read(saved_config::accepted);
    let taints = session.machine.membership.as_ref().map(|membership| {
        let pending = taints::after_edit(before.as_ref(), &config, &membership.sight);
        pending.drift(&membership.identity.profile().node_name)
    });
    Ok(Preview {
        taints: taints.unwrap_or_default(),
        registers: session.machine.membership.is_none(),
        changes: [session.changes(&survey), adoption::removals(&session, &config)].concat(),
        pending: survey.desired.pending,
    })
}

async fn open(config: &Config, holder: Option<&str>, options: &Options) -> Result<Session> {
    let mut session =
        Session::open(Goal::Joined, holder, config.containerd.source, options).await?;
    if session.inputs.facts.packaged && !options.in_service {
        let packaged = detect::agent_version(Path::new(paths::AGENT)).await.ok();
        checks::package_keeps_up(packaged, Version::find(env!("CARGO_PKG_VERSION")))?;
    }
    gpus::check(&session, config)?;
    session.inputs.facts.containerd_fragments = containerd::read_fragments(&session.inputs.facts)?;
    adoption::overlook_fragment(&mut session, config);
    Ok(session)
}

/// Runs the steps that the recipes wait for, side by side. A fault in the identity or the cluster
/// is reported ahead of the others, and no other fault cuts a registration short. After a failure
/// the session is as it was.
pub async fn learn(
    session: &mut Session,
    config: &Config,
    intent: Intent,
    dry_run: bool,
) -> Result<()> {
    proxy::adopt(config.proxy.clone());
    let gathered = gather(session, config, intent, dry_run).await.inspect_err(|_| proxy::abandon());
    // A join can fail after it has spent the code.
    if !dry_run && (gathered.is_ok() || activation::is_known_to_be_spent()) {
        activation::erase_spent_code(&session.machine.book).await;
    }
    gathered?;
    session.inputs.config = Some(activation::without_spent_code(config));
    let Inputs { cluster, overlay, .. } = &session.inputs;
    if let Some((stated, cluster)) = config.proxy.as_ref().zip(cluster.as_ref()) {
        let tunnel = overlay.as_ref().map(|overlay| &overlay.tunnel);
        proxy::adopt(Some(stated.around(&cluster.connection, tunnel)));
    }
    Ok(())
}

async fn gather(
    session: &mut Session,
    config: &Config,
    intent: Intent,
    dry_run: bool,
) -> Result<()> {
    let before = session.machine.book.read(saved_config::accepted);
    let enrolled = Path::new(paths::OVERLAY_ENROLMENT).exists().then_some(true);
    before.iter().try_for_each(|before| checks::keeps_pool(before, config))?;
    // A node that has been resized since must still be able to renew its certificates.
    if before
        .as_ref()
        .is_none_or(|before| !before.same_source(&activation::without_spent_code(config)))
    {
        pool::check(config, &session.inputs.facts)?;
    }
    let is_adopted =
        adoption::is_unfinished(session) && session.inputs.facts.has_pods && intent != Intent::New;
    let had_overlay = enrolled.or(before.map(|one| !one.hubs.is_empty()));
    checks::keeps_network(had_overlay.or(is_adopted.then_some(false)), config)?;
    if !config.hubs.is_empty() {
        checks::port_is_free(config.port, host::processes::on_udp_port(config.port))?;
    }
    let (machine, facts, source) =
        (&session.machine, &session.inputs.facts, config.containerd.source);
    let recorded = machine.book.read(|ledger| ledger.profile.clone());
    let recorded = recorded.as_ref();
    let is_clone = intent == Intent::New
        && recorded.is_some_and(|profile| profile.owner.differs(&detect::owner()).is_some());
    if machine.in_service {
        identity::keeps_name(config, facts)?;
    }
    // A node has its software, and its bundle may be gone.
    let artifacts = match &config.artifacts {
        Artifacts::Bundle(_) if !session.inputs.first_join => &Artifacts::Published,
        stated => stated,
    };
    let supplier =
        ArtifactSource::open(machine, artifacts, &config.cluster.region, dry_run).await?;

    let admission = async {
        let http = &machine.http;
        let identity = match dry_run {
            true => identity::foresee(http, config, facts, recorded, intent)?,
            false => Some(identity::establish(http, config, facts, recorded, intent).await?),
        };
        let Some(identity) = identity else { return Result::<_>::Ok(None) };
        let Some(membership) = admission::admit(http, identity, config, !dry_run).await? else {
            return Ok(None);
        };
        if let Some(joined) = machine.book.read(|ledger| ledger.cluster.clone()) {
            checks::same_api_server(&joined, &membership.cluster.connection)?;
        }
        if is_adopted || (intent != Intent::New && !membership.identity.uses_iam()) {
            bootstrap::check_is_same_cluster(&membership, facts.has_pods)?;
        }
        if session.inputs.first_join || !machine.in_service {
            crate::name_claim::claim(&membership, config, dry_run).await?;
        }
        Ok(Some(membership))
    };
    let manifest = async {
        let unpinned = session.inputs.release.is_none();
        Ok(if unpinned { supplier.manifest(&machine.http).await } else { None })
    };
    let cluster_and_release = async {
        let (membership, manifest): (Option<ClusterAccess>, _) = tokio::try_join!(
            timeline::step("get an identity and find the cluster", admission),
            timeline::step("read the manifest", manifest)
        )?;
        let mut inputs = Inputs { config: Some(config.clone()), ..session.inputs.clone() };
        inputs.profile = membership.as_ref().map(|member| member.identity.profile().clone());
        inputs.cluster = membership.as_ref().map(|member| member.cluster.clone());
        if let Some(bundle) = supplier.bundle() {
            let release = inputs.release.get_or_insert_with(|| bundle.release.clone());
            release.pause.clone_from(&bundle.release.pause);
        }
        let manifest = manifest.transpose()?;
        if let (Some(cluster), None) = (&inputs.cluster, &inputs.release) {
            let release = async |request| match &manifest {
                Some(manifest) => manifest.release(request, facts.arch),
                None => supplier.release(&machine.http, request, facts.arch).await,
            };
            inputs.release = Some(first_release(release, cluster.version, facts.has_pods).await?);
            if !dry_run {
                session.prefetch(&inputs)?;
            }
        }
        if let Some(membership) = membership.as_ref().filter(|_| !config.hubs.is_empty()) {
            let wish = AllocationRequest::of(config, facts);
            let attach = crate::enrolment::attach(
                &config.hubs,
                membership,
                &wish,
                is_clone,
                machine.in_service,
                dry_run,
            );
            inputs.overlay = timeline::step("enrol at the hub", attach).await?;
        }
        Result::<_>::Ok((membership, inputs))
    };
    let inherited = match source.is_none() && machine.book.read(|ledger| ledger.runtime.is_none()) {
        true => adoption::tracker()?.and_then(|tracker| tracker.runtime(facts)),
        false => None,
    };
    let choice = async {
        if let Some(runtime) = inherited {
            return Ok(Ok(RuntimeChoice::Pinned(runtime)));
        }
        Result::<_>::Ok(
            RuntimeChoice::prepare(machine, facts, source, supplier.containerd(), dry_run).await,
        )
    };
    let ((membership, mut inputs), choice) =
        tokio::try_join!(cluster_and_release, timeline::step("choose a containerd", choice))?;
    let choice = choice?;
    let kubernetes = inputs.release.as_ref().map(|release| release.version.minor());
    inputs.runtime = kubernetes.map(|minor| choice.settle(facts, minor)).transpose()?;
    if let Some(wanted) = config.nvidia.filter(|_| inputs.first_join) {
        inputs.gpu_setup(wanted)?;
    }
    for contest in recipes::desire(&inputs)?.contested {
        tracing::warn!("{}", contest.one_line());
    }
    containerd::report(machine, &inputs);
    (session.inputs, session.machine.membership) = (inputs, membership);
    Ok(())
}

/// The cluster's newest patch. A kubelet that is already there and fits keeps its version. Running
/// pods hold it to its minor version in any case, since another would restart their containers.
async fn first_release(
    release: impl AsyncFn(VersionRequest) -> Result<Release>,
    cluster: Minor,
    has_pods: bool,
) -> Result<Release> {
    let fits = |&version: &Version| has_pods || checks::within_skew(version, cluster);
    let present = detect::kubelet_version().await.filter(fits);
    if let Some(version) = present
        && let Ok(release) = release(VersionRequest::Exact(version)).await
    {
        return Ok(release);
    }
    let Some(held) = present.filter(|_| has_pods).map(Version::minor) else {
        return release(VersionRequest::Latest(cluster)).await;
    };
    release(VersionRequest::Latest(held)).await.map_err(|problem| {
        let fix = format!(
            "{} Pods hold this node to {held}: run `nodegraft init` with a manifest that lists it, and upgrade afterwards.",
            problem.fix
        );
        problem.fixed_by(fix)
    })
}
