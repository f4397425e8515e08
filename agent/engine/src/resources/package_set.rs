//! Sets of packages. In the ledger the origin lists NVIDIA's packages that were there before an
//! install that was cut off, and the source lists those that other installs have added.

use std::collections::BTreeSet;

use model::Result;
use model::ledger::{Entry, Origin};
use model::nvidia::{self, PackageSet};
use model::resource::{Id, Kind};

use super::context::HostContext;

fn recorded(context: &HostContext, name: &str) -> Option<Entry> {
    context.ledger.read(|ledger| ledger.entries.get(&Id::new(Kind::PackageSet, name)).cloned())
}

pub async fn is_in_place(context: &HostContext, suite: &PackageSet) -> bool {
    recorded(context, suite.name).is_some_and(|entry| entry.origin == Origin::Absent)
        && (suite.works || context.packages.has_suite(suite).await)
}

async fn nvidias(context: &HostContext) -> Result<BTreeSet<String>> {
    Ok(context.packages.names().await?.into_iter().filter(|one| nvidia::is_nvidias(one)).collect())
}

/// Which of the `present` packages came with this entry.
fn ours(entry: &Entry, present: &BTreeSet<String>) -> Vec<String> {
    let lists = |list: &str, name: &str| list.lines().any(|line| line == name);
    let is_ours = |name: &&String| {
        entry.source.as_ref().is_some_and(|added| lists(added, name))
            || matches!(&entry.origin, Origin::Value { value } if !lists(value, name))
    };
    present.iter().filter(is_ours).cloned().collect()
}

pub async fn install(context: &HostContext, suite: &PackageSet, component: &str) -> Result<()> {
    let id = Id::new(Kind::PackageSet, suite.name);
    let save = async |origin, added: Vec<String>| {
        let entry = Entry { source: Some(added.join("\n")), ..Entry::new(component, origin) };
        context
            .ledger
            .update(|ledger| drop(ledger.entries.insert(id.clone(), entry)))
            .await
            .map(drop)
    };
    context.packages.wait_until_free().await?;
    let (earlier, before) = (recorded(context, suite.name), nvidias(context).await?);
    if earlier.is_some() {
        context.packages.finish_interrupted().await?;
    }
    let kept = earlier.map(|entry| ours(&entry, &before)).unwrap_or_default();
    save(Origin::Value { value: Vec::from_iter(before).join("\n") }, kept).await?;
    tracing::info!("installing {}, which can take several minutes", suite.name);
    let installed = context.packages.install_suite(suite).await;
    let present = nvidias(context).await?;
    let added = recorded(context, suite.name).map(|entry| ours(&entry, &present));
    match added.unwrap_or_default() {
        // A driver that somebody now installs by hand is not ours.
        added if added.is_empty() && installed.is_err() => {
            context.ledger.update(|ledger| drop(ledger.entries.remove(&id))).await.and(installed)
        }
        added => save(Origin::Absent, added).await.and(installed),
    }
}

pub async fn remove(context: &HostContext, name: &str) -> Result<()> {
    let Some(entry) = recorded(context, name) else { return Ok(()) };
    let present = nvidias(context).await?;
    let mut names = ours(&entry, &present);
    if name == nvidia::DRIVER && !names.is_empty() {
        let later =
            present.iter().filter(|one| nvidia::follows_kernel(one) && !names.contains(one));
        names.extend(later.cloned().collect::<Vec<_>>());
    }
    match context.packages.remove_together(&names).await? {
        Some(complaint) => tracing::warn!("leaving {name}: {complaint}"),
        None if name == nvidia::DRIVER && !names.is_empty() => host::nvidia::unload_driver().await,
        None => {}
    }
    Ok(())
}
