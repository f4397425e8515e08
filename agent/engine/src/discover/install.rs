//! Discovery for `install`: a release and a containerd, with no identity.

use std::sync::Arc;

use model::components::Inputs;
use model::config::Artifacts;
use model::ledger::{Goal, Ledger};
use model::release::Release;
use model::runtime::Source;
use model::{Problem, Result, VersionRequest};

use super::discovered::{Discovered, Mode};
use super::release::ArtifactSource;
use super::runtime::RuntimeChoice;
use super::{machine, nodeadm, preflight};
use crate::resources::{HostContext, HostOptions};
use crate::state::LedgerStore;

pub struct SoftwareRequest<'a> {
    pub version: VersionRequest,
    pub containerd: Option<Source>,
    pub artifacts: &'a Artifacts,
    /// Picks the manifest, which differs in China.
    pub region: &'a str,
}

pub async fn discover(
    request: &SoftwareRequest<'_>,
    ledger: Arc<LedgerStore>,
    options: &HostOptions,
) -> Result<Discovered<HostContext>> {
    let SoftwareRequest { version, containerd, artifacts, region } = *request;
    if host::detect::has_pods() {
        nodeadm::check_is_adopted("install")?;
    }
    let found = machine::inspect(Goal::Installed, containerd, ledger, options, Mode::Real).await?;
    let context = &found.backend;
    let facts = &found.inputs.facts;
    context.ledger.read(|ledger| preflight::check_disk_space(facts, ledger))?;
    let pinned = context.ledger.read(|ledger| pinned(ledger, version))?;
    let source = ArtifactSource::open(context, artifacts, region, Mode::Real).await?;
    let release = async {
        if let Some(release) = pinned {
            return Ok(release);
        }
        let release = source.release(&context.http, version, facts.arch).await?;
        let inputs = Inputs { release: Some(release.clone()), ..found.inputs.clone() };
        machine::start_downloads(context, &inputs)?;
        Result::<_>::Ok(release)
    };
    // A fault of the release is reported ahead of one of containerd.
    let choice = async {
        Ok(RuntimeChoice::prepare(context, facts, containerd, source.containerd(), Mode::Real)
            .await)
    };
    let (release, choice) = tokio::try_join!(release, choice)?;
    let runtime = choice?.settle(facts, version.minor())?;
    let inputs = Inputs { release: Some(release), runtime: Some(runtime), ..found.inputs.clone() };
    Ok(found.with_inputs(inputs))
}

fn pinned(ledger: &Ledger, request: VersionRequest) -> Result<Option<Release>> {
    match &ledger.release {
        Some(release) if request.accepts(release.version) => Ok(Some(release.clone())),
        Some(release) if ledger.has_joined() => Err(Problem::new(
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
