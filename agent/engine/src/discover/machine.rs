//! The first step of every discovery: what the machine itself says.

use std::path::Path;
use std::sync::Arc;

use artifacts::files;
use host::detect;
use model::components::{self, Inputs};
use model::facts::{Cgroup, Facts};
use model::ledger::{Goal, Ledger};
use model::runtime::{self, Source};
use model::{Result, checks, paths};
use tracing::{Instrument, debug_span};

use super::discovered::{Discovered, Mode};
use super::{containerd, network};
use crate::resources::{HostContext, HostOptions};
use crate::state::LedgerStore;

/// For `install` and `init`. It refuses a machine that cannot reach the goal.
pub async fn inspect(
    goal: Goal,
    source: Option<Source>,
    ledger: Arc<LedgerStore>,
    options: &HostOptions,
    mode: Mode,
) -> Result<Discovered<HostContext>> {
    runtime::check_source(source, &detect::platform()?.0)?;
    let facts =
        detect::facts(None).instrument(debug_span!("step", name = "look at the machine")).await?;
    tracing::info!("found {}", describe(&facts));
    if goal == Goal::Joined {
        checks::can_join(&facts, source)?;
    }
    if mode == Mode::Real {
        files::make_directory(Path::new(paths::STATE_DIR), 0o700)?;
    }
    let inputs = ledger.read(|ledger| first_inputs(goal, facts, ledger));
    Ok(Discovered { inputs, backend: HostContext::open(ledger, options, &host::proxy::saved())? })
}

/// Inputs that hold only the facts and the pinned release.
pub fn first_inputs(goal: Goal, facts: Facts, ledger: &Ledger) -> Inputs {
    let facts = network::with_ownership(containerd::with_ownership(facts, ledger), ledger);
    Inputs {
        goal,
        facts: Facts { nvidia: facts.nvidia.owned_as_in(ledger), ..facts },
        release: ledger.release.clone(),
        config: None,
        profile: None,
        cluster: None,
        runtime: None,
        overlay: None,
        first_join: goal == Goal::Joined && !ledger.has_joined(),
        reads_drop_ins: false,
        last_node_ip: None,
        inherited: network::inherited(ledger),
    }
}

/// Starts the downloads of the components that have their inputs, while discovery goes on. One that
/// waits for another resource is left to the reconciler.
pub fn start_downloads(context: &HostContext, inputs: &Inputs) -> Result<()> {
    for resource in components::desire(inputs)?.resources {
        if let Some(download) = resource.spec.download()
            && resource.needs.is_empty()
        {
            drop(context.fetch(&resource.id(), download));
        }
    }
    Ok(())
}

fn describe(facts: &Facts) -> String {
    let gibibytes = |bytes: u64| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30));
    let mut parts = vec![
        format!("{} on {}", facts.os.name, facts.arch),
        format!("{} CPUs", facts.cpus),
        format!("{} of memory", gibibytes(facts.memory_bytes)),
    ];
    parts.extend(facts.disk_bytes.map(|bytes| format!("{} of disk", gibibytes(bytes))));
    parts.push(format!("cgroup v{}", if facts.cgroup == Cgroup::V2 { 2 } else { 1 }));
    parts.push(if facts.swap.active.is_empty() { "no swap" } else { "swap in use" }.into());
    parts.push(facts.firewall.map_or("no firewall", |firewall| firewall.name()).into());
    let containerd = facts.containerd.as_ref().map(|found| format!("containerd {}", found.version));
    parts.push(containerd.unwrap_or_else(|| "no containerd".into()));
    parts.join(", ")
}
