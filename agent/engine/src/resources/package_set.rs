//! Packages that come and go together. Which ones an install brings is known only afterwards, so the
//! ledger lists the members that were there before it, and then those that it has added.

use std::collections::BTreeSet;

use model::ledger::{Applied, Entry, Prior};
use model::nvidia::PackageSet;
use model::resource::{Id, Observed, Resource};
use model::{Result, removal};

use super::context::HostContext;
use super::package;

pub async fn observe(context: &HostContext, id: &Id, set: &PackageSet) -> Observed {
    let has_finished = context.entry(id).is_some_and(|entry| entry.prior == Prior::Absent);
    Observed::present_if(has_finished && (set.works || context.packages.has_set(set).await))
}

pub async fn apply(context: &HostContext, resource: &Resource, set: &PackageSet) -> Result<()> {
    let id = resource.id();
    let entry = |prior, added| Entry {
        applied: Some(Applied::Packages { added }),
        ..Entry::for_resource(resource, prior)
    };
    // Unlike a claim, this replaces the prior state.
    let save = async |entry: &Entry| {
        context.ledger.update(|ledger| drop(ledger.entries.insert(id.clone(), entry.clone()))).await
    };
    package::wait_for_manager(context).await?;
    let installed = installed_members(context, &id).await?;
    let mut added = BTreeSet::new();
    if let Some(earlier) = context.entry(&id) {
        context.packages.finish_interrupted().await?;
        added = earlier.added_among(&installed);
    }
    let unfinished = entry(Prior::Packages { installed }, added);
    save(&unfinished).await?;

    tracing::info!("installing {}, which can take several minutes", set.name);
    let outcome = context.packages.install_set(set).await;
    let added = unfinished.added_among(&installed_members(context, &id).await?);
    if added.is_empty() && outcome.is_err() {
        // What somebody now installs by hand is not ours.
        context.ledger.update(|ledger| drop(ledger.entries.remove(&id))).await?;
    } else {
        save(&entry(Prior::Absent, added)).await?;
    }
    outcome
}

/// Says whether it has removed any package.
pub async fn revert(context: &HostContext, id: &Id, entry: &Entry) -> Result<bool> {
    let installed = installed_members(context, id).await?;
    let mut ours = entry.added_among(&installed);
    if ours.is_empty() {
        return Ok(false);
    }
    if let Some(rule) = removal::rule(id) {
        ours.extend(installed.into_iter().filter(|name| (rule.is_follower)(name)));
    }
    let refusal = context.packages.remove_together(&Vec::from_iter(ours)).await?;
    if let Some(refusal) = &refusal {
        tracing::warn!("leaving {}: {refusal}", id.name);
    }
    Ok(refusal.is_none())
}

async fn installed_members(context: &HostContext, id: &Id) -> Result<BTreeSet<String>> {
    let rule = removal::rule(id);
    let is_member = |name: &String| rule.is_some_and(|rule| (rule.is_member)(name));
    Ok(context.packages.names().await?.into_iter().filter(is_member).collect())
}
