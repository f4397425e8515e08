//! Combines a document with this command's flags and with the flags of earlier commands.

use super::document::{self, ParsedConfig};
use super::labels::{REGION, ZONE};
use super::stated::{Relation, Stated};
use super::yaml::Node;
use super::{KubeadmJoin, Overrides, Taint, folded};
use crate::diagnostic::{Diagnostic, FieldError};
use crate::{Secret, pool};

/// What earlier commands have left on a machine.
#[derive(Debug, Clone, Default)]
pub struct SavedConfig {
    pub text: Option<Secret>,
    pub flags: Option<Overrides>,
}

/// This command's flags override the document, which overrides the saved flags. `reset` drops those.
pub fn read_with_flags(
    bytes: &[u8],
    saved: &SavedConfig,
    given: &Overrides,
    reset: bool,
) -> ParsedConfig {
    let saved_text = saved.text.as_ref().map(Secret::expose);
    let is_saved_text = saved_text.is_some_and(|text| text.as_bytes() == bytes);
    if is_saved_text && saved.flags.is_none() && given.is_empty() && !reset {
        return document::read_saved(bytes, None);
    }
    let unfolded = if saved.flags.is_none() { saved_text.and_then(folded::unfold) } else { None };
    let (bytes, earlier) = match &unfolded {
        Some((text, flags)) if is_saved_text => (text.as_bytes(), Some(flags)),
        Some((_, flags)) => (bytes, Some(flags)),
        None => (bytes, saved.flags.as_ref()),
    };
    let Some((root, _)) = document::trees(bytes) else { return document::read_saved(bytes, None) };
    let stated = Stated::of(&root);

    let mut flags = match earlier {
        Some(earlier) if !reset => stated.select(earlier, &[Relation::Unstated, Relation::Same]),
        _ => Overrides::default(),
    };
    let mut given = given.clone();
    let errors = apply_removals(&mut flags, &mut given, &stated);
    if stated.has_proxy {
        given.proxy = None;
    }
    // The saved document must not state what is not in force, and it names the node's identity.
    let to_fold =
        Overrides { join: given.join.clone(), ..stated.select(&given, &[Relation::Contradicted]) };
    add(&mut flags, given);

    let mut parsed = document::read_layers(bytes, &to_fold, Some(&flags));
    if !errors.is_empty() {
        parsed.errors.extend(errors);
        parsed.config = None;
    }
    // Even an empty record is kept where its absence would make the text's values look like flags.
    if let Some(config) = &mut parsed.config
        && flags.is_empty()
        && folded::unfold(config.text.expose()).is_none()
    {
        config.flags = None;
    }
    parsed
}

/// Checks a document for another machine, whose earlier flags are not known here. They may well
/// choose among the document's pools, so the first pool stands in for that choice.
pub fn read_to_send(bytes: &[u8], given: &Overrides) -> ParsedConfig {
    let saved = SavedConfig { text: None, flags: Some(first_pool(bytes)) };
    read_with_flags(bytes, &saved, given, false)
}

/// The flag that chooses the document's first pool, if it has one.
pub(super) fn first_pool(bytes: &[u8]) -> Overrides {
    let others = document::trees(bytes).map(|(_, others)| others).unwrap_or_default();
    let pools =
        others.iter().filter(|other| other.get("kind").and_then(Node::text) == Some("NodePool"));
    let first = pools.filter_map(|pool| pool.at(&["metadata", "name"])?.text()).next();
    let labels = Vec::from_iter(first.map(|name| format!("{}={name}", pool::LABEL)));
    Overrides { labels, ..Overrides::default() }
}

/// Acts on each `--label KEY-` and `--taint KEY[:EFFECT]-`, and takes them out of `given`.
fn apply_removals(
    flags: &mut Overrides,
    given: &mut Overrides,
    stated: &Stated<'_>,
) -> Vec<Diagnostic> {
    let still_stated = |flag: &str, key: &str| {
        let cause = format!("cannot take {key:?} away, because the configuration states it");
        FieldError::new(cause, "Remove it there.").at(0, flag)
    };
    let mut errors = Vec::new();
    for removal in given.labels.extract_if(.., |text| text.ends_with('-') && !text.contains('=')) {
        let key = &removal[..removal.len() - 1];
        remove_label(flags, key);
        if stated.labels.contains_key(key) {
            errors.push(still_stated("--label", key));
        }
    }
    for removal in given.taints.extract_if(.., |text| text.ends_with('-')) {
        let name = &removal[..removal.len() - 1];
        let is_named = |taint: &Taint| match Taint::parse(name) {
            Ok(named) => named.same_slot(taint),
            Err(_) => name == taint.key,
        };
        flags.taints.retain(|text| !Taint::parse(text).is_ok_and(|taint| is_named(&taint)));
        if stated.taints.iter().any(is_named) {
            errors.push(still_stated("--taint", name));
        }
    }
    errors
}

fn remove_label(flags: &mut Overrides, key: &str) {
    flags.labels.retain(|text| text.split('=').next() != Some(key));
    match key {
        REGION => flags.region = None,
        ZONE => flags.zone = None,
        _ => {}
    }
}

/// A later flag replaces the earlier one for the same setting.
fn add(flags: &mut Overrides, later: Overrides) {
    let topology = [(REGION, &later.region), (ZONE, &later.zone)];
    for (key, _) in topology.iter().filter(|(_, value)| value.is_some()) {
        remove_label(flags, key);
    }
    for label in later.labels {
        remove_label(flags, label.split('=').next().unwrap_or_default());
        flags.labels.push(label);
    }
    flags.labels.sort();
    for text in later.taints {
        if let Ok(new) = Taint::parse(&text) {
            flags.taints.retain(|old| !Taint::parse(old).is_ok_and(|old| old.same_slot(&new)));
        }
        flags.taints.push(text);
    }
    flags.taints.sort();
    flags.region = later.region.or(flags.region.take());
    flags.zone = later.zone.or(flags.zone.take());
    flags.install_nvidia |= later.install_nvidia;
    if !later.hubs.is_empty() {
        flags.hubs = later.hubs;
    }
    flags.proxy = later.proxy.or(flags.proxy.take());
    flags.skips.extend(later.skips);
    flags.manifest = later.manifest.or(flags.manifest.take());
    flags.image_provider = later.image_provider.or(flags.image_provider.take());

    let KubeadmJoin { endpoint, token, ca_hashes, node_name } = later.join;
    let join = &mut flags.join;
    join.endpoint = endpoint.or(join.endpoint.take());
    join.token = token.or(join.token.take());
    join.node_name = node_name.or(join.node_name.take());
    if !ca_hashes.is_empty() {
        join.ca_hashes = ca_hashes;
    }
}
