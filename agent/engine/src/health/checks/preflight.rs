//! What `init` would refuse on a machine that has not joined.

use model::Problem;
use model::health::Outcome;
use model::skips::Skip;

use crate::discover::preflight;
use crate::health::debug_context::{DebugContext, Probed};

pub async fn probe(context: &DebugContext) -> Probed {
    let DebugContext { config, facts, ledger, .. } = context;
    if ledger.has_joined() {
        return Ok(Outcome::skip("the machine has joined"));
    }
    if config.skips.contains(&Skip::Preflight) {
        return Ok(Outcome::skip("it is switched off"));
    }
    let refusals = preflight::refusals(facts, config, ledger).map_err(Outcome::Fail)?;
    Problem::all(preflight::REFUSED, refusals).map_err(Outcome::Fail)?;
    Ok(Outcome::pass("the kernel, the file systems and the ports suit a node"))
}
