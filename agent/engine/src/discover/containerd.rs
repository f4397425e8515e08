//! Reads the containerd settings that the machine's owner and operators have written, and says what
//! becomes of them.

use std::collections::BTreeMap;
use std::path::Path;

use host::images::{self, SettingsFiles};
use model::Result;
use model::components::Inputs;
use model::facts::Facts;
use model::ledger::{Ledger, Prior};
use model::paths::{CONTAINERD_CONFIG, CONTAINERD_FRAGMENTS, CONTAINERD_OWNER_CONFIG};
use model::resource::Id;
use model::runtime::Override;
use model::runtime::fragments::{self, Files, Fragment};
use model::skips::Skip;

use crate::resources::HostContext;
use crate::state::backups;

/// Adds the facts that depend on whose `config.toml` it is.
pub fn with_ownership(mut facts: Facts, ledger: &Ledger) -> Facts {
    facts.containerd_config_is_owners = model::ownership::config_is_owners(&facts, ledger);
    if let Some(text) = owners_config(&facts) {
        // `read_fragments` reports a mistake in these files before any of them is used.
        facts.containerd_imports = fragments::imported_by(text, &SettingsFiles).unwrap_or_default();
    }
    facts
}

fn owners_config(facts: &Facts) -> Option<&str> {
    if facts.containerd_config_is_owners { facts.containerd_config.as_deref() } else { None }
}

/// The fragments as the disk has them now.
pub fn read_fragments(facts: &Facts) -> Result<Vec<Fragment>> {
    fragments::collect(owners_config(facts), &SettingsFiles)
}

/// Those that the daemon may take up unasked.
pub fn read_fragments_unattended(context: &HostContext, facts: &Facts) -> Result<Vec<Fragment>> {
    let reads_drop_ins =
        |ledger: &Ledger| ledger.last_known_good.as_ref().is_none_or(|last| last.reads_drop_ins);
    if facts.containerd_config_is_owners || context.ledger.read(reads_drop_ins) {
        return read_fragments(facts);
    }
    let config = facts.containerd_config.as_deref().unwrap_or_default();
    fragments::collect_once_imported(config, &SettingsFiles)
}

/// What stays as it is until a pending edit is applied. An operator writes its drop-in and edits
/// `config.toml`; putting the old file back first would take its runtime away in between.
pub async fn held_for_edit() -> Option<Id> {
    images::health().await.is_ok().then(|| Id::file(CONTAINERD_CONFIG))
}

/// Logs which of the owner's settings are not in force.
pub fn report(context: &HostContext, inputs: &Inputs) {
    if inputs.config.as_ref().is_none_or(|config| config.skips.contains(&Skip::Config)) {
        return;
    }
    if inputs.containerd_config_to_keep().is_some() {
        tracing::info!(
            "the settings of {CONTAINERD_CONFIG} are carried over; after the join, edit them in {CONTAINERD_OWNER_CONFIG}"
        );
    }
    let mut by_file: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for Override { file, key } in inputs.containerd_overrides() {
        by_file.entry(file).or_default().push(key);
    }
    for (file, keys) in by_file {
        tracing::warn!(
            "overriding these containerd settings of {file} with the node's own: {}. A file in {CONTAINERD_FRAGMENTS} can set them",
            keys.join(", ")
        );
    }
    if let Some(original) = dropped_config(context, inputs) {
        tracing::warn!(
            "an earlier join replaced {CONTAINERD_CONFIG}, and its registry settings or runtimes are not in force. \
             To bring them back, run `install -m 600 {original} {CONTAINERD_OWNER_CONFIG}`; to do without, create that file empty"
        );
    }
}

/// The kept copy of a `config.toml` that version 0.1 replaced without carrying it over. It is not
/// applied unasked: the node has run without it, and its mirrors and runtimes may be long gone.
fn dropped_config(context: &HostContext, inputs: &Inputs) -> Option<String> {
    let entry = |path| context.ledger.read(|ledger| ledger.entries.get(&Id::file(path)).cloned());
    if entry(CONTAINERD_OWNER_CONFIG).is_some() || Path::new(CONTAINERD_OWNER_CONFIG).exists() {
        return None;
    }
    let Prior::File { digest, .. } = entry(CONTAINERD_CONFIG)?.prior else { return None };
    let original = backups::path_of(&digest).to_string_lossy().into_owned();
    let text = SettingsFiles.read(&original).ok()??;
    let fragments = fragments::collect(Some(&text), &SettingsFiles).ok()?;
    inputs.containerd_would_differ(&fragments).then_some(original)
}
