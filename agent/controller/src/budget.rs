//! How many of a group's nodes may be unavailable at once.

use cluster::node_groups::Budget;
use jiff::{SignedDuration, Timestamp};
use model::{Problem, Result};

use crate::schedule::Schedule;

/// What Karpenter calls a node that differs from its pool.
const REASON: &str = "Drifted";
const DEFAULT_PERCENT: usize = 10;

/// The lowest of the active budgets. With none active there is no limit.
pub fn allowed(budgets: &[Budget], nodes: usize, now: Timestamp) -> Result<usize> {
    if budgets.is_empty() {
        return Ok(share(DEFAULT_PERCENT, nodes));
    }
    let mut lowest = usize::MAX;
    for (index, budget) in budgets.iter().enumerate() {
        let invalid = |cause| {
            Problem::new(
                format!("spec.disruption.budgets[{index}] is invalid"),
                cause,
                "Write it like {nodes: 10%, schedule: \"0 8 * * mon-fri\", duration: 10h}.",
            )
        };
        let limit = limit(budget, nodes).map_err(invalid)?;
        let applies = budget.reasons.as_ref().is_none_or(|all| all.iter().any(|one| one == REASON));
        if is_active(budget, now).map_err(invalid)? && applies {
            lowest = lowest.min(limit);
        }
    }
    Ok(lowest)
}

fn share(percent: usize, nodes: usize) -> usize {
    percent.saturating_mul(nodes).div_ceil(100)
}

fn limit(budget: &Budget, nodes: usize) -> Result<usize, String> {
    let limit = match budget.nodes.strip_suffix('%') {
        Some(percent) => percent.parse().map(|percent| share(percent, nodes)),
        None => budget.nodes.parse(),
    };
    limit.map_err(|_| format!("{:?} is neither a number nor a percentage", budget.nodes))
}

fn is_active(budget: &Budget, now: Timestamp) -> Result<bool, String> {
    match (&budget.schedule, &budget.duration) {
        (None, None) => Ok(true),
        (Some(schedule), Some(duration)) => {
            let schedule =
                Schedule::parse(schedule).map_err(|cause| format!("in its schedule, {cause}"))?;
            let duration: SignedDuration =
                duration.parse().map_err(|_| format!("{duration:?} is not a duration"))?;
            Ok(schedule.has_fired_within(duration, now))
        }
        _ => Err("schedule and duration go together".into()),
    }
}
