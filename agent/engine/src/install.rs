//! `install`: the software alone, with no identity and no need for a running systemd.

use model::config::Artifacts;
use model::ledger::Goal;
use model::recipes::Inputs;
use model::release::Release;
use model::resource::Kind;
use model::runtime::Source;
use model::{Problem, Result, Version, VersionRequest, plan};

use crate::adoption;
use crate::session::{self, Options, Session};
use crate::software::{ArtifactSource, RuntimeChoice};

pub struct Installed {
    pub kubernetes: Version,
    pub containerd: Source,
    pub changes: usize,
}

pub struct Installation<'a> {
    pub request: VersionRequest,
    pub source: Option<Source>,
    pub artifacts: &'a Artifacts,
    /// Picks the manifest, which differs in China.
    pub region: &'a str,
    /// The package manager may be used.
    pub packages: bool,
}

pub async fn install(order: Installation<'_>, options: &Options) -> Result<Installed> {
    let Installation { request, source, artifacts, region, packages } = order;
    let _driver = session::drive("nodegraft install").await?;
    if host::detect::has_pods() {
        adoption::check_is_done("install")?;
    }
    let mut session =
        Session::open(Goal::Installed, Some("nodegraft install"), source, options).await?;
    let (machine, facts) = (&session.machine, &session.inputs.facts);
    let pinned = pinned(&session, request)?;
    let supplier = ArtifactSource::open(machine, artifacts, region, false).await?;
    let release = async {
        if let Some(release) = pinned {
            return Ok(release);
        }
        let release = supplier.release(&machine.http, request, facts.arch).await?;
        session.prefetch(&Inputs { release: Some(release.clone()), ..session.inputs.clone() })?;
        Ok(release)
    };
    let choice = async {
        Result::<_>::Ok(
            RuntimeChoice::prepare(machine, facts, source, supplier.containerd(), false).await,
        )
    };
    let (release, choice) = tokio::try_join!(release, choice)?;
    let runtime = choice?.settle(facts, request.minor())?;
    let (kubernetes, containerd) = (release.version, runtime.source());
    (session.inputs.release, session.inputs.runtime) = (Some(release), Some(runtime));

    let mut changes = session.plan().await?;
    plan::keep_only(&mut changes, |change| packages || change.id.kind != Kind::Packages);
    session.clear(&changes).await?;
    session.converge(&changes).await?;
    Ok(Installed { kubernetes, containerd, changes: changes.len() })
}

fn pinned(session: &Session, request: VersionRequest) -> Result<Option<Release>> {
    let joined = session.machine.book.read(|ledger| ledger.has_joined());
    match session.inputs.release.clone() {
        Some(release) if request.accepts(release.version) => Ok(Some(release)),
        Some(release) if joined => Err(Problem::new(
            format!("cannot install Kubernetes {request}"),
            format!(
                "this node has joined at {}, and `install` does not move a running node",
                release.version
            ),
            format!("Run `nodegraft upgrade {request}`."),
        )),
        _ => Ok(None),
    }
}
