//! `install`: the software alone, with no identity and no need for a running systemd.

use std::sync::Arc;

use model::resource::Kind;
use model::runtime::Source;
use model::{Result, Version};

use super::platform::{Node, Platform};
use crate::discover::SoftwareRequest;
use crate::reconcile::{Policy, Reconciler, Scope, Target};
use crate::state::LedgerStore;

const HOLDER: &str = "nodegraft install";

pub trait InstallSteps: Platform {
    async fn discover_software(
        &self,
        request: &SoftwareRequest<'_>,
        ledger: Arc<LedgerStore>,
    ) -> Result<Node<Self>>;
}

pub struct InstallOptions<'a> {
    pub software: SoftwareRequest<'a>,
    /// The package manager may be used.
    pub packages: bool,
}

pub struct Installed {
    pub kubernetes: Version,
    pub containerd: Source,
    pub changes: usize,
}

pub async fn install(
    platform: &impl InstallSteps,
    options: &InstallOptions<'_>,
) -> Result<Installed> {
    let state = platform.state();
    let _driver = state.lock_idle_driver(HOLDER).await?;
    let lock = state.lock_converge(HOLDER).await?;
    let machine = platform.discover_software(&options.software, lock.ledger.clone()).await?;
    let scope = if options.packages { Scope::All } else { Scope::WithoutKinds(&[Kind::Packages]) };
    let reconciler = Reconciler::new(&machine.backend);
    let policy = Policy { scope, ..Policy::default() };
    let report = reconciler.run(&lock, Target::Node(&machine.inputs), &policy).await?;
    report.check_all()?;
    reconciler.commit(&lock, state, &machine.inputs).await?;
    let (Some(release), Some(runtime)) = (machine.inputs.release, machine.inputs.runtime) else {
        unreachable!("discovery for an install settles both");
    };
    let changes = report.settled.len();
    Ok(Installed { kubernetes: release.version, containerd: runtime.source(), changes })
}
