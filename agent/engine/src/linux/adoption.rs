//! Takes over a machine that nodeadm has set up. Its files enter the ledger before the reconciler changes
//! them, and what nodegraft replaces goes only once the reconcile has succeeded.

use std::path::Path;

use host::units;
use model::adoption::{self, COMPONENT, DIRECTORIES, FRAGMENT, HELPER_UNIT, TRACKER};
use model::config::Config;
use model::ledger::{Entry, Ledger, Prior};
use model::plan::Change;
use model::resource::{Id, Kind, Observed};
use model::{Result, paths};

use crate::discover::Discovered;
use crate::discover::nodeadm::{is_being_adopted, tracker};
use crate::resources::{Backend, HostContext, dispatch, placement};

/// Records nodeadm's work as ours, so that an uninstall removes it.
pub async fn claim(node: &Discovered<HostContext>) -> Result<()> {
    if !node.inputs.first_join {
        return Ok(());
    }
    let Some(tracker) = tracker()? else { return Ok(()) };
    let ours = Entry::new(COMPONENT, Prior::Absent);
    let mut found = Vec::from_iter(tracker.packages().map(|id| (id, ours.clone())));
    for path in tracker.binaries() {
        if let Observed::File { digest, .. } = placement::observe(Path::new(path)).await? {
            found.push((Id::file(path), Entry { digest: Some(digest), ..ours.clone() }));
        }
    }
    let settings = tracker.settings(node.config()?).into_iter();
    let settings = settings.filter(|path| Path::new(path).is_file()).map(Id::file);
    let directories = DIRECTORIES.into_iter().filter(|path| Path::new(path).is_dir());
    let directories = directories.map(|path| Id::new(Kind::Directory, path));
    let link = identity::ssm_agent::credentials_link().map(|link| Id::file(link.to_string_lossy()));
    found.extend(settings.chain(directories).chain(link).map(|id| (id, ours.clone())));
    tracing::info!("taking over what nodeadm has installed");
    let enter = |ledger: &mut Ledger| {
        for (id, entry) in found {
            // `install` may have found nodeadm's very file, or have replaced it.
            ledger
                .entries
                .entry(id)
                .and_modify(|known| known.prior = Prior::Absent)
                .or_insert(entry);
        }
    };
    node.backend.ledger.update(enter).await?;
    if tracker.ssm {
        identity::ssm_agent::take_over(node.backend.access()?.identity.profile())?;
    }
    Ok(())
}

/// Says whether there was one.
pub async fn stop_helper() -> Result<bool> {
    if !Path::new(&paths::unit_file(HELPER_UNIT)).exists() {
        return Ok(false);
    }
    units::disable(HELPER_UNIT)?;
    units::stop(HELPER_UNIT).await.map(|()| true)
}

/// The tracker goes last, so that [`finish`] is repeated until it has all been done.
fn superseded() -> [String; 3] {
    [paths::unit_file(HELPER_UNIT), FRAGMENT.into(), TRACKER.into()]
}

/// What [`finish`] would remove.
pub fn removals(node: &Discovered<HostContext>, config: &Config) -> Vec<Change> {
    let goes = |path: &String| {
        is_being_adopted(&node.inputs)
            && Path::new(path).exists()
            && (path != FRAGMENT || adoption::supersedes_fragment(config))
    };
    let entry = Entry::new(COMPONENT, Prior::Absent);
    let removal = |path| Change::removal(&Id::file(path), &entry, "only nodeadm needs it");
    superseded().into_iter().filter(goes).map(removal).collect()
}

pub async fn finish(node: &Discovered<HostContext>) -> Result<()> {
    let context = &node.backend;
    if !context.ledger.read(|ledger| ledger.entries.contains_key(&Id::file(TRACKER))) {
        return Ok(());
    }
    let tracker = tracker()?.unwrap_or_default();
    if stop_helper().await? {
        context.access()?.identity.take_over_credentials_file().await?;
    }
    let plugins = Id::new(Kind::Archive, "cni-plugins");
    let own_plugins = |ledger: &mut Ledger| {
        let is_nodeadms = |entry: &&mut Entry| {
            tracker.cni_plugins
                && entry.prior == Prior::Same
                && entry.part_of == Some(plugins.clone())
        };
        ledger
            .entries
            .values_mut()
            .filter(is_nodeadms)
            .for_each(|entry| entry.prior = Prior::Absent);
    };
    context.ledger.update(own_plugins).await?;
    for path in superseded() {
        dispatch::revert_entry(context, &Id::file(path)).await?;
    }
    context.finish().await?;
    tracing::info!("the node is nodegraft's now");
    Ok(())
}
