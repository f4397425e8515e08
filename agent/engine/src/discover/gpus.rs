//! The machine's GPUs, and whether they can be set up.

use model::config::Config;
use model::nvidia::{self, NvidiaFacts};
use model::{Problem, Result};

use super::discovered::Discovered;
use crate::resources::HostContext;
use crate::state::saved_config;

/// Comes before a join registers or installs anything.
pub fn check(node: &Discovered<HostContext>, config: &Config) -> Result<()> {
    let Some(wanted) = config.nvidia else { return Ok(()) };
    let before = node.backend.ledger.read(saved_config::last_known_good);
    // Trouble that has come since must not keep `init` from its other work.
    if before.is_some_and(|before| before.nvidia == config.nvidia) {
        return Ok(());
    }
    let setup = node.inputs.gpu_setup(wanted)?;
    let found = &node.inputs.facts.nvidia;
    if cfg!(target_feature = "crt-static") && !host::embedded::has_gpu_helper() {
        return Err(Problem::new(
            "this nodegraft cannot offer GPUs to pods",
            "it is a static build without the GPU helper",
            "Use one that `make dist` has built.",
        ));
    }
    match (setup.choice, found.foreign_driver()) {
        (Some(choice), _) if !found.ours => tracing::info!(
            "found {} NVIDIA GPUs, and chose the driver {choice}; its licence is at {}",
            found.cards.len(),
            nvidia::LICENCE
        ),
        (_, Some(version)) => tracing::info!("keeping the NVIDIA driver {version}"),
        (_, None) => {}
    }
    Ok(())
}

/// The driver's exact version and the GPUs' labels are known only once the driver runs.
pub async fn find(context: &HostContext) -> NvidiaFacts {
    let found = host::nvidia::find().await;
    context.ledger.read(|ledger| found.owned_as_in(ledger))
}
