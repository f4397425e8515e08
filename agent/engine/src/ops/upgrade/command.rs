//! `upgrade` and `reboot` as an operator runs them on the node.

use model::Result;
use model::drain::Drain;
use model::ledger::Operation;
use model::plan::Step;
use model::upgrade::{Phase, Upgrade};

use super::options::{Planned, UpgradeOptions, UpgradeSteps, Upgraded};
use super::phases;
use super::prepare::{self, Begun, HOLDER, Sides};
use crate::discover::Mode;
use crate::ops::drain;
use crate::reconcile::{Reconciler, Target};
use crate::state::unfinished;

/// Makes the checks that need no download, and fails if the drain could not begin now.
pub async fn preview(platform: &impl UpgradeSteps, options: &UpgradeOptions) -> Result<Planned> {
    if let Some(other) = platform.state().ledger()?.operation {
        return Err(unfinished(&other));
    }
    let Sides { after, outcome, .. } = prepare::discover(platform, options, Mode::DryRun).await?;
    let mut planned = Planned { outcome, changes: Vec::new(), evictions: Vec::new() };
    if !planned.outcome.changed {
        return Ok(planned);
    }
    if options.evict {
        let pods = drain::preview(&platform.cluster()?, options.may_delete).await?;
        planned.evictions = pods.iter().map(ToString::to_string).collect();
    }
    let policy = phases::policy(platform.state(), &after.inputs, options.config().is_some());
    let plan = Reconciler::new(&after.backend).plan(Target::Node(&after.inputs), &policy).await?;
    // The drain takes away the pods for whose sake a change would be refused now.
    let required = plan.drift.iter().filter(|change| change.optional().is_none());
    planned.changes = required.map(Step::from).collect();
    Ok(planned)
}

pub async fn upgrade(platform: &impl UpgradeSteps, options: &UpgradeOptions) -> Result<Upgraded> {
    let _driver = platform.state().lock_driver(HOLDER).await?;
    match platform.state().ledger()?.operation {
        Some(Operation::Upgrading(earlier)) => {
            if let Some(done) = finish_earlier(platform, *earlier, options).await? {
                return Ok(done);
            }
        }
        Some(other) => return Err(unfinished(&other)),
        None => {}
    }
    match prepare::begin(platform, options, None).await? {
        Begun::Unchanged(outcome) => Ok(outcome),
        Begun::Saved => phases::finish(platform).await,
    }
}

/// Finishes an upgrade that was cut off. Gives its outcome if it is all that this command asks for.
async fn finish_earlier(
    platform: &impl UpgradeSteps,
    earlier: Upgrade,
    options: &UpgradeOptions,
) -> Result<Option<Upgraded>> {
    let version = earlier.to.release.version;
    tracing::info!("going on with {} that was cut off", earlier.name());
    let is_ours = !earlier.reboot
        && !earlier.is_groups_turn()
        && options.request.as_ref().is_some_and(|request| request.version.accepts(version));
    let was_failing = matches!(
        earlier.phase,
        Phase::RollingBack { .. } | Phase::Closing { failure: Some(_), .. }
    );
    if was_failing || !is_ours {
        let outcome = phases::take_up(platform).await;
        if let Some(operation) = platform.state().ledger()?.operation {
            // A reboot that has begun is all that `reboot` asks for.
            return match outcome? {
                rebooting if options.reboot => Ok(Some(rebooting)),
                _ => Err(unfinished(&operation)),
            };
        }
        if let Err(problem) = outcome {
            tracing::warn!("{}", problem.one_line());
        }
        return Ok(None);
    }

    let has_our_config = options.config().is_none_or(|given| {
        let given = platform.without_spent_code(given);
        given.text == earlier.to.config && given.flags == earlier.to.flags
    });
    if earlier.phase == Phase::Draining && earlier.drain.evict && !options.evict {
        prepare::check_pods_survive(&earlier.from, &earlier.to)?;
    }
    // The limits of this command count, and not those of the one that was cut off.
    let UpgradeOptions { evict, timeout, may_delete, ready_timeout, .. } = *options;
    let drain = Drain { evict, timeout, may_delete, ..earlier.drain };
    phases::save(platform.state(), &Upgrade { drain, ready_timeout, switch_by: None, ..earlier })
        .await?;
    let done = phases::resume(platform).await?;
    Ok(has_our_config.then_some(done))
}
